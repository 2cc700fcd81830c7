"""Weights in the packed form that every kernel reads. csrc/layouts.h describes the bytes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

PANEL_ROWS = 32


@dataclass(frozen=True)
class Matrix:
    format: str
    rows: int
    columns: int
    panels: NDArray[np.uint8]  # [ceil(rows / PANEL_ROWS), bytes]; the rows added are zero
