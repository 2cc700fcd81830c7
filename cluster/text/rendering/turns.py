"""Tokenizing a conversation without going through its earlier turns again."""

import hashlib
import threading
from array import array
from collections import OrderedDict

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.tokenizer import Tokenizer, utf8

REMEMBERED_BYTES = 64 << 20
ENTRY_BYTES = 256  # what an entry takes beside its tokens


class TurnEncoder:
    """Remembers the tokens of the text between markers. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._room = REMEMBERED_BYTES
        self._lock = threading.Lock()
        self._known: OrderedDict[bytes, array[int]] = OrderedDict()  # longest unused first

    def encode(self, text: str, salt: str, longest: int | None = None) -> list[int]:
        """Salts share nothing, so the time that this takes tells none what another has sent."""
        seed = hashlib.sha256(utf8(salt)).digest()
        parts = self._tokenizer.cut(text)
        keys = [_key(seed, part) for part in parts]
        with self._lock:
            found = {key: self._known[key] for key in keys if key in self._known}
        new = {key: part for key, part in zip(keys, parts, strict=True) if key not in found}
        self._tokenizer.refuse_hopeless([*new.values()], longest)
        for key, tokens in zip(new, self._tokenizer.encode_each([*new.values()]), strict=True):
            found[key] = array("I", tokens)
        self._remember(found)
        ids = array("I")
        for key in keys:
            ids += found[key]
        return ids.tolist()

    def _remember(self, used: dict[bytes, "array[int]"]) -> None:
        with self._lock:
            for key, ids in used.items():
                if self._known.pop(key, None) is None:
                    self._room -= _weight(ids)
                self._known[key] = ids
            while self._room < 0:
                self._room += _weight(self._known.popitem(last=False)[1])


def _key(seed: bytes, part: str) -> bytes:
    checkpoint()
    return hashlib.sha256(seed + utf8(part)).digest()


def _weight(ids: "array[int]") -> int:
    return ENTRY_BYTES + ids.itemsize * len(ids)
