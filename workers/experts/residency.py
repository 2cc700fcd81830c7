"""Which experts deserve a place in RAM."""

import hashlib
import io
import logging
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.machine.private_files import write_private

HALF_LIFE_TOKENS = 256
SAVING_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Paging:
    resident: int  # experts of each layer
    folder: Path | None = None  # where their uses are remembered


class Uses:
    """How often each expert was chosen lately. The pager counts; this keeps it for a restart."""

    def __init__(self, checkpoint: Checkpoint, folder: Path | None) -> None:
        spec, files = checkpoint.spec, zip(checkpoint.files, checkpoint.stamps, strict=True)
        name = hashlib.sha256(repr([spec.layers, *((f.name, s.size) for f, s in files)]).encode())
        self._file = file = folder and folder / "expert-uses" / name.hexdigest()
        self.scores = np.zeros((spec.layers, spec.routing.experts))
        if file and file.exists():
            try:
                self.scores[:] = np.load(io.BytesIO(file.read_bytes()))
            except (OSError, ValueError, EOFError) as error:
                log.warning("The experts' uses in %s are not taken up: %s", file, error)
        self._saved = self.scores.copy()

    def most_used(self, layer: int, count: int) -> list[int]:
        return np.argsort(-self.scores[layer], kind="stable")[:count].tolist()

    def keep_saving(self) -> None:
        """For as long as it lives."""
        if self._file:
            arguments = weakref.WeakMethod(self._save), self._file
            threading.Thread(None, _repeat, "uses", arguments, daemon=True).start()

    def _save(self, file: Path) -> None:
        if not np.array_equal(self.scores, self._saved):
            self._saved = self.scores.copy()
            np.save(data := io.BytesIO(), self._saved)
            write_private(file, [data.getbuffer()])


def _repeat(method: weakref.WeakMethod, file: Path) -> None:
    try:
        while save := method():
            save(file)
            del save
            time.sleep(SAVING_SECONDS)
    except OSError as error:
        log.warning("The next start will not know which experts are used most: %s", error)
