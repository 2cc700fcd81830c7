"""One model's layers, and their KV, on several devices."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeray.workers.models.decoder import Decoder
from moeray.workers.models.shortlist import Logits
from moeray.workers.models.step import Model, Page, Progress


class SplitModel(Model):
    """Its parts take turns, and the residual passes through the host between them.

    That needs no path from card to card, which some boards lack and some get wrong.
    """

    def __init__(self, parts: Sequence[Decoder]) -> None:
        self.parts = parts
        self.spec, self.capacity = parts[0].spec, parts[0].capacity
        self.mtp = parts[-1].mtp

    def counters(self) -> dict[str, float]:
        return {}

    def advance(self, progress: Progress, layers: int) -> Logits | None:
        stop, logits = progress.layer + layers, None
        for part in self.parts:
            if progress.layer < stop and progress.layer in part.held:
                logits = part.advance(progress, stop - progress.layer)
        return logits

    def read_page(self, page: int) -> Page:
        pieces = [part.read_page(page) for part in self.parts]
        names = dict.fromkeys(name for piece in pieces for name in piece)
        return {name: np.concatenate([p[name] for p in pieces if name in p]) for name in names}

    def write_page(self, page: int, arrays: Page) -> None:
        for part in self.parts:
            part.write_page(page, arrays)

    def read_snapshot(self, slot: int) -> NDArray[np.float32]:
        return np.concatenate([part.read_snapshot(slot) for part in self.parts])

    def write_snapshot(self, slot: int, values: NDArray[np.float32]) -> None:
        for part in self.parts:
            part.write_snapshot(slot, values)
