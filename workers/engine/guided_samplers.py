"""Samplers that hold a reply to a grammar and to a thinking budget."""

from collections.abc import Callable

from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.grammars import Grammars
from moeray.workers.engine.guide import Guide
from moeray.workers.engine.messages import Request
from moeray.workers.engine.sampling import Sampler
from moeray.workers.errors import UserError


def samplers_for(vocabulary: Vocabulary, vocab_size: int) -> Callable[[Request], Sampler]:
    """The result compiles a request's grammar, and raises UserError if it cannot be enforced."""
    grammars = Grammars(vocabulary, vocab_size)

    def sampler(request: Request) -> Sampler:
        for token, _ in request.sampling.logit_bias:
            if not 0 <= token < vocab_size:
                raise UserError(f"logit_bias has the token id {token}. Use 0 to {vocab_size - 1}.")
        if request.guidance is None:
            return Sampler(request)
        if (request.guidance.thinking_budget or 0) < 0:
            raise UserError("The thinking budget is negative. Use 0 or more tokens.")
        grammar = request.guidance.grammar
        if grammar and not request.stop_tokens:
            raise UserError("A reply that is held to a schema has to end. Leave ignore_eos out.")
        matcher = grammars.matcher(grammar) if grammar else None
        guide = Guide(request.guidance, matcher, grammars.spellings, request.stop_tokens)
        for token in request.generated:
            guide.advance(token)
        if guide.failure:
            raise UserError(guide.failure)
        return Sampler(request, guide)

    return sampler
