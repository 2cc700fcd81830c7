"""Every way of storing and dividing weights, against transformers holding the same numbers."""

import numpy as np
import pytest

from moeray.workers.checkpoints.open import open_checkpoint
from tests.support.callback import CallbackExperts
from tests.support.gguf_files import LAYOUTS
from tests.support.oracle import INT8_LIMITS, assert_right, logprobs, random_tokens, top5_errors
from tests.support.quants import GGUF_TYPES
from tests.support.running import load, logits, make_shard

TOKENS = random_tokens(160, 256)
IK_MIXES = (
    "IQ2_KS+IQ3_K+IQ4_KSS+IQ2_KL+IQ5_K+Q6_0+IQ3_KT",
    "IQ4_KS_R4+IQ2_K_R4+IQ4_XS_R8+IQ1_M_R4+Q2_0",
)


def assert_runs_as(reference, model, format):
    expected = logprobs(reference, TOKENS)
    limits = () if format in ("F32", "F16", "BF16") else INT8_LIMITS
    for chunk in (len(TOKENS), 1):
        assert_right(expected, logits(model, TOKENS, chunk), *limits)


@pytest.mark.parametrize("type", [*GGUF_TYPES, *IK_MIXES])
def test_gguf_types(models, decoder, type):
    assert_runs_as(models.reference("v3", type), decoder(models.gguf("v3", type=type)), type)


@pytest.mark.parametrize("type", ["BF16", "Q4_K"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_latent_layouts(models, decoder, layout, type):
    assert_runs_as(models.reference("v2", type), decoder(models.gguf("v2", layout, type)), type)


def test_a_split_gguf_with_grouped_attention(models, decoder):
    path = models.gguf("granite", type="Q6_K", split=True)
    assert_runs_as(models.reference("granite", "Q6_K"), decoder(path), "Q6_K")


def test_sharded_float16_safetensors(models, decoder):
    folder = models.folder("v2", "float16", sharded=True)
    assert_runs_as(models.reference("v2"), decoder(folder), "F16")


@pytest.mark.parametrize("format", ["FP8", "INT4", "MXFP4", "NVFP4"])
def test_quantized_safetensors(models, decoder, format):
    folder, reference = models.scaled("v3", format)
    assert_runs_as(reference, decoder(folder), format)


@pytest.mark.parametrize(("quantize", "type"), [("q8", "Q8_0"), ("q4", "Q4_0")])
@pytest.mark.parametrize("family", ["v3", "granite"])
def test_packing_at_load_loses_no_more_than_a_converted_file(
    models, decoder, family, quantize, type
):
    expected = logprobs(models.reference(family), TOKENS)

    def error(path, **options):
        return np.median(top5_errors(expected, logits(decoder(path, **options), TOKENS)))

    folder = models.folder(family)
    converted = error(models.gguf(family, type=type))
    assert error(folder) < error(folder, quantize=quantize) <= 1.25 * converted


class Slices:
    """The sum that expert workers make between them."""

    def __init__(self, checkpoint, threads, count):
        self._shards = [make_shard(checkpoint, threads, i, count) for i in range(count)]

    def submit(self, *call):
        self._call = call

    def wait(self, out):
        parts = np.zeros((len(self._shards), *out.shape), np.float32)
        for shard, part in zip(self._shards, parts, strict=True):
            shard.compute(*self._call, part)
        parts.sum(0, out=out)


# Three workers leave a remainder; with K-quants, one of them gets nothing of each expert.
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("format", ["BF16", "Q4_K", "IQ4_KS_R4", "FP8", "INT4"])
def test_sliced_experts(models, threads, format, count):
    path, reference = (
        (models.gguf("v3", type=format), models.reference("v3", format))
        if format not in ("FP8", "INT4")
        else models.scaled("v3", format)
    )
    checkpoint, _ = open_checkpoint(path)
    experts = CallbackExperts(threads, Slices(checkpoint, threads, count))
    assert_runs_as(reference, load(checkpoint, threads, experts=experts), format)
