"""Decoded pictures, in a fixed room. Agents send each of theirs again with every turn."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from moeray.cluster.offload import run_on
from moeray.cluster.text.pictures import BadPicture, Picture
from moeray.cluster.text.tokenizer import utf8
from moeray.workers.engine.messages import Image, QueueFull
from moeray.workers.errors import UserError
from moeray.workers.spec import VisionSpec
from moeray.workers.vision.tiles import layout, pixel_bytes, tiles

MOST_IDLE = 4096  # pictures, however small
MOST_WAITING = 256  # requests, each on one of the threads that text needs too

# One picture at a time bounds the memory. A refusal from a header waits for no decoding.
_headers, _decoder = ThreadPoolExecutor(1, "headers"), ThreadPoolExecutor(1, "decoder")
_waiting = threading.Semaphore(MOST_WAITING)

T = TypeVar("T")


@dataclass
class Entry:
    key: bytes
    texts: Sequence[str]  # around and between its tiles
    tokens: Sequence[int]  # of each tile
    tiles: Sequence[Image] = ()  # once it is decoded


class Lease:
    """A request's images. Their pixels stay in the store until this is closed, or dropped."""

    def __init__(self) -> None:
        self.images: list[Image] = []
        self.keys: frozenset[bytes] = frozenset()

    def close(self) -> None:
        self.images.clear()  # a finished request may linger until the next collection
        self.keys = frozenset()


class Store:
    """Any thread may call it, but not the event loop's."""

    def __init__(self, spec: VisionSpec, context: int) -> None:
        self._spec = spec
        self._capacity = pixel_bytes(spec, context) // (3 * spec.token_side**2)  # in tokens
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # longest unused first
        self._leases: WeakSet[Lease] = WeakSet()

    def look_up(self, picture: Picture, salt: str) -> Entry:
        """From its header, if it is new. Salts share nothing, so no delay betrays a picture."""
        digest = hashlib.sha256(hashlib.sha256(utf8(salt)).digest())
        digest.update(utf8(picture.url))
        key = digest.digest()
        return self._entries.get(key) or Entry(key, *_read(_headers, self._layout, picture))

    def lease(self, wanted: Sequence[tuple[Picture, Entry]]) -> tuple[Lease, list[Entry]]:
        """The entries, decoded. Raises QueueFull, before any decoding, if others have the room."""
        lease = Lease()
        entries = self._admit(lease, [entry for _, entry in wanted])
        try:
            for (picture, _), entry in zip(wanted, entries, strict=True):
                if not entry.tiles:
                    _read(_decoder, partial(self._decode, entry), picture)
        except BaseException:
            lease.close()
            raise
        return lease, entries

    def _admit(self, lease: Lease, wanted: Sequence[Entry]) -> list[Entry]:
        with self._lock:
            known = {entry.key: entry for entry in wanted} | self._entries
            keys = frozenset(entry.key for entry in wanted)
            used = keys.union(*(other.keys for other in self._leases))
            room = self._capacity - sum(sum(known[key].tokens) for key in used)
            if room < 0:
                raise QueueFull("Too many large images are in use. Try again shortly.")
            for age, key in enumerate([key for key in reversed(self._entries) if key not in used]):
                room -= sum(known[key].tokens)
                if room < 0 or age >= MOST_IDLE or not known[key].tiles:
                    del self._entries[key]
            for key in keys:
                self._entries[key] = known[key]
                self._entries.move_to_end(key)
            lease.keys = keys
            self._leases.add(lease)
            return [known[entry.key] for entry in wanted]

    def _layout(self, url: str) -> tuple[Sequence[str], Sequence[int]]:
        from moeray.cluster.api.images.decoding import size_of  # Pillow, only once it is needed

        return layout(self._spec, *size_of(url))

    def _decode(self, entry: Entry, url: str) -> None:
        from moeray.cluster.api.images.decoding import decoded

        if not entry.tiles:  # another request may have been first
            found = tiles(self._spec, decoded(url)).tiles
            entry.tiles = [Image(0, t.rows, t.columns, t.width, t.height, t.pixels) for t in found]


def _read(thread: Executor, work: Callable[[str], T], picture: Picture) -> T:
    def attempt() -> T | BadPicture:
        try:
            return work(picture.url)
        except UserError as error:  # whose traceback holds the pixels, so it goes no further
            return BadPicture(picture.where, str(error))

    if not _waiting.acquire(blocking=False):
        raise QueueFull("Too many images are waiting to be decoded. Try again shortly.")
    try:
        result = run_on(thread, attempt)
    finally:
        _waiting.release()
    if isinstance(result, BadPicture):
        raise result
    return result
