"""Full pages of KV, as they are kept outside the pool."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from moeray.workers.models.state import page_bytes
from moeray.workers.models.step import Model

CALL_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Block:
    key: bytes  # 32 bytes
    parent: bytes | None  # the key of the page before it
    arrays: dict[str, NDArray[Any]]


class BlockStore(Protocol):
    """Called from background threads, several at once. A call may block or raise."""

    def match(self, keys: Iterable[bytes]) -> int:
        """How many leading keys of a chain are stored. This counts as using them."""

    def load(self, keys: Sequence[bytes]) -> list[Block]:
        """The blocks in order, up to the first that is missing or damaged."""

    def save(self, blocks: Sequence[Block]) -> list[bytes]:
        """Keep these, parents first. Returns the keys of those for which there is no room."""


def blocks_per_call(model: Model) -> int:
    return max(1, CALL_BYTES // page_bytes(model.spec, model.capacity.kv_dtype))
