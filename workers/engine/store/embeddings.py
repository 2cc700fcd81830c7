"""Images' embeddings in the store.

Pages alone would not spare a follow-up turn the tower. An image may end in a page that was never
full, or past the last snapshot, or follow a thought that the template has since dropped.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from moeray.workers.engine.store.background import Background
from moeray.workers.engine.store.blocks import Block
from moeray.workers.engine.store.seeded_store import SeededStore
from moeray.workers.models.images import Embeddings

EMBEDDINGS = "embeddings"  # the one array of such a block

log = logging.getLogger(__name__)


class StoredEmbeddings:
    """A failure only costs an encoding later, so nothing is tried twice."""

    def __init__(self, store: SeededStore) -> None:
        self.errors = 0
        self._store = store
        self._reader, self._writer = Background("image-reader"), Background("image-writer")
        self._writes: set[Future[None]] = set()
        self._overdue: Future[Embeddings | None] | None = None  # done once the store answers again

    @property
    def unsaved(self) -> int:
        return len(self._writes)

    def look_up(self, key: bytes) -> Future[Embeddings | None] | None:
        """None if the store cannot answer yet."""
        stuck = self._overdue is not None and not self._overdue.done()
        if stuck or not self._store.seed.done():
            return None
        return self._reader.submit(partial(self._load, key))

    def give_up(self, lookup: Future[Embeddings | None]) -> None:
        self._overdue = lookup
        self._report(TimeoutError("it did not answer in time"))

    def save(self, key: bytes, held: Callable[[bytes], Embeddings | None]) -> None:
        """It is fetched from `held` when its turn comes, so that a backlog takes no memory."""
        self._writes.add(write := self._writer.submit(partial(self._save, key, held)))
        write.add_done_callback(self._writes.discard)

    def close(self, deadline: float) -> None:
        wait(self._writes.copy(), deadline - time.monotonic())
        self._reader.close()
        self._writer.close()

    def _load(self, key: bytes) -> Embeddings | None:
        try:
            blocks = self._store.load([key]) if self._store.match([key]) else []
            return blocks[0].arrays[EMBEDDINGS] if blocks else None
        except Exception as error:
            self._report(error)
            return None

    def _save(self, key: bytes, held: Callable[[bytes], Embeddings | None]) -> None:
        try:
            self._store.seed.result()
            if (embeddings := held(key)) is not None:
                self._store.save([Block(key, None, {EMBEDDINGS: embeddings})])
        except Exception as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        self.errors += 1
        log.warning("The prefix cache failed with an image's embeddings: %r", error)
