"""Full pages of KV, and the snapshots that follow some of them, as they are kept in a store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from moeray.workers.models.pages import page_bytes
from moeray.workers.models.step import Model

CALL_BYTES = 16 << 20
SNAPSHOT = "snapshot"  # the one array of a snapshot's block


@dataclass(frozen=True, slots=True)
class Block:
    key: bytes  # 32 bytes
    parent: bytes | None  # the key of the page before it, or before the snapshot
    arrays: dict[str, NDArray[Any]]
    likely: bool = False  # a snapshot where a later prompt is expected to part. Files do not say.


class BlockStore(Protocol):
    """Called from background threads, several at once. A call may block or raise."""

    def match(self, keys: Iterable[bytes]) -> int:
        """How many leading keys of a chain are stored. This counts as using them."""

    def last_snapshot(self, keys: Sequence[bytes]) -> int:
        """How many of these pages lie before the last snapshot among them. This is a use of it."""

    def load(self, keys: Sequence[bytes]) -> list[Block]:
        """The blocks in order, up to the first that is missing or damaged."""

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        """Keep these, parents first. Returns the keys of those for which there is no room."""


def blocks_per_call(model: Model) -> int:
    return max(1, CALL_BYTES // page_bytes(model.spec, model.capacity.kv_dtype))
