"""What an API has to provide to put a generation in its own shapes."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from starlette.responses import Response

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.generation.choice import Piece
from moeray.cluster.api.generation.encoding import encode
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.requests.shared import GenerationRequest
from moeray.cluster.fields import Json
from moeray.cluster.text import Call, Part


class Writer:
    """One for each reply. Either `whole` is called, or the others, which give events.

    It is made off the event loop, and used on it. So what may be long in a reply is a `LongList`.
    """

    epilogue = b""

    def __init__(self, generation: Generation, body: GenerationRequest, model: ServedModel) -> None:
        self.generation, self._model = generation, model.card.name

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

    def fail(self, error: ApiError) -> Json:
        return error.for_openai()

    def _progress(self) -> Json:
        """Named as llama.cpp names it."""
        usage = self.generation.usage
        counts = {"total": usage.prompt, "cache": usage.cached, "processed": usage.computed}
        return {"prompt_progress": counts}

    def _timings(self) -> Json:
        """As llama-server's. The prompt's time runs from the request to its first token."""
        usage, tallies = self.generation.usage, [c.tally for c in self.generation.choices]
        firsts = [tally.first_token_at for tally in tallies if tally.first_token_at]
        first = min(firsts, default=time.monotonic())
        last = max(first, *(tally.last_token_at for tally in tallies))
        computed = usage.prompt - usage.cached
        timings = {"cache_n": usage.cached, "prompt_n": computed, "predicted_n": usage.completion}
        return {
            "timings": timings
            | _rates("prompt", computed, first - tallies[0].started)
            | _rates("predicted", max(usage.completion - 1, 0), last - first)
        }


def _rates(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_ms": round(1000 * seconds, 3),
        f"{name}_per_token_ms": round(1000 * seconds / tokens, 3) if tokens else 0.0,
        f"{name}_per_second": round(tokens / seconds, 3) if seconds else 0.0,
    }


def framed(event: Json) -> Iterator[bytes]:
    """As a server-sent event. Responses and Messages name theirs by their type."""
    name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
    return chain([name + b"data: "], encode(event), [b"\n\n"])


def json_response(body: Json) -> Response:
    return Response(b"".join(encode(body)), media_type="application/json")


def joined(pieces: Iterable[Piece]) -> Iterator[Part]:
    """Their parts, with each run of thoughts or of answers as one."""
    parts: Iterable[Any] = (part for piece in pieces for part in piece.parts)
    for kind, run in groupby(parts, type):
        if kind is Call:
            yield from run
        else:
            yield kind("".join(part.text for part in run))
