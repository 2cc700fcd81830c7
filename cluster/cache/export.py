"""A named prefix as one file, format 1. Integers are little-endian.

 0  magic "MOERAYPX"
 8  u32  format
12  u32  length of the record
16  XXH3-128 of the record, most significant byte first
32  the record (prefix.py)
    a block file (blockfile.py) for each full page, in order, each of the record's `block_bytes`
    the block file of its snapshot, if the record has one
"""

import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.prefix import Prefix
from moeray.cluster.offload import offload
from moeray.kernels.kv import read_values
from moeray.workers.engine.store.blocks import SNAPSHOT, Block
from moeray.workers.errors import UserError

MAGIC = b"MOERAYPX"
FORMAT = 1
HEADER = struct.Struct("<8sII16s")
RECORD_BYTES = 64 << 20  # millions of tokens
SPARE_RECORD_BYTES = 4 << 20  # so that a server with a short context can import for others
RECORD_BYTES_PER_TOKEN = 8


class DamagedExport(UserError):
    def __init__(self, why: str) -> None:
        super().__init__(f"The file is damaged: {why}. Copy or export it again.")


@dataclass(frozen=True)
class PageForm:
    """What the blocks of one server's model and settings have in common."""

    seed: str
    arrays: dict[str, tuple[str, tuple[int, ...]]]
    block_bytes: int
    snapshot: "PageForm | None" = None  # the same of its snapshots, if it has sequence state

    @classmethod
    def of(
        cls, seed: bytes, arrays: dict[str, NDArray[Any]], snapshot_bytes: int = 0
    ) -> "PageForm":
        size = blockfile.size_of(_shapes(arrays))
        shapes: blockfile.Shapes = {SNAPSHOT: ("<f4", (snapshot_bytes // 4,))}
        snapshot = cls(seed.hex(), shapes, blockfile.size_of(shapes)) if snapshot_bytes else None
        return cls(seed.hex(), _shapes(arrays), size, snapshot)

    def check(self, data: bytes, key: bytes, parent: bytes | None) -> Block:
        """The block in `data`, if it is sound and belongs at this place in a chain."""
        try:
            block = blockfile.decode(data)
        except blockfile.DamagedBlock as error:
            raise DamagedExport(f"a block is unusable, as {error}") from None
        if (block.key, block.parent) != (key, parent):
            raise DamagedExport("a block does not belong to its tokens")
        if _shapes(block.arrays) != self.arrays:
            raise DamagedExport("a block does not have this model's shape")
        values = (a if a.dtype.kind == "f" else read_values(a) for a in block.arrays.values())
        if not all(np.isfinite(each).all() for each in values):
            raise DamagedExport("a block holds NaN or infinite values")
        return block


def encode_head(prefix: Prefix) -> bytes:
    """All that comes before the blocks."""
    record = prefix.model_dump_json(exclude={"pinned"}).encode()
    return HEADER.pack(MAGIC, FORMAT, len(record), xxhash.xxh3_128_digest(record)) + record


class Reader:
    """Takes an export apart as it arrives."""

    def __init__(self, parts: AsyncIterator[bytes]) -> None:
        self._parts = parts
        self._data = bytearray()

    async def head(self, context: int) -> Prefix:
        await self._fill(len(MAGIC))
        if not self._data.startswith(MAGIC):
            raise UserError("This is not an exported prefix. Make one with `moeray cache export`.")
        _, version, size, checksum = HEADER.unpack(await self.take(HEADER.size))
        if version != FORMAT:
            raise UserError(f"This export has format {version}, not {FORMAT}. Upgrade moeray.")
        if size > RECORD_BYTES:
            raise DamagedExport("its record is too long")
        if size > SPARE_RECORD_BYTES + RECORD_BYTES_PER_TOKEN * context:
            raise UserError(
                f"This prefix is far longer than the context of {context} tokens, or the file is "
                "damaged. Raise --max-context, or export it again."
            )
        record = await self.take(size)
        if xxhash.xxh3_128_digest(record) != checksum:
            raise DamagedExport("its record's checksum is wrong")
        try:
            return await offload(Prefix.model_validate_json, record)
        except ValueError:
            raise DamagedExport("its record is not valid") from None

    async def take(self, size: int) -> bytes:
        if not await self._fill(size):
            raise DamagedExport("it is cut short")
        taken = bytes(self._data[:size])
        del self._data[:size]
        return taken

    async def end(self) -> None:
        if await self._fill(1):
            raise DamagedExport("something follows its last block")

    async def _fill(self, size: int) -> bool:
        while len(self._data) < size and (part := await anext(self._parts, None)) is not None:
            self._data += part
        return len(self._data) >= size


def _shapes(arrays: dict[str, NDArray[Any]]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
