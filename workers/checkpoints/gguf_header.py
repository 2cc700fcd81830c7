"""The header of one GGUF file.

`gguf.GGUFReader` makes two arrays of every token and merge, which costs seconds and hundreds of
megabytes, and it cannot say why it rejects a file. Only that package's tables are used here.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any

import gguf
from gguf import GGUFValueType as Kind

from moeray.kernels.matrix import TYPES
from moeray.workers.checkpoints.files import Fields, damaged, mapped, unsupported
from moeray.workers.checkpoints.stored import TOKEN_ROUTES, StoredTensor
from moeray.workers.errors import UserError

_SCALARS: dict[int, str] = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}
_TYPES = {stored.gguf_id: name for name, stored in TYPES.items() if stored.gguf_id >= 0}
_TYPES |= {40: "NVFP4", 43: "F8_E4M3"}  # each matrix's scale is a tensor of its own
_OTHER_TYPES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
# Far above any real header's, and low enough that a false one cannot exhaust memory.
_MAX_HEADER_BYTES = 64 << 20
_MAX_ITEMS = 2 << 20


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self.offset = 0

    def take(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self._data):
            raise damaged(self._path, "its header is incomplete")
        if self.offset > _MAX_HEADER_BYTES:
            raise unsupported(self._path, f"a header of more than {_MAX_HEADER_BYTES >> 20} MiB")
        return self._data[start : self.offset]

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))

    def count(self, size: int = 8, most: int = _MAX_ITEMS) -> int:
        if (count := int.from_bytes(self.take(size), "little")) > most:
            raise damaged(self._path, f"its header claims a size of {count}")
        return count

    def string(self) -> str:
        return self.take(self.count(most=_MAX_HEADER_BYTES)).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.count(4)) == Kind.ARRAY:
            return self._values(self.count(4), self.count())
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == Kind.ARRAY:
            raise unsupported(self._path, "arrays within an array in its header")
        if kind == Kind.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _SCALARS:
            raise damaged(self._path, f"its header has a value of the unknown type {kind}")
        return self.numbers(_SCALARS[kind], count)


def read_header(path: Path) -> tuple[Fields, dict[str, StoredTensor]]:
    """The metadata, and the tensors with their outer dimensions merged into rows."""
    with mapped(path) as data:
        if data[:4] != b"GGUF":
            raise UserError(
                f"{path} is not a GGUF file. Give a GGUF file, or a folder of safetensors."
            )
        return _parse(path, _Cursor(path, data))


def _parse(path: Path, cursor: _Cursor) -> tuple[Fields, dict[str, StoredTensor]]:
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        raise UserError(
            f"{path} has GGUF version {version}. Use a little-endian file of version 2 or 3."
        )
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = Fields(path, {cursor.string(): cursor.value() for _ in range(key_count)})
    entries = []
    for _ in range(tensor_count):
        name = cursor.string()
        columns, *outer = cursor.numbers("Q", cursor.count(4)) or [1]
        format = _format(path, name, cursor.count(4))
        [offset] = cursor.numbers("Q", 1)
        entries.append((name, format, math.prod(outer), columns, offset))

    alignment = metadata.positive("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    start = cursor.offset + -cursor.offset % alignment
    return metadata, {
        name: StoredTensor(path, start + offset, format, rows, columns)
        for name, format, rows, columns, offset in entries
    }


def _format(path: Path, tensor: str, type_id: int) -> str:
    if type_id in _TYPES:
        return _TYPES[type_id]
    name = _OTHER_TYPES.get(type_id, f"number {type_id}")
    if name == "I32" and tensor.endswith(f"{TOKEN_ROUTES}.weight"):
        return name
    raise UserError(
        f"{path}: tensor {tensor} has type {name}, which moeray cannot run. "
        "Choose a file in another type, such as Q4_K_M."
    )
