"""gpt-oss, DeepSeek V4 and GLM-5.3 against transformers, and V4.1 against llama.cpp."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from moeray.kernels.isa import ISAS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.in_process import InProcessExperts
from tests.support import published, v41
from tests.support.edits import copy_folder, edit_tensors
from tests.support.families import STATEFUL
from tests.support.oracle import INT8_LIMITS, assert_right, logprobs
from tests.support.running import load, logits, make_shard, make_threads

TOKENS = v41.TOKENS  # four windows, and four times the largest top-k
STEPS = {"prefill": len(TOKENS), "chunks": 75, "small chunks": 7, "decode": 1}
ALL = *STATEFUL, "v4.1"


@pytest.fixture(scope="module")
def expected(models):
    return cache(lambda f: v41.expected() if f == "v4.1" else logprobs(models.reference(f), TOKENS))


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("family", ALL)
def test_float_weights(models, decoder, expected, family, steps):
    assert_right(expected(family), logits(decoder(models.folder(family)), TOKENS, STEPS[steps]))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("family", ALL)
def test_each_instruction_set(models, expected, family, isa):
    model = load(open_checkpoint(models.folder(family))[0], make_threads(isa))
    for chunk in (200, 3):
        assert_right(expected(family)[:300], logits(model, TOKENS[:300], chunk))


@pytest.fixture(scope="module", params=ALL)
def as_published(request, models, tmp_path_factory):
    """A folder with its makers' names and types, and the logprobs of the values in it."""
    family, folder = request.param, tmp_path_factory.mktemp("published")
    if family == "v4.1":
        return v41.save(folder, published=True), v41.expected()
    return folder, logprobs(published.publish(family, models.reference(family), folder), TOKENS)


def limits_for(path):
    formats = {tensor.format for tensor in open_checkpoint(path)[0].tensors.values()}
    return INT8_LIMITS if "MXFP4" in formats else ()


def test_as_published(decoder, as_published):
    folder, expected = as_published
    assert_right(expected, logits(decoder(folder), TOKENS, 75), *limits_for(folder))


def test_what_llama_cpps_converter_writes(llama_cpp, threads, as_published, tmp_path):
    """It rounds V4's FP8 to Q8_0."""
    folder, expected = as_published
    checkpoint, _ = open_checkpoint(path := llama_cpp.convert(folder, tmp_path / "model.gguf"))
    assert_right(expected, logits(load(checkpoint, threads), TOKENS, 75), *limits_for(path))
    for name, tensor in open_checkpoint(folder)[0].tensors.items():
        if "ple_norm" not in name and "attn_kv_b" not in name:  # which it joins, and splits
            values = tensor.floats()
            assert abs(checkpoint.tensors[name].floats() - values).max() <= abs(values).max() / 200


def test_the_stored_logprobs_are_llama_cpps(llama_cpp, tmp_path):
    path = llama_cpp.convert(v41.save(tmp_path, True), tmp_path / "a.gguf", "--outtype", "f32")
    floats = llama_cpp.quantize(path, tmp_path / "floats.gguf", "F32")
    found = llama_cpp.logprobs(floats, TOKENS, v41.VOCABULARY, "-ctk", "f32", "-ctv", "f32")
    assert_right(v41.expected(), found, median=0.002, p95=0.02)


@pytest.mark.parametrize("family", ["gpt-oss", "v4"])
def test_sliced_experts_add_their_biases_once_and_keep_their_activation(
    models, threads, expected, family
):
    checkpoint, _ = open_checkpoint(models.folder(family))
    slices = [InProcessExperts(make_shard(checkpoint, threads, at, 2)) for at in range(2)]

    class Both:
        def submit(self, *call):
            for each in slices:
                each.submit(*call)

        def wait(self, out):
            slices[0].wait(out)
            slices[1].wait(other := np.empty_like(out))
            model.ops.add(other, 1, out)

    model = load(checkpoint, threads, experts=Both())
    assert_right(expected(family), logits(model, TOKENS))


@pytest.mark.parametrize("family", ALL)
def test_two_halves_of_a_step(models, decoder, expected, family):
    assert_right(
        expected(family), logits(decoder(models.folder(family), overlap=True), TOKENS, 150)
    )


def unclamped(spec):
    return replace(spec, activation=replace(spec.activation, limit=np.inf))


def in_mixers(name, change):
    """Of those in which it is set."""

    def changed(mixer):
        value = getattr(mixer, name, None)
        return replace(mixer, **{name: change(value)}) if value else mixer

    return lambda spec: replace(spec, mixers=tuple(map(changed, spec.mixers)))


def in_tables(**changes):
    return lambda spec: replace(spec, tables=tuple(replace(t, **changes) for t in spec.tables))


def rounded_ramp(rope):
    return replace(rope, yarn=replace(rope.yarn, truncate=True))


def without_candidates(indexer):
    return replace(indexer, candidates=None)


WRONG_SETTINGS = {
    **{f"{f}: a window one shorter": (f, in_mixers("window", lambda n: n - 1)) for f in ALL},
    **{f"{f}: a window one longer": (f, in_mixers("window", lambda n: n + 1)) for f in ALL},
    **{f"{f}: no clamp": (f, unclamped) for f in ALL},
    **{
        f"{f}: half the top-k": (f, in_mixers("indexer", lambda i: replace(i, top=i.top // 2)))
        for f in ALL[1:]
    },
    "gpt-oss: a rounded ramp": ("gpt-oss", in_mixers("rope", rounded_ramp)),
    "glm-5.3: another floor": ("glm-5.3", in_mixers("decay_floor", lambda floor: floor / 2)),
    "v4.1: every block a candidate": ("v4.1", in_mixers("indexer", without_candidates)),
    "v4.1: ids as they are": ("v4.1", in_tables(token_map=b"")),
}
del WRONG_SETTINGS["glm-5.3: a window one shorter"], WRONG_SETTINGS["glm-5.3: a window one longer"]


@pytest.mark.parametrize("mistake", WRONG_SETTINGS)
def test_the_limits_catch_a_wrong_setting(models, threads, expected, mistake):
    family, change = WRONG_SETTINGS[mistake]
    checkpoint, _ = open_checkpoint(models.folder(family))
    found = logits(load(replace(checkpoint, spec=change(checkpoint.spec)), threads), TOKENS)
    with pytest.raises(AssertionError, match="percentile"):
        assert_right(expected(family), found)


def no_sinks(name, tensor):
    return tensor - 1000 if "sink" in name else tensor


def transposed_mix(name, tensor):
    if not name.endswith(("attn_fn", "attn_base", "ffn_fn", "ffn_base")):
        return tensor
    return tensor[[*range(8), *(8 + np.arange(16).reshape(4, 4).T.ravel())]]


def down_bias_twice(name, tensor):
    return tensor * 2 if name.endswith("down_proj_bias") else tensor


@pytest.mark.parametrize(
    ("family", "change"),
    [
        *((family, no_sinks) for family in ("gpt-oss", "v4", "v4.1")),
        *((family, transposed_mix) for family in ALL[1:]),
        ("gpt-oss", down_bias_twice),
    ],
)
def test_the_limits_catch_wrong_weights(models, decoder, expected, tmp_path, family, change):
    folder = copy_folder(models.folder(family), tmp_path)
    edit_tensors(folder, lambda ts: ts.update({name: change(name, t) for name, t in ts.items()}))
    with pytest.raises(AssertionError, match="percentile"):
        assert_right(expected(family), logits(decoder(folder), TOKENS))
