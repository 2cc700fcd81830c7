"""Which worker is likeliest to hold a prompt's prefix. No I/O."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.messages import Request

REMEMBERED = 100_000  # conversation keys and pages, of each


@dataclass(frozen=True, slots=True)
class Seen:
    worker: str
    ends_a_prompt: bool


@dataclass(frozen=True, slots=True)
class Trace:
    """What a request is known by, however often it is placed."""

    session: int | None
    pages: list[int]
    ends_anew: bool  # an end that others have reached already may be a part of a system prompt


class Affinity:
    """Remembers where requests went. A wrong guess costs a restore from the shared cache."""

    def __init__(self) -> None:
        self._sessions: OrderedDict[int, str] = OrderedDict()
        self._pages: OrderedDict[int, Seen] = OrderedDict()

    def trace(self, request: Request, session: str) -> Trace:
        key, pages = hash((request.cache_salt, session)) if session else None, page_hashes(request)
        return Trace(key, pages, bool(pages) and pages[-1] not in self._pages)

    def rank(self, trace: Trace, loads: Mapping[str, int]) -> list[str]:
        """The workers of `loads`, best first."""
        by_load = sorted(loads, key=lambda worker: loads[worker])
        best = None if trace.session is None else self._sessions.get(trace.session)
        if best not in loads:
            pages = map(self._pages.get, reversed(trace.pages))
            seen = next((seen for seen in pages if seen and seen.worker in loads), None)
            # Conversations that share only a system prompt must not all gather on one worker.
            follows = seen and (seen.ends_a_prompt or loads[seen.worker] == loads[by_load[0]])
            best = seen.worker if seen and follows else None
        return sorted(by_load, key=lambda worker: worker != best)

    def note(self, trace: Trace, worker: str) -> None:
        if trace.session is not None:
            _remember(self._sessions, trace.session, worker)
        within = Seen(worker, False)
        for page in trace.pages[:-1]:
            _remember(self._pages, page, within)
        if trace.pages:
            _remember(self._pages, trace.pages[-1], Seen(worker, trace.ends_anew))


def page_hashes(request: Request) -> list[int]:
    """A hash for each full page, of all the tokens and images up to its end."""
    tokens = memoryview(array("i", request.prompt))
    state, chain = xxhash.xxh3_64(seed=hash(request.cache_salt)), []
    images = deque(request.images)
    for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        state.update(tokens[end - PAGE_TOKENS : end])
        while images and images[0].start < end:
            state.update(images.popleft().digest)
        chain.append(state.intdigest())
    return chain


def _remember(table: OrderedDict[int, Any], key: int, value: object) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > REMEMBERED:
        table.popitem(last=False)
