"""Samplers that hold a reply to a grammar and to a thinking budget."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from moeray.workers.checkpoints.bpe import spelled_bytes
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.guide import Guide, cause_of
from moeray.workers.engine.messages import Request
from moeray.workers.engine.sampling import Sampler
from moeray.workers.errors import UserError

_LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
# llguidance follows `$ref` by recursion, at 6 KB a step, and an overflow would end the process.
_COMPILER_STACK_BYTES = 256 << 20


def samplers_for(vocabulary: Vocabulary, vocab_size: int) -> Callable[[Request], Sampler]:
    """The result compiles a request's grammar, and raises UserError if it cannot be enforced."""
    spelling = _Spelling(vocabulary, vocab_size)
    tokenizer = LLTokenizer(TokenizerWrapper(spelling), vocab_size)
    compiler = _deep_thread()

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
        matcher = compiler.submit(_compiled, grammar, tokenizer).result() if grammar else None
        guide = Guide(request.guidance, matcher, spelling.tokens, request.stop_tokens)
        for token in request.generated:
            guide.advance(token)
        if guide.failure:
            raise UserError(guide.failure)
        return Sampler(request, guide)

    return sampler


def _deep_thread() -> ThreadPoolExecutor:
    executor, usual = ThreadPoolExecutor(1, "grammars"), threading.stack_size(_COMPILER_STACK_BYTES)
    try:
        executor.submit(int)  # starts the thread
    finally:
        threading.stack_size(usual)
    return executor


def _compiled(grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults show only now, and the first mask is the dearest
    if matcher.is_error():
        raise UserError(f"This schema cannot be enforced ({cause_of(matcher)}). Simplify it.")
    return matcher


class _Spelling:
    """The vocabulary as llguidance takes it. A grammar's text never becomes an added token."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        description = json.loads(vocabulary.tokenizer_json)
        added = {token["id"]: token["content"] for token in description["added_tokens"]}
        description.update(added_tokens=[], normalizer=None, truncation=None, padding=None)
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        self.tokens = [
            added[i].encode() if i in added else spelled_bytes(self._backend.id_to_token(i) or "")
            for i in range(vocab_size)
        ]
        self.special_token_ids = list(added)
        self.eos_token_id = min(vocabulary.stop_ids or added, default=0)

    def __call__(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids
