"""/infill, in llama-server's shapes."""

from collections.abc import Iterable, Sequence

from moeray.cluster.api.generation.choice import Piece
from moeray.cluster.api.generation.writer import Writer
from moeray.cluster.api.order import Order
from moeray.cluster.api.requests.shared import GenerationRequest
from moeray.cluster.fields import Count, Fields, Json, Many, Real
from moeray.cluster.text import Answer
from moeray.cluster.text.fill_in import FillIn


class File(Fields):
    filename: str = "file"
    text: str


class InfillRequest(GenerationRequest):
    input_prefix: str
    input_suffix: str
    input_extra: Many[File] = []
    prompt: str = ""  # the line so far, which goes on from the prefix
    n_indent: Count = 0
    t_max_predict_ms: Real = 0

    def orders(self) -> list[Order]:
        wanted = FillIn(
            self.input_prefix + self.prompt,
            self.input_suffix,
            [(file.filename, file.text) for file in self.input_extra],
            self.n_indent,
            self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
        )
        return [self._order(wanted)]


class InfillWriter(Writer):
    def whole(self, pieces: Sequence[Piece]) -> Json:
        [choice], usage = self.generation.choices, self.generation.usage
        word, timings = choice.reader.stop_string, self._timings()
        ending = "limit" if choice.tally.finish == "length" else "word" if word else "eos"
        return {
            **self._chunk(pieces),
            "stop": True,
            "model": self._model,
            "stop_type": ending,
            "stopping_word": word or "",
            "truncated": False,
            "tokens_cached": usage.cached,
            **timings,
            # As llama.vim asks for them, through `response_fields`.
            **{f"timings/{name}": value for name, value in timings["timings"].items()},
        }

    def write(self, piece: Piece) -> Iterable[Json]:
        return [self._chunk([piece])] if piece.parts else []

    def heartbeat(self) -> Iterable[Json]:
        return [self._chunk([]) | self._progress()]

    def end(self) -> Iterable[Json]:
        return [self.whole([])]

    def _chunk(self, pieces: Sequence[Piece]) -> Json:
        usage = self.generation.usage
        text = "".join(p.text for piece in pieces for p in piece.parts if isinstance(p, Answer))
        counts = {"tokens_predicted": usage.completion, "tokens_evaluated": usage.prompt}
        return {"index": 0, "content": text, "stop": False, **counts}
