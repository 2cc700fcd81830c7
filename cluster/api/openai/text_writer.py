"""A text completion's choices."""

from collections.abc import Iterator, Sequence
from itertools import chain

from moeray.cluster.api.generation.choice import Piece
from moeray.cluster.api.generation.encoding import LongList
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.openai.requests import CompletionRequest
from moeray.cluster.api.openai.writer import ChoicesWriter
from moeray.cluster.fields import Json
from moeray.cluster.offload import checkpoint
from moeray.cluster.text import Answer

Row = tuple[int, float | None, Sequence[tuple[int, float]]]  # a token, its logprob, and others'


class TextWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    silence = {"text": "", "logprobs": None}

    def __init__(self, generation: Generation, body: CompletionRequest, model: ServedModel) -> None:
        super().__init__(generation, body, model)
        self._scored = body.logprobs is not None
        self._unechoed: dict[int, str] = {}
        self._offsets = [0] * len(generation.choices)  # characters that each one's tokens began
        for place, given in enumerate(body.prompts if body.echo else ()):
            checkpoint()
            decoded = self._tokenizer.decode(generation.choices[place * body.n].request.prompt)
            text = given if isinstance(given, str) else decoded
            for index in range(place * body.n, (place + 1) * body.n):
                self._unechoed[index] = text
                self._offsets[index] = len(text) - len(decoded)  # less a start token's length

    def _delta(self, piece: Piece) -> Json:
        return self._whole([piece])

    def _whole(self, pieces: Sequence[Piece]) -> Json:
        index = pieces[0].choice
        echo = self._unechoed.pop(index, None)
        text = "".join(p.text for piece in pieces for p in piece.parts if isinstance(p, Answer))
        logprobs = self._columns(index, echo is not None, pieces) if self._scored else None
        return {"text": (echo or "") + text, "logprobs": logprobs}

    def _columns(self, index: int, echoes: bool, pieces: Sequence[Piece]) -> Json:
        choice = self.generation.choices[index]
        prompt = choice.request.prompt if echoes else ()
        reply = [(p.token, p.logprob, p.top_logprobs) for p in pieces if p.token is not None]

        def rows() -> Iterator[Row]:
            if prompt:
                scores = zip(prompt, chain([(None, ())], choice.prompt_scores), strict=True)
                yield from ((token, *score) for token, score in scores)
            yield from reply

        tokens = [*prompt, *(token for token, _, _ in reply)]
        return {
            "tokens": LongList(map(self._spell, tokens)),
            "token_logprobs": LongList(logprob for _, logprob, _ in rows()),
            "top_logprobs": LongList(map(self._alternatives, rows())),
            "text_offset": LongList(self._places(index, tokens, len(prompt))),
        }

    def _alternatives(self, row: Row) -> Json | None:
        """As at OpenAI, the chosen token is always among them."""
        token, logprob, others = row
        if logprob is None:
            return None
        return {self._spell(other): value for other, value in [*others, (token, logprob)]}

    def _places(self, index: int, tokens: Sequence[int], echoed: int) -> Iterator[int]:
        """Where each token begins in the text. A control token is in it only if it is echoed."""
        tokenizer = self._tokenizer
        for at, token in enumerate(tokens):
            yield max(self._offsets[index], 0)
            if at < echoed or token not in tokenizer.control_ids:
                self._offsets[index] += sum(b & 0xC0 != 0x80 for b in tokenizer.token_bytes(token))
