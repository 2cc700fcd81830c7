"""A block as a file, format 1. Integers are little-endian.

  0  magic "MOERAYKV"
  8  u32  format
 12  u32  length of the table
 16  key, 32 bytes
 48  parent's key, 32 bytes; zeros for a first block
 80  table: JSON [[name, type, shape], ...], with spaces after it up to a multiple of 64 bytes
     into the file. A type is an integer or a float, as NumPy spells it: "|i1", "<u2", "<f4"
     each array in C order, with zeros after it up to a multiple of 64
end  XXH3-128 of everything before it, 16 bytes, most significant first

What the arrays mean is the model's affair, and is covered by the key. So new kinds of state are
new arrays, and need no new format.
"""

import json
import math
import re
import struct
from pathlib import Path

import numpy as np
import xxhash

from moeray.workers.engine.store.blocks import Block

MAGIC = b"MOERAYKV"
FORMAT = 1
HEADER = struct.Struct("<8sII32s32s")
NO_PARENT = bytes(32)
ALIGNMENT = 64
CHECKSUM_BYTES = 16
PLAIN_TYPE = re.compile(r"\|[iu]1|<[iuf][248]")

Shapes = dict[str, tuple[str, tuple[int, ...]]]  # each array's type and shape, by name


class DamagedBlock(Exception):
    pass


def root_in(folder: Path) -> Path:
    """Where a cache folder keeps its blocks."""
    return folder / f"blocks-{FORMAT}"


def size_of(shapes: Shapes) -> int:
    """Of the file for a block with such arrays."""
    sizes = (np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in shapes.values())
    arrays = sum(size + -size % ALIGNMENT for size in sizes)
    return HEADER.size + len(_table(shapes)) + arrays + CHECKSUM_BYTES


def _table(shapes: Shapes) -> bytes:
    table = json.dumps([(name, *form) for name, form in shapes.items()]).encode()
    return table + b" " * (-(HEADER.size + len(table)) % ALIGNMENT)


def encode(block: Block) -> list[bytes | memoryview]:
    """The file's contents, in parts that share the arrays' memory."""
    table = _table({name: (a.dtype.str, a.shape) for name, a in block.arrays.items()})
    header = HEADER.pack(MAGIC, FORMAT, len(table), block.key, block.parent or NO_PARENT)
    parts: list[bytes | memoryview] = [header, table]
    for array in block.arrays.values():
        parts += [array.ravel().view(np.uint8).data, bytes(-array.nbytes % ALIGNMENT)]
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    return [*parts, checksum.digest()]


def decode_header(data: bytes | memoryview) -> tuple[bytes, bytes | None, int]:
    """The key, the parent's key and the table's length, unverified."""
    if len(data) < HEADER.size:
        raise DamagedBlock("it is cut short")
    magic, version, table_bytes, key, parent = HEADER.unpack_from(data)
    if (magic, version) != (MAGIC, FORMAT):
        raise DamagedBlock(f"it is not a block of format {FORMAT}")
    return key, None if parent == NO_PARENT else parent, table_bytes


def decode(data: bytes | memoryview) -> Block:
    """The arrays are read-only views of `data`."""
    key, parent, table_bytes = decode_header(data)
    body = memoryview(data)[:-CHECKSUM_BYTES]
    if xxhash.xxh3_128_digest(body) != data[-CHECKSUM_BYTES:]:
        raise DamagedBlock("its checksum is wrong")
    offset = HEADER.size + table_bytes
    arrays = {}
    try:
        for name, dtype, shape in json.loads(bytes(data[HEADER.size : offset])):
            if not PLAIN_TYPE.fullmatch(dtype) or min(shape, default=0) < 0:
                raise ValueError(f"{dtype} {shape} is no array of numbers")
            arrays[name] = np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes + -arrays[name].nbytes % ALIGNMENT
    except (ValueError, TypeError, OverflowError) as error:
        raise DamagedBlock(f"its table is wrong: {error}") from error
    if offset != len(body):
        raise DamagedBlock("its table does not match its length")
    return Block(key, parent, arrays)
