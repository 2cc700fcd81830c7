"""Things that are compared take turns, so that they share the machine's drift."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name")
Result = TypeVar("Result")


def in_turns(
    works: Mapping[Name, Callable[[], Result]], rounds: int, seconds: float = 0
) -> dict[Name, list[Result]]:
    """Each work's results, from at least so many rounds and seconds."""
    results: dict[Name, list[Result]] = {name: [] for name in works}
    order, end = list(works), time.monotonic() + seconds
    while len(results[order[0]]) < rounds or time.monotonic() < end:
        for name in order:
            results[name].append(works[name]())
        order.reverse()  # so that none is always first
    return results


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began
