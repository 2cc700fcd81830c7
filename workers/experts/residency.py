"""Which experts deserve a place in RAM."""

import io
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeray.workers.machine.private_files import write_private

HALF_LIFE_TOKENS = 256

log = logging.getLogger(__name__)


class Uses:
    """How often each expert was chosen lately. `file` keeps that for the next start."""

    def __init__(self, layers: int, experts: int, file: Path | None = None) -> None:
        self._scores, self._file = np.zeros((layers, experts)), file
        if file and file.exists():
            try:
                self._scores[:] = np.load(io.BytesIO(file.read_bytes()))
            except (OSError, ValueError, EOFError) as error:
                log.warning("The experts' uses in %s are not taken up: %s", file, error)

    def observe(self, layer: int, counts: NDArray[np.intp], tokens: float) -> None:
        self._scores[layer] = self._scores[layer] * 0.5 ** (tokens / HALF_LIFE_TOKENS) + counts

    def most_used(self, layer: int, count: int) -> list[int]:
        return np.argsort(-self._scores[layer], kind="stable")[:count].tolist()

    def swaps(self, layer: int, rising: Sequence[int], idle: Collection[int]) -> dict[int, int]:
        """For those of `rising` that should stay, the one of `idle` whose place each takes."""
        score = self._scores[layer].tolist().__getitem__
        pairs = zip(sorted(rising, key=score, reverse=True), sorted(idle, key=score), strict=False)
        return {new: old for new, old in pairs if score(new) > score(old)}

    def save(self) -> None:
        if not self._file:
            return
        np.save(data := io.BytesIO(), self._scores)
        try:
            write_private(self._file, [data.getbuffer()])
        except OSError as error:
            log.warning("The next start will not know which experts are used most: %s", error)
            self._file = None
