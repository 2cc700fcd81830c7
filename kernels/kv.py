"""The KV cache's element types, as the host sees them.

bf16   uint16: the bits of a bfloat16
q8     uint8: each 32 values are a bfloat16 scale and then 32 int8
"""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

KvDtype: TypeAlias = Literal["bf16", "q8"]

GROUP_VALUES = 32
GROUP = np.dtype([("scale", "<u2"), ("values", "i1", GROUP_VALUES)])


def row_bytes(dims: int, dtype: KvDtype) -> int:
    return 2 * dims if dtype == "bf16" else dims // GROUP_VALUES * GROUP.itemsize


def columns(rows: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    """A view of some of each row's values. The bounds are multiples of 32."""
    if rows.dtype == np.uint16:
        return rows[..., start:stop]
    return rows[..., row_bytes(start, "q8") : row_bytes(stop, "q8")]


def read_values(rows: NDArray[Any]) -> NDArray[np.float32]:
    if rows.dtype == np.uint16:
        return (rows.astype(np.uint32) << 16).view(np.float32)
    groups = rows.view(GROUP)
    with np.errstate(invalid="ignore", over="ignore"):  # damage is the caller's to find
        values = groups["values"] * read_values(groups["scale"])[..., None]
    return values.reshape(*rows.shape[:-1], -1)


def write_values(values: NDArray[np.float32], rows: NDArray[Any]) -> None:
    """Rounds finite values as the kernels do."""
    if rows.dtype == np.uint16:
        bits = values.view(np.uint32)
        rows[...] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return
    groups = rows.view(GROUP)
    values = values.reshape(*groups.shape, GROUP_VALUES)
    write_values(np.abs(values).max(axis=-1) / 127, groups["scale"])
    scales = read_values(groups["scale"])[..., None]
    usable = scales >= np.finfo(np.float32).tiny
    groups["values"] = np.rint(values / np.where(usable, scales, np.inf))
