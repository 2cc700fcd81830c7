"""The vision tower on the GPU's kernels, against transformers. The weights are random."""

import pytest
import torch

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.vision.sizes import scratch_bytes
from moeray.workers.vision.tiles import tiles
from moeray.workers.vision.tower import Tower
from tests.kernels.cases import CPUS
from tests.support.vision import error, finished, picture, reference_embeddings


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("k2.5-vision", (50, 20)),
        pytest.param("qwen3.5-vision", (96, 64), marks=pytest.mark.slow),
        pytest.param("smolvlm-vision", (64, 20), marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("few_programs")
def test_embeddings(device, models, monkeypatch, name, size):
    if name == "qwen3.5-vision":  # two pieces
        monkeypatch.setattr("moeray.workers.vision.tower.PIECE_PATCHES", 20)
    checkpoint, _ = open_checkpoint(models.folder(name))
    ops = CudaOps(device, scratch_bytes(checkpoint.spec.vision), graph_tokens=0, flashinfer=False)
    tower, image = Tower(checkpoint, ops, ThreadPool(CPUS[:1])), picture(*size)
    tile = tiles(tower.spec, image).tiles[0]
    found = finished(tower.encode(tile.pixels, tile.width, tile.height))
    expected = reference_embeddings(name, models.reference(name), image)[: tile.rows * tile.columns]
    assert error(found, expected) < 0.02  # products are in bfloat16


@pytest.mark.parametrize(("tokens", "length", "dims"), [(3, 1, 64), (70, 150, 96)])
def test_attention_over_all_rows(ops, random, tokens, length, dims):
    queries, rows = random(tokens, 2, dims), random(192, 2, 2, dims).bfloat16()
    rows[length:] = torch.nan
    out = torch.empty_like(queries)
    ops.attend_all(queries, rows.view(3, 64, -1), length, 0.2, out)
    keys, values = rows[:length].float().permute(1, 2, 0, 3)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(queries.transpose(0, 1), keys, values, scale=0.2).transpose(0, 1)
    torch.testing.assert_close(out, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("exact", [False, True])
def test_gelu(ops, random, exact):
    x = 2 * random(3, 1056)
    expected = torch.nn.functional.gelu(x, approximate="none" if exact else "tanh")
    ops.gelu(x, exact)
    torch.testing.assert_close(x, expected)
