"""/infill, in llama-server's shapes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from moeray.cluster.api.choice import Piece
from moeray.cluster.api.encoding import encode
from moeray.cluster.api.endpoints import Endpoints
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.generation import Generation
from moeray.cluster.api.model import ServedModel
from moeray.cluster.api.openai.errors import error_body
from moeray.cluster.api.openapi import takes
from moeray.cluster.api.order import Order
from moeray.cluster.api.requests import GenerationRequest
from moeray.cluster.api.writer import Writer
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
    def __init__(self, generation: Generation, _: InfillRequest, model: ServedModel) -> None:
        super().__init__(generation)
        self._model = model.card.name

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

    def fail(self, error: ApiError) -> Iterable[Json]:
        return [error_body(error)]

    def frame(self, event: Json) -> Iterator[bytes]:
        return chain([b"data: "], encode(event), [b"\n\n"])

    def _chunk(self, pieces: Sequence[Piece]) -> Json:
        usage = self.generation.usage
        text = "".join(p.text for piece in pieces for p in piece.parts if isinstance(p, Answer))
        counts = {"tokens_predicted": usage.completion, "tokens_evaluated": usage.prompt}
        return {"index": 0, "content": text, "stop": False, **counts}


def infill_routes(endpoints: Endpoints) -> APIRouter:
    routes = APIRouter()

    @routes.post("/infill", openapi_extra=takes(InfillRequest))
    async def infill(request: Request) -> Response:
        return await endpoints.generate(request, InfillRequest, InfillWriter)

    return routes
