"""A text completion's choices."""

from collections.abc import Container, Sequence

from moeray.cluster.api.choice import Choice, Piece
from moeray.cluster.api.fields import Json
from moeray.cluster.api.generation import Generation
from moeray.cluster.api.model import ServedModel
from moeray.cluster.api.openai.requests import CompletionRequest
from moeray.cluster.api.openai.writer import ChoicesWriter
from moeray.cluster.text import Answer

Row = tuple[str, float | None, Json | None, int]
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class TextWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    silence = {"text": "", "logprobs": None}

    def __init__(self, generation: Generation, body: CompletionRequest, model: ServedModel) -> None:
        super().__init__(generation, body, model)
        self._scored = body.logprobs is not None
        prompts = [prompt for prompt in body.prompts for _ in range(body.n)]
        self._unechoed = dict(enumerate(prompts)) if body.echo else {}
        self._offsets = [0] * len(prompts)  # the characters that each choice's tokens have begun

    def _delta(self, piece: Piece) -> Json:
        return self._whole([piece])

    def _whole(self, pieces: Sequence[Piece]) -> Json:
        index = pieces[0].choice
        text, rows = self._echo(self.generation.choices[index])
        text += "".join(p.text for piece in pieces for p in piece.parts if isinstance(p, Answer))
        if not self._scored:
            return {"text": text, "logprobs": None}
        unwritten = self._tokenizer.control_ids
        rows += [
            self._row(index, piece.token, piece.logprob, piece.top_logprobs, unwritten)
            for piece in pieces
            if piece.token is not None
        ]
        columns = {name: [row[at] for row in rows] for at, name in enumerate(COLUMNS)}
        return {"text": text, "logprobs": columns}

    def _echo(self, choice: Choice) -> tuple[str, list[Row]]:
        """The prompt, the first time that it is asked for."""
        if (given := self._unechoed.pop(choice.index, None)) is None:
            return "", []
        decoded = self._tokenizer.decode(choice.prompt)
        text, rows = given if isinstance(given, str) else decoded, []
        if self._scored:
            self._offsets[choice.index] = len(text) - len(decoded)  # less a start token's length
            scores = zip(choice.prompt, [(None, ()), *choice.prompt_scores], strict=True)
            rows = [self._row(choice.index, token, *score) for token, score in scores]
        return text, rows

    def _row(
        self,
        index: int,
        token: int,
        logprob: float | None,
        others: Sequence[tuple[int, float]],
        unwritten: Container[int] = (),
    ) -> Row:
        offset = max(self._offsets[index], 0)
        if token not in unwritten:
            self._offsets[index] += sum(
                b & 0xC0 != 0x80 for b in self._tokenizer.token_bytes(token)
            )
        # As at OpenAI, the chosen token is always among the alternatives.
        top = {self._spell(other): value for other, value in [*others, (token, logprob)]}
        return self._spell(token), logprob, None if logprob is None else top, offset
