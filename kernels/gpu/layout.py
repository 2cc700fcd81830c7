"""A packed layout as the constants that a kernel is compiled for."""

from dataclasses import dataclass, fields
from functools import cache

from moeray.kernels.matrix import FORMATS


@dataclass(frozen=True)
class Layout:
    """csrc/core/layouts.h explains the fields. A table is one number, its first byte lowest."""

    name: str
    kind: str
    low_bits: int
    high_bits: int
    entries: str
    index_bits: int
    entry_columns: int
    group: int
    block: int
    zero: int
    has_min: bool
    subs: str
    shift: int
    d_kind: str
    divisor: int
    block_bytes: int
    indices_at: int
    subs_at: int
    shifts_at: int
    d_at: int
    table: int
    sub_table: int

    @property
    def wide(self) -> bool:
        """Whether bfloat16 would lose some of the weights' bits."""
        return self.kind in ("f32", "f16")


@cache
def layout_of(format: str) -> Layout:
    source = FORMATS[format]
    shared = {f.name: getattr(source, f.name) for f in fields(Layout)[1:] if "table" not in f.name}
    table, sub_table = (int.from_bytes(t, "little") for t in (source.table, source.sub_table))
    return Layout(format, **shared, table=table, sub_table=sub_table)
