"""Logits that stay on their device, but for each row's likeliest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import Ops, Tensor

Floats = NDArray[np.float32]

SHORTLIST_TOKENS = 256


@dataclass(eq=False)
class Shortlist:
    """Of one row. `whole` must be asked for before the model's next step."""

    size: int  # of the row
    ids: NDArray[np.intp]  # in order
    logits: Floats
    floor: float  # the least of those. No other token's is greater.
    least: float  # of the row, or NaN if it has one
    # The other tokens' probability, in units of a token's at the floor.
    rest: float
    tempered_rest: float  # at the temperature that the row was listed for
    fetch: Callable[[], Floats]

    @cached_property
    def whole(self) -> Floats:
        return self.fetch()

    def log_total(self) -> float:
        """Of the whole row's softmax."""
        peak = float(self.logits.max())
        listed = float(np.exp(self.logits - peak).sum())
        return peak + math.log(listed + self.rest * math.exp(self.floor - peak))


Row: TypeAlias = Floats | Shortlist
Logits: TypeAlias = Floats | Sequence[Shortlist]


def whole(row: Row) -> Floats:
    return row.whole if isinstance(row, Shortlist) else row


def all_finite(logits: Logits) -> bool:
    if isinstance(logits, np.ndarray):
        return math.isfinite(logits.max()) and math.isfinite(logits.min())
    return all(math.isfinite(row.logits.max()) and math.isfinite(row.least) for row in logits)


def read_shortlists(
    ops: Ops,
    logits: Tensor,
    temperatures: Sequence[float],
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Shortlist]:
    """All of the device's work is queued before `meanwhile`, and awaited after it."""
    size = logits.shape[1]
    count = min(SHORTLIST_TOKENS, size)
    sharpness = np.array([(1, 1 / temperature) for temperature in temperatures], np.float32)
    packed = ops.shortlist(logits, count, sharpness)
    meanwhile()
    found = ops.read(packed)
    ids, listed, facts = found[:, :count].astype(np.intp), found[:, count:-4], found[:, -4:]

    def fetch(row: int) -> Floats:
        return ops.read(logits[row])

    return [
        Shortlist(size, ids[row], listed[row], floor, least, rest, tempered, partial(fetch, row))
        for row, (floor, least, rest, tempered) in enumerate(facts.tolist())
    ]
