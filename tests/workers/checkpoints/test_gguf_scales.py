"""FP8 and NVFP4 in a GGUF, where each matrix's scale is a tensor of its own."""

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from moeray.kernels.matrix import pack, unpack
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from moeray.workers.planning.measured import blank
from tests.support.gguf_files import encode_weights, write_gguf
from tests.support.quants import encode

EXPERTS, PLAIN, UNSCALED = "blk.1.ffn_down_exps", "blk.1.attn_output", "blk.0.attn_output"


class Fp8:
    type = 43

    def __init__(self, values):
        self._codes = (100 * values).astype(ml_dtypes.float8_e4m3fn)
        self.raw, self.shape = self._codes.view(np.uint8), values.shape

    def floats(self):
        return self._codes.astype(np.float32)


def nvfp4(values):
    return encode(100 * values, Type.NVFP4, np.random.default_rng(0))


def write(models, folder, quantize, spare_scales=0):
    """The file, and the values of the tensors that were changed."""
    model, expected = models.reference("v3"), {}

    def edit(_, tensors):
        for name in (EXPERTS, PLAIN, UNSCALED):
            tensors[f"{name}.weight"] = own = quantize(tensors[f"{name}.weight"].floats())
            expected[name] = own.floats().reshape(-1, *own.shape[-2:])
            if name != UNSCALED:
                scales = np.linspace(0.01, 0.02, len(expected[name]), dtype=np.float32)
                expected[name] *= scales[:, None, None]
                scales = np.pad(scales, (0, spare_scales))
                for kind in ("scale", "input_scale"):
                    tensors[f"{name}.{kind}"] = encode(scales, Type.F32, None)

    weights = encode_weights(model, "Q8_0")
    return write_gguf(folder / "model.gguf", model.config, weights, edit=edit), expected


@pytest.mark.parametrize(("quantize", "format"), [(Fp8, "FP8"), (nvfp4, "NVFP4")])
def test_each_matrix_gets_its_own_scale(models, tmp_path, quantize, format):
    path, expected = write(models, tmp_path, quantize)
    checkpoint, _ = open_checkpoint(path)
    wanted = {f"{EXPERTS}.{id}": values for id, values in enumerate(expected.pop(EXPERTS))}
    for name, values in (wanted | {name: own[0] for name, own in expected.items()}).items():
        part = checkpoint.tensors[name].row_range(32, 96)
        assert part.format == format
        for found in (part.floats(), unpack(pack(format, part.raw(), part.columns))):
            np.testing.assert_allclose(found, values[32:96], rtol=3e-7)
    with blank(checkpoint) as zeros:
        assert not any(zeros.tensors[name].floats().any() for name in (PLAIN, UNSCALED))


def test_scales_that_do_not_divide_the_rows_are_refused(models, tmp_path):
    with pytest.raises(UserError, match=f"do not match the shape of {EXPERTS}"):
        open_checkpoint(write(models, tmp_path, Fp8, spare_scales=3)[0])
