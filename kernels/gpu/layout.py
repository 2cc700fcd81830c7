"""A packed layout as the constants that a kernel is compiled for."""

from dataclasses import dataclass, fields
from functools import cache

import numpy as np

from moeray.kernels.matrix import FORMATS


@dataclass(frozen=True)
class Layout:
    """csrc/core/layouts.h explains the fields. The table's 16 bytes are four words."""

    name: str
    kind: str
    low_bits: int
    high_bits: int
    index_bits: int
    entry_columns: int
    group: int
    block: int
    zero: int
    has_min: bool
    subs: str
    bf16_scale: bool
    divisor: int
    block_bytes: int
    indices_at: int
    subs_at: int
    d_at: int
    has_table: bool = False
    table0: int = 0
    table1: int = 0
    table2: int = 0
    table3: int = 0

    @property
    def wide(self) -> bool:
        """Whether bfloat16 would lose some of the weights' bits."""
        return self.kind in ("f32", "f16")


@cache
def layout_of(format: str) -> Layout:
    source = FORMATS[format]
    shared = {f.name: getattr(source, f.name) for f in fields(Layout)[1:] if "table" not in f.name}
    words = np.array(source.table, np.uint8).view("<u4").tolist()
    table = {f"table{index}": word for index, word in enumerate(words)}
    return Layout(format, **shared, has_table=bool(table), **table)
