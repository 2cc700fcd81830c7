"""The families with recurrent layers, with float weights, against transformers in float32."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from moeray.kernels.isa import ISAS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.models.mixers.delta_net import DeltaNetSpec
from moeray.workers.models.step import Span
from tests.support.edits import copy_folder
from tests.support.families import HYBRIDS
from tests.support.hybrid_files import as_published
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.support.running import load, logits, make_threads

END = 1  # after which Flash-Next's n-grams start again
TOKENS = [END if at % 50 in (20, 22, 23) else t for at, t in enumerate(random_tokens(400, 256))]
STEPS = {"prefill": len(TOKENS), "chunks": 75, "small chunks": 7, "decode": 1}


@pytest.fixture(scope="module")
def expected(models):
    return cache(lambda family: logprobs(models.reference(family), TOKENS))


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("family", HYBRIDS)
def test_safetensors(models, decoder, expected, family, steps):
    assert_right(expected(family), logits(decoder(models.folder(family)), TOKENS, STEPS[steps]))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-dense", "flash-next"])
def test_beside_a_vision_tower(models, decoder, expected, family, tmp_path):
    as_published(folder := copy_folder(models.folder(family), tmp_path))
    assert_right(expected(family), logits(decoder(folder), TOKENS, 75))


@pytest.mark.parametrize("layout", ["mainline", "legacy"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_gguf(models, decoder, expected, family, layout):
    assert_right(expected(family), logits(decoder(models.gguf(family, layout)), TOKENS, 75))


@pytest.mark.parametrize("isa", ISAS)
def test_each_instruction_set(models, expected, isa):
    model = load(open_checkpoint(models.folder("flash-next"))[0], make_threads(isa))
    for chunk in (len(TOKENS), 3):
        assert_right(expected("flash-next"), logits(model, TOKENS, chunk))


def changed_mixers(kind, **changes):
    def change(spec):
        mixers = (replace(m, **changes) if isinstance(m, kind) else m for m in spec.mixers)
        return replace(spec, mixers=tuple(mixers))

    return change


def changed_indexer(**changes):
    def change(spec):
        mixer = spec.mixers[2]
        return changed_mixers(type(mixer), indexer=replace(mixer.indexer, **changes))(spec)

    return change


def changed_table(**changes):
    return lambda spec: replace(spec, tables=(replace(spec.tables[0], **changes),))


MISTAKES = {
    "GGUF's order of value heads": ("qwen3.5", changed_mixers(DeltaNetSpec, tiled=True)),
    "Qwen3.5's output gate": ("flash-next", changed_mixers(DeltaNetSpec, silu_gate=True)),
    "dense attention": ("flash-next", changed_indexer(top=len(TOKENS))),
    "n-grams that never start again": ("flash-next", changed_table(end_token=0)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_limits_catch(models, threads, expected, mistake):
    family, change = MISTAKES[mistake]
    checkpoint, _ = open_checkpoint(models.folder(family))
    found = logits(load(replace(checkpoint, spec=change(checkpoint.spec)), threads), TOKENS)
    with pytest.raises(AssertionError, match="percentile"):
        assert_right(expected(family), found)


@pytest.mark.parametrize("times", [0, 1, 2], ids=["lost", "once", "twice"])
def test_the_limits_catch_a_chunk_whose_updates_are_lost_or_repeated(
    models, decoder, expected, times
):
    """Only in the delta nets' matrices, and judged from 64 tokens later on."""
    model, pages = decoder(models.folder("qwen3.5")), range(7)
    model.forward([Span(TOKENS[:128], 0, pages, snapshots=[(64, 1), (128, 2)])])
    before, once = model.read_snapshot(1), model.read_snapshot(2)
    matrices = np.zeros(len(once), bool)
    matrices.reshape(3, -1)[:, : 6 * 128 * 128] = True
    model.write_snapshot(0, np.where(matrices, before + times * (once - before), once))
    found = model.forward([Span(TOKENS[128:], 128, pages, logits=len(TOKENS) - 192)])
    if times == 1:
        return assert_right(expected("qwen3.5")[192:], found)
    with pytest.raises(AssertionError, match="percentile"):
        assert_right(expected("qwen3.5")[192:], found)
