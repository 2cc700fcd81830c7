"""A tile's patches: their pixels and their positions.

The patches of one token are adjacent, row by row, so that merging them moves nothing.
"""

import numpy as np
from numpy.typing import NDArray

from moeray.workers.spec import VisionSpec
from moeray.workers.vision.sizes import TAPS

_SHARPNESS = -0.75  # of torch's bicubic filter


class Patches:
    def __init__(self, spec: VisionSpec, pixels: bytes, width: int, height: int) -> None:
        side, merge = spec.patch, spec.merge
        rows, columns = (length // spec.token_side * merge for length in (height, width))
        picture = np.frombuffer(pixels, np.uint8).reshape(height, width, 3)
        whole = picture[: rows * side, : columns * side].reshape(rows, side, columns, 3 * side)
        self._spec, self._pixels = spec, whole.swapaxes(1, 2)
        places = np.indices((rows, columns)).reshape(2, rows // merge, merge, -1, merge)
        self._row, self._column = places.swapaxes(2, 3).reshape(2, -1)
        self._down, self._across = _taps(spec, rows), _taps(spec, columns)

    def __len__(self) -> int:
        return len(self._row)

    def values(self, piece: slice) -> NDArray[np.float32]:
        """[patches, pixel rows * pixel columns * colours], normalized."""
        mean, deviation = (
            np.tile(np.array(each, np.float32), self._spec.patch**2)
            for each in (self._spec.mean, self._spec.deviation)
        )
        pixels = self._pixels[self._row[piece], self._column[piece]].reshape(-1, len(mean))
        return np.divide(pixels * np.float32(1 / 255) - mean, deviation, dtype=np.float32)

    def positions(self, piece: slice) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The learned positions that each patch mixes, and their weights."""
        rows, down = (each[self._row[piece], :, None] for each in self._down)
        columns, across = (each[self._column[piece], None] for each in self._across)
        ids, weights = rows * self._spec.grid + columns, down * across
        return (
            ids.reshape(len(ids), -1).astype(np.int32),
            weights.reshape(len(ids), -1).astype(np.float32),
        )

    def cos_sin(self, piece: slice) -> NDArray[np.float32]:
        rope = self._spec.rope
        assert rope
        pairs = self._spec.hidden // self._spec.heads // 4  # for each of the two
        frequencies = rope.theta ** -(np.arange(pairs) / pairs)
        sides = [place[piece, None] * frequencies for place in (self._row, self._column)]
        ordered = sides if rope.order == "rows first" else sides[::-1]
        angles = np.stack(ordered, 2 if rope.order == "alternating" else 1).astype(np.float32)
        angles = angles.reshape(len(angles), -1)
        return np.hstack([np.cos(angles), np.sin(angles)])


def _taps(spec: VisionSpec, count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each of `count` patches along a side: places in the grid, and their weights."""
    taps, bilinear = TAPS[spec.interpolation], spec.interpolation == "bilinear"
    if bilinear:  # corner to corner
        centres = np.linspace(0, spec.grid - 1, count)[:, None]
    else:
        centres = (np.arange(count)[:, None] + 0.5) * spec.grid / count - 0.5
    places = np.floor(centres) + np.arange(taps) + 1 - taps // 2
    away = np.abs(places - centres)
    near = 1 - (_SHARPNESS + 3) * away**2 + (_SHARPNESS + 2) * away**3
    far = _SHARPNESS * (away - 1) * (away - 2) ** 2
    weights = 1 - away if bilinear else np.where(away <= 1, near, far)
    return places.clip(0, spec.grid - 1), weights
