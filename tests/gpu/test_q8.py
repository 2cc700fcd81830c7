"""Reading q8 rows gives the very bits that the CPU's reading rounds to."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from moeray.kernels import kv
from moeray.kernels.gpu import cached
from tests.gpu.loads import loads_from
from tests.gpu.reference import unwritten

ROWS = tl.constexpr(64)
# A row's values, and the first and the count of those read. The last three are not aligned.
SHAPES = [(704, 576, 128), (192, 0, 96), (96, 0, 64), (128, 32, 96), (32, 0, 32)]


@triton.jit
def _read(
    cache, count, first, out,
    ROW: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    row = tl.arange(0, ROWS)
    values = cached.read(cache + row * ROW, row < count, first, DIMS, TILE, ALIGNED)
    out += row[:, None] * TILE + tl.arange(0, TILE)[None, :]
    tl.store(out, values.to(tl.float32) * cached.unit(cache))


def read(cache, count, first, dims):
    tile = cached.tile_of(dims)
    out = unwritten(cache.device, ROWS.value, tile)
    _read[(1,)](cache, count, first, out, cache.stride(1), dims, tile, cached.aligned(cache, first))
    return out.cpu()


def random_rows(values):
    """With every code, and scales of all the sizes that are exact."""
    rng, groups = np.random.default_rng(0), np.empty((1, ROWS.value, values // 32), kv.GROUP)
    groups["values"] = rng.integers(-128, 128, groups["values"].shape)
    groups["scale"] = rng.integers((127 - 62) << 7, (127 + 59) << 7, groups.shape)
    groups["scale"][0, 0] = 0
    return groups


@pytest.mark.parametrize(("values", "first", "dims"), SHAPES)
def test_rows_are_exact_and_the_rest_is_zero(device, values, first, dims):
    groups = random_rows(values)
    groups["scale"][0, 60:] = 0x7FC0  # what an earlier sequence left may be NaN
    rows = groups.view(np.uint8)
    found = read(torch.from_numpy(rows).to(device), 60, first, dims)
    expected = torch.zeros_like(found)
    held = torch.from_numpy(kv.read_values(rows)).bfloat16()
    expected[:60, :dims] = held[0, :60, first : first + dims]
    assert torch.equal(found, expected)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_damaged_scale_shows(device):
    groups = random_rows(64)
    groups["scale"][0, 1] = 0x7FC0, 0x7F80
    found = read(torch.from_numpy(groups.view(np.uint8)).to(device), 64, 0, 64)
    assert found.isnan().all(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize(("values", "first", "dims"), SHAPES)
def test_loads_are_aligned_and_take_nothing_else(device, values, first, dims):
    cache = torch.from_numpy(random_rows(values).view(np.uint8)).to(device)
    with loads_from(cache) as sizes:
        read(cache, 64, first, dims)
    assert sum(sizes) == ROWS.value * dims // 32 * (32 + 4 * 2)  # four threads read each scale
