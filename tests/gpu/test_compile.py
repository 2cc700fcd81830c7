"""Every kernel compiles for every supported card, with or without one at hand."""

import json
import os
import subprocess
import sys

import pytest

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
}


# Each compiles Q4_K's products, and those of one more kind of layout.
@pytest.mark.parametrize(
    ("architecture", "format"),
    [("80", "FP8"), ("86", "BF16"), ("89", "IQ2_XS"), ("90", "Q6_K"), ("120", "F32")],
)
def test_every_kernel_compiles(architecture, format):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.offline", architecture, format],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=os.path.dirname(__file__) + "/../..",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert shared.keys() == KERNELS
    assert max(shared.values()) <= SHARED_KIB[architecture] << 10


def test_an_older_card_is_refused_by_name():
    Card("NVIDIA GeForce RTX 3090", (8, 6), 0).require_supported()
    with pytest.raises(UserError, match=r"Tesla T4 has compute capability 7\.5"):
        Card("Tesla T4", (7, 5), 0).require_supported()
