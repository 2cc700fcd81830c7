"""What a chunk of a prompt costs on this machine, learned from those that run.

A step has a fixed cost, since a few dozen tokens already read most of the experts. The cost of a
token grows with depth, so each job keeps its own.
"""

import sys
from collections import deque
from statistics import median

from moeray.workers.engine.job import Job
from moeray.workers.models.step import PAUSE_SECONDS

SMALLEST_CHUNK = 8
USEFUL_PARTS = 8  # a chunk's tokens take at least this many times its fixed cost
APART = 1.5  # two chunks tell the fixed cost if their sizes differ by this factor
ALIKE_CHUNKS = 8  # in a row, after which a smaller one measures it again


class ChunkCosts:
    def __init__(self, layers: int) -> None:
        self._brief_seconds = PAUSE_SECONDS * layers
        self._fixed: deque[float] = deque(maxlen=5)
        self._last: tuple[int, float] | None = None  # of any job
        self._alike = ALIKE_CHUNKS

    @property
    def fixed_seconds(self) -> float:
        return median(self._fixed) if self._fixed else 0.0

    def measure(self, job: Job, tokens: int, seconds: float) -> None:
        self._alike += 1
        if job.last_chunk:
            (few, short), (many, long) = sorted([job.last_chunk, (tokens, seconds)])
            if many >= APART * few:
                fixed = (short * many - long * few) / (many - few)
                self._fixed.append(max(0, min(fixed, short, long)))
                self._alike = 0
        job.last_chunk = self._last = tokens, seconds

    def beside_streams(self, job: Job, usual: int, most: int) -> int:
        """The tokens whose layers are brief, or up to `usual` if it takes more to be efficient."""
        if not (last := job.last_chunk or self._last):
            return usual
        tokens, seconds = last
        fixed = min(self.fixed_seconds, seconds)
        token_seconds = (seconds - fixed) / tokens + sys.float_info.epsilon
        efficient = min(usual, USEFUL_PARTS * fixed / token_seconds)
        count = int(max((self._brief_seconds - fixed) / token_seconds, efficient))
        if count < usual and job.last_chunk and self._alike >= ALIKE_CHUNKS:
            count = min(count, tokens // 2)
        return min(most, max(count, SMALLEST_CHUNK))
