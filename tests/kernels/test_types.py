"""The types that the gguf package cannot read.

ik_rows.npz has eight rows of each of ik_llama.cpp's types, as its quantizer (8337e4c) wrote them.
Beside them are the weights that its CPU products use, times PROBES.
"""

from pathlib import Path

import numpy as np
import pytest

from moeray.kernels.matrix import TYPES, pack, unpack
from tests.support.quants import IK_TYPES

ROWS = np.load(Path(__file__).with_name("ik_rows.npz"))
PROBES = np.cos(np.outer(np.arange(512) ** 2, [1, 2, 3]))


@pytest.mark.parametrize("type", IK_TYPES)
def test_rows_are_read_as_ik_multiplies_them(type):
    raw = np.tile(ROWS[type], (5, 1))  # into a second panel
    found = unpack(pack(type, raw, 512)) @ PROBES
    # One wrong code would move a sum by 1e-4 or more.
    np.testing.assert_allclose(found, np.tile(ROWS[f"{type} probed"], (5, 1)), rtol=0, atol=2e-6)


@pytest.mark.parametrize("type", IK_TYPES)
def test_a_slice_of_columns_keeps_its_rows_scales(type):
    whole = unpack(pack(type, ROWS[type], 512))
    assert np.array_equal(unpack(pack(type, ROWS[type], 256, first_column=256)), whole[:, 256:])


def test_q2_0_is_a_scale_times_one_less_than_each_code(rng):
    codes, scales = rng.integers(0, 4, (3, 2, 16, 4)), rng.normal(size=(3, 2, 1)).astype("f2")
    packed = (codes << [0, 2, 4, 6]).sum(axis=-1).astype(np.uint8)
    raw = np.concatenate([scales.view(np.uint8), packed], axis=-1).reshape(3, -1)
    expected = scales.astype("f4") * (codes.reshape(3, 2, 64) - 1)
    assert np.array_equal(unpack(pack("Q2_0", raw, 128)), expected.reshape(3, -1))


def test_columns_past_the_rows_and_parted_rows_are_refused():
    raw = np.zeros((8, TYPES["IQ4_KS_R4"].row_bytes(512)), np.uint8)
    for first in (-256, 32, 512):
        with pytest.raises(ValueError, match="stored rows"):
            pack("IQ4_KS_R4", raw, 256, first_column=first)
    for rows in (raw[:6], raw[::2]):
        with pytest.raises(ValueError, match="come together"):
            pack("IQ4_KS_R4", rows, 512)
