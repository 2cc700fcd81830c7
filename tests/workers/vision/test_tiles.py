"""Pictures' sizes, pixels and texts against transformers' processors, at the published settings."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from moeray.workers.checkpoints.towers.kinds import KINDS
from moeray.workers.errors import UserError
from moeray.workers.spec import Cut, Rounded
from moeray.workers.vision.tiles import capped, layout, most_tile_tokens, tiles
from tests.support.vision import kimi_resize, picture

QWEN, KIMI, SMOLVLM = (kind.published for kind in KINDS)
SMOLVLM = replace(SMOLVLM, sizing=Cut(2048, 512), merge=4)


def random_sizes(count=5000):
    rng = random.Random(0)
    sizes = [(int(2 ** rng.uniform(0, 14)), int(2 ** rng.uniform(0, 14))) for _ in range(count)]
    return [*sizes, (48, 48), (80, 2000), (4096, 4096), (7168, 461), (1805, 1805)]


def test_qwens_sizes():
    for width, height in random_sizes():
        try:
            expected = smart_resize(height, width, 32, 256**2, 4096**2)
        except ValueError:
            with pytest.raises(UserError, match=f"{width} x {height} pixels"):
                layout(QWEN, width, height)
        else:
            assert layout(QWEN, width, height) == (("", ""), (np.prod(expected) // 32**2,))


def test_kimis_sizes():
    for width, height in random_sizes():
        _, expected = kimi_resize()(height, width, 14, 2, 16384, 512)
        assert layout(KIMI, width, height) == (("", ""), (np.prod(expected) // 28**2,))


@pytest.mark.parametrize("longest", [64, 200, 256])
def test_smolvlms_pixels_and_texts(longest):
    spec = replace(SMOLVLM, sizing=Cut(longest, 64), patch=8)
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": longest},
        max_image_size={"longest_edge": 64},
        do_rescale=False,
        do_normalize=False,
    )
    words = SimpleNamespace(
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        image_token="<image>",
        image_seq_len=4,
    )
    for size in [(1, 1), (700, 1), (3, 500), (64, 64), (640, 480), (201, 799), (999, 998)]:
        image = picture(*size)
        expected = processor([[image]], return_row_col_info=True)
        found = tiles(spec, image)
        pixels = [np.frombuffer(t.pixels, np.uint8).reshape(64, 64, 3) for t in found.tiles]
        assert np.array_equal(pixels, expected.pixel_values[0].transpose(0, 2, 3, 1)), size
        text = transformers.Idefics3Processor.replace_image_token(words, expected, 0)
        assert ("<image>" * 4).join(found.texts) == text
        assert layout(spec, *size) == (found.texts, (4,) * len(pixels))


@pytest.mark.parametrize("spec", [QWEN, KIMI, SMOLVLM], ids=lambda spec: spec.placeholder)
@pytest.mark.parametrize("most", [64, 400, 100_000])
def test_no_picture_passes_a_cap_or_the_planned_size(spec, most):
    spec, largest = capped(spec, most), 0
    for size in random_sizes():
        if max(size) <= 200 * min(size):
            _, counts = layout(spec, *size)
            assert 0 < sum(counts) <= most, size
            largest = max(largest, *counts)
    assert 0.9 < largest / most_tile_tokens(spec) <= 1


def test_nor_where_the_bounds_of_its_area_meet():
    spec = replace(QWEN, sizing=Rounded(512**2, 512**2))
    assert layout(spec, 300, 200)[1][0] <= most_tile_tokens(spec) == 256


def test_a_capped_picture_keeps_its_shape():
    [tile] = tiles(capped(KIMI, 200), picture(1600, 800)).tiles
    assert (tile.rows, tile.columns, tile.width, tile.height) == (10, 20, 560, 280)
