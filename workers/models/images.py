"""What images change in a step: their tokens' embeddings, and with M-RoPE all later positions."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import kv
from moeray.kernels.ops import Ops, Tensor

FEWEST_HELD = 16_384  # tokens, so that the last few pictures outlast their request

Embeddings: TypeAlias = NDArray[np.uint16]  # [tokens, hidden] bfloat16
SpanEmbeddings: TypeAlias = Sequence[tuple[int, Embeddings]]  # each after its first token's place


class Grids:
    """Where a sequence's images lie, from (start, rows, columns) of each in order.

    A token has three positions: time, row and column. An image stands at one time, and its rows
    and columns count up from that. The text after it goes on from the largest.
    """

    def __init__(self, images: Iterable[tuple[int, int, int]]) -> None:
        starts, rows, columns = np.array(list(images)).T
        self._starts, self._stops, self._columns = starts, starts + rows * columns, columns
        # How far the positions have fallen behind the places, after each number of images.
        self._behind = np.cumsum([0, *(rows * columns - np.maximum(rows, columns))])

    def positions(self, places: NDArray[np.int32]) -> NDArray[np.int32]:
        """[3, tokens]"""
        passed = self._stops.searchsorted(places, "right")
        positions = np.tile(places - self._behind[passed], (3, 1))
        inside = self._starts.searchsorted(places, "right") > passed
        image = passed[inside]
        offsets = places[inside] - self._starts[image]
        positions[:, inside] -= offsets
        positions[1:, inside] += np.divmod(offsets, self._columns[image])
        return positions.astype(np.int32)


def write_embeddings(ops: Ops, placed: SpanEmbeddings, start: int, out: Tensor) -> None:
    """Over those rows of `out` that they cover. Its first is at the place `start`."""
    for first, embeddings in placed:
        skipped, row = max(start - first, 0), max(first - start, 0)
        if len(own := embeddings[skipped : skipped + max(len(out) - row, 0)]):
            ops.write(kv.read_values(own), out[row : row + len(own)])


def held_tokens(most_tokens: int, step_tokens: int, context: int) -> int:
    """The embeddings that an engine holds: a step's, with an image across each of its ends."""
    return max(min(step_tokens + 2 * most_tokens, context), FEWEST_HELD)
