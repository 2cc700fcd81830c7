from pathlib import Path

import pytest

from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.expert_shard import expert_slice


@pytest.mark.parametrize("workers", [1, 2, 3, 6, 12])
@pytest.mark.parametrize(("format", "width", "block"), [("Q4_K", 2048, 256), ("Q5_0", 1408, 32)])
def test_slices_cover_each_expert_in_whole_blocks_and_even_out(workers, format, width, block):
    down = StoredTensor(Path(), 0, format, 64, width)
    held = [0] * workers
    for expert in range(workers):
        slices = [expert_slice(down, expert, index, workers) for index in range(workers)]
        assert [column for part in slices for column in part] == list(range(width))
        assert all(len(part) % block == 0 for part in slices)
        assert max(map(len, slices)) - min(map(len, slices)) <= block
        held = [total + len(part) for total, part in zip(held, slices, strict=True)]
    assert held == [width] * workers
