"""Which experts deserve a place in RAM."""

import io
import logging
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeray.workers.machine.private_files import write_private

HALF_LIFE_TOKENS = 256
SAVING_SECONDS = 5.0

log = logging.getLogger(__name__)


class Uses:
    """How often each expert was chosen lately. `file` keeps that for the next start."""

    def __init__(self, layers: int, experts: int, file: Path | None = None) -> None:
        self._scores, self._file = np.zeros((layers, experts)), file
        self._saving: threading.Timer | None = None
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

    def save_soon(self) -> None:
        if self._file and not self._saving:
            self._saving = threading.Timer(SAVING_SECONDS, self._save, [self._file])
            self._saving.daemon = True
            self._saving.start()

    def _save(self, file: Path) -> None:
        self._saving = None
        np.save(data := io.BytesIO(), self._scores)
        try:
            write_private(file, [data.getbuffer()])
        except OSError as error:
            log.warning("The next start will not know which experts are used most: %s", error)
            self._file = None
