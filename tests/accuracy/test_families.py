"""Every family, with float weights, against transformers in float32."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from torch.nn.functional import rms_norm

from moeray.kernels.isa import ISAS
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.models.step import Span
from tests.support.families import FAMILIES, YARN_CONTEXT
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.support.running import load, logits, make_threads

TOKENS = random_tokens(2 * YARN_CONTEXT + 44, 256)
STEPS = {"prefill": len(TOKENS), "chunks": 75, "small chunks": 7, "decode": 1}


@pytest.fixture(scope="module")
def expected(models):
    return cache(lambda family: logprobs(models.reference(family), TOKENS))


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("family", FAMILIES)
def test_safetensors(models, decoder, expected, family, steps):
    assert_right(expected(family), logits(decoder(models.folder(family)), TOKENS, STEPS[steps]))


@pytest.mark.parametrize("family", FAMILIES)
def test_gguf(models, decoder, expected, family):
    assert_right(expected(family), logits(decoder(models.gguf(family)), TOKENS, 75))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("family", ["v2", "granite"])
def test_each_instruction_set(models, expected, family, isa):
    model = load(open_checkpoint(models.folder(family))[0], make_threads(isa))
    for chunk in (len(TOKENS), 3):
        assert_right(expected(family), logits(model, TOKENS, chunk))


@pytest.mark.parametrize("family", ["v3", "glm-5", "granite"])
def test_a_step_that_mixes_prefill_and_decode(models, decoder, expected, family):
    model = decoder(models.folder(family))
    other = TOKENS[::-1][: 3 * PAGE_TOKENS]
    pages, other_pages = [0, 2, 4, 6], [5, 3, 1]
    model.forward([Span(TOKENS[:200], 0, pages)])
    decoded, prefilled = [], []
    for step in range(16):
        start = 12 * step
        spans = [
            Span(other[start : start + 12], start, other_pages, logits=12),
            Span([TOKENS[200 + step]], 200 + step, pages),
        ]
        *rows, last = model.forward(spans).copy()
        prefilled += rows
        decoded.append(last)
    assert_right(expected(family)[200:216], np.array(decoded))
    assert_right(logprobs(models.reference(family), other), np.array(prefilled))


def other_pairs(rope):
    return {"adjacent_pairs": not rope.adjacent_pairs}


def indexer_with(**changes):
    return lambda attention: {"indexer": replace(attention.indexer, **changes)}


# Mistakes that engines have made: the family, the part of its spec, and the wrong values.
MISTAKES = {
    "rope layout": ("v3", "rope", other_pairs),
    "rope layout, grouped attention": ("granite", "rope", other_pairs),
    "no YaRN": ("v3", "rope", lambda _: {"yarn": None}),
    "scores without YaRN's scale": ("v2", "attention", lambda a: {"scale": a.query_dims**-0.5}),
    "V3's mscale in V2": ("v2", "attention", lambda a: {"scale": a.scale * 1.17}),
    "V3's beta_fast in K2": ("k2", "rope", lambda r: {"yarn": replace(r.yarn, beta_fast=32.0)}),
    "no groups": ("v3", "routing", lambda _: {"groups": 1, "kept_groups": 1}),
    "V2's group score in V3": ("v3", "routing", lambda _: {"group_best": 1}),
    "V3's group score in V2": ("v2-grouped", "routing", lambda _: {"group_best": 2}),
    "normalized weights in V2": ("v2", "routing", lambda _: {"normalize": True}),
    "softmax in V3": ("v3", "routing", lambda _: {"scoring": "softmax"}),
    "Llama's rows taken as reordered": ("llama", "rope", other_pairs),
    "dense attention in V3.2": ("v3.2", "attention", indexer_with(top=len(TOKENS))),
    "dense attention in GLM-5": ("glm-5", "attention", indexer_with(top=len(TOKENS))),
    "GLM-5's index rope in V3.2": ("v3.2", "attention", indexer_with(adjacent_pairs=True)),
    "V3.2's index rope in GLM-5": ("glm-5", "attention", indexer_with(adjacent_pairs=False)),
    "the first layer's choice in all": ("glm-5", "later layers", lambda _: {"shared": True}),
    "no Llama 3 scaling": ("llama", "rope", lambda _: {"stretches": ()}),
    "no biases": ("qwen2", "attention", lambda _: {"bias": False}),
    "YaRN without its amplitude": (
        "qwen3",
        "rope",
        lambda r: {"yarn": replace(r.yarn, amplitude=1)},
    ),
    "no norm of queries and keys": ("qwen3-moe", "attention", lambda _: {"norm": None}),
    "unnormalized weights in Qwen3": ("qwen3-moe", "routing", lambda _: {"normalize": False}),
    "rope on all of GLM's head": ("glm", "rope", lambda _: {"dims": 128}),
    "rope on all of MiniMax's head": ("minimax", "rope", lambda _: {"dims": 128}),
    "softmax in MiniMax": ("minimax", "routing", lambda _: {"scoring": "softmax"}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_limits_catch(models, threads, expected, mistake):
    family, name, wrong = MISTAKES[mistake]
    checkpoint, _ = open_checkpoint(models.folder(family))
    spec = checkpoint.spec

    def changed(part):
        return replace(part, **wrong(part))

    changes = {
        "routing": lambda: {"routing": changed(spec.routing)},
        "attention": lambda: {"mixers": tuple(map(changed, spec.mixers))},
        "later layers": lambda: {"mixers": (spec.mixers[0], *map(changed, spec.mixers[1:]))},
        "rope": lambda: {"mixers": tuple(replace(m, rope=changed(m.rope)) for m in spec.mixers)},
    }
    spec = replace(spec, **changes[name]())
    found = logits(load(replace(checkpoint, spec=spec), threads), TOKENS)
    with pytest.raises(AssertionError, match="percentile"):
        assert_right(expected(family), found)


def test_the_limits_catch_a_norm_of_each_head_in_minimax(models, decoder):
    def by_head(norm, inputs, _):
        return rms_norm(inputs[0].unflatten(-1, (-1, 128)), [128]).flatten(-2) * norm.weight

    wrong = copy.deepcopy(models.reference("minimax"))
    for name, module in wrong.named_modules():
        if name.endswith(("q_norm", "k_norm")):
            module.register_forward_hook(by_head)
    with pytest.raises(AssertionError, match="percentile"):
        assert_right(logprobs(wrong, TOKENS), logits(decoder(models.folder("minimax")), TOKENS))
