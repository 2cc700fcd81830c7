"""Replies as JSON, a part at a time. With logprobs, one can take gigabytes and minutes."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

CHUNK_BYTES = 32 << 10  # a few milliseconds' work
_GAP = secrets.token_hex(16)  # stands for a long list; no client can know it
_QUOTED_GAP = to_json(_GAP)


class LongList:
    """Its items are made as they are written, once."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items


def encode(body: Any) -> Iterator[bytes]:
    lists: list[LongList] = []

    def gap(long: LongList) -> str:
        lists.append(long)
        return _GAP

    # Some clients split lines at U+2028 and U+0085 too.
    text = to_json(body, ensure_ascii=True, inf_nan_mode="null", fallback=gap)
    head, *tails = text.split(_QUOTED_GAP) if lists else [text]
    yield head
    for long, tail in zip(lists, tails, strict=True):
        yield b"["
        for place, item in enumerate(long.items):
            yield b"," if place else b""
            yield from encode(item)
        yield b"]" + tail


def chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Each but the last has at least CHUNK_BYTES."""
    chunk = bytearray()
    for part in parts:
        chunk += part
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
