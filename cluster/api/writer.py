"""What an API has to provide to put a generation in its own shapes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from moeray.cluster.api.choice import Piece
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.fields import Json
from moeray.cluster.api.generation import Generation
from moeray.cluster.text import Call, Part


class Writer:
    """One for each reply. Either `whole` is called, or the others, which give events."""

    epilogue = b""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    def whole(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def begin(self) -> Iterable[Json]:
        return ()

    def write(self, piece: Piece) -> Iterable[Json]:
        raise NotImplementedError

    def heartbeat(self) -> Iterable[Json]:
        """Real events that add nothing to the reply: clients' idle timers ignore SSE comments."""
        raise NotImplementedError

    def end(self) -> Iterable[Json]:
        raise NotImplementedError

    def fail(self, error: ApiError) -> Iterable[Json]:
        raise NotImplementedError

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))

    def _progress(self) -> Json:
        """Named as llama.cpp names it."""
        usage = self.generation.usage
        counts = {"total": usage.prompt, "cache": usage.cached, "processed": usage.computed}
        return {"prompt_progress": counts}


def encode(body: Any) -> bytes:
    # Some clients split lines at U+2028 and U+0085 too.
    return to_json(body, ensure_ascii=True, inf_nan_mode="null")


def json_response(body: Json) -> Response:
    return Response(encode(body), media_type="application/json")


def joined(pieces: Iterable[Piece]) -> Iterator[Part]:
    """Their parts, with each run of thoughts or of answers as one."""
    parts: Iterable[Any] = (part for piece in pieces for part in piece.parts)
    for kind, run in groupby(parts, type):
        if kind is Call:
            yield from run
        else:
            yield kind("".join(part.text for part in run))
