"""Things that are compared take turns, so that they share the machine's drift."""

from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name")
Result = TypeVar("Result")


def in_turns(works: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """Each work's result in each round. Every other round runs backwards."""
    results: dict[Name, list[Result]] = {name: [] for name in works}
    for index in range(rounds):
        for name in list(works)[:: -1 if index % 2 else 1]:
            results[name].append(works[name]())
    return results
