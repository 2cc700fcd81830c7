"""Every kernel compiles for every supported card, with or without one at hand."""

import json
import os
import subprocess
import sys

import pytest

from moeray.kernels.matrix import FORMATS
from moeray.workers.errors import UserError
from moeray.workers.machine.cards import Card

pytestmark = pytest.mark.slow

SHARED_KIB = {"80": 163, "86": 99, "89": 99, "90": 227, "120": 99}  # that a program may have
KERNELS = {
    *("vector_product", "matrix_product", "embed", "rms_norm", "rotate", "store", "route"),
    *("divide", "combine", "_attend", "_merge", "post", "collect", "layer_norm"),
    *("_unpack", "_gather", "_attend_chunk", "_score", "count", "pick", "defer"),
    *("convolve", "fill_snapshots", "advance", "delta_rule", "gate", "gate_by_match"),
    *("add_to_streams", "weigh_streams", "read_streams", "compress", "_attend_window", "add_rows"),
    *("send", "fetch", "add_parts"),
}


def offline(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.offline", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=os.path.dirname(__file__) + "/../..",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def overflowing(launches):
    return [
        f"{launch} takes {size} bytes on sm_{card}"
        for launch, sizes in launches
        for card, size in sizes.items()
        if size > SHARED_KIB[card] << 10
    ]


def test_every_launch_of_a_start_fits_every_card():
    launches = offline("starts")
    assert not overflowing(launches)
    assert all(sizes.keys() == SHARED_KIB.keys() for _, sizes in launches)
    assert {launch.partition("(")[0] for launch, _ in launches} >= KERNELS


def test_every_format_fits_with_any_operand_and_tile():
    launches = offline("formats")
    assert not overflowing(launches)
    assert len(launches) >= 2 * len(FORMATS)


def test_a_vision_towers_kernels_fit_every_card():
    launches = offline("tower")
    assert len(launches) == 4 and not overflowing(launches)


def test_q8_rows_cost_at_most_half_as_much_again_and_nothing_spills():
    readers = offline("q8")
    ratios = {name: both["q8"]["cost"] / both["bf16"]["cost"] for name, both in readers.items()}
    assert max(ratios.values()) <= 1.5, ratios
    assert not any(each["spilled"] for both in readers.values() for each in both.values()), readers


def test_an_older_card_is_refused_by_name():
    Card("NVIDIA GeForce RTX 3090", (8, 6), 0).require_supported()
    with pytest.raises(UserError, match=r"Tesla T4 has compute capability 7\.5"):
        Card("Tesla T4", (7, 5), 0).require_supported()
