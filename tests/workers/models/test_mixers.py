"""Layers of different kinds in one model. One is defined here, and nothing else knows of it."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from moeray.cluster.verify import paths
from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.ops import RING_ROWS
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.engine.context_shift import ContextShift
from moeray.workers.engine.store.facts import model_facts
from moeray.workers.errors import ExpertsUnavailable, UserError
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.mixers import MIXERS
from moeray.workers.models.mixers.mixer import Mixer
from moeray.workers.models.pages import page_bytes, shift_back
from moeray.workers.models.split import SplitModel
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.planner import MOST_SLOTS, make_plan
from moeray.workers.spec import Buffer, MixerSpec, SequenceArray, Weight
from tests.support.families import random_model
from tests.support.mixed import stitched, stitched_logprobs
from tests.support.oracle import assert_right, random_tokens
from tests.support.running import load, logits, make_threads
from tests.support.text import save_tokenizer

TOKENS = random_tokens(200, 256)
SCRIPT = paths.script_at(TOKENS, 256)
WIDTH, DECAY, GAIN = 256, 0.95, 0.5


@dataclass(frozen=True)
class AverageSpec(MixerSpec):
    """A moving average of the inputs: the simplest recurrent layer."""

    def tensors(self, hidden, found):
        return {"attn_output": Weight(hidden, hidden)}

    def buffers(self):
        return {"attended": Buffer(WIDTH)}

    def sequence_arrays(self):
        return {"averages": SequenceArray(RING_ROWS, WIDTH, saved_rows=1)}

    def facts(self, mixers):
        return {"average": DECAY}

    def operations(self, depth, expanded=False):
        return 2 * WIDTH


class Average(Mixer):
    """Its kernel is NumPy, called back from the recorded step."""

    def __init__(self, spec, weights, state):
        super().__init__(spec, state)
        self._output = weights.matrix("attn_output")

    def project(self, ops, b, queries=True):
        def kernel():
            averages, batch = self.state["averages"], b.batch
            for t, (slot, at) in enumerate(zip(batch.slots, batch.positions, strict=True)):
                before = averages[slot, (at - 1) % RING_ROWS] if at else 0
                b.own["attended"][t] = averages[slot, at % RING_ROWS] = (
                    DECAY * before + GAIN * b.hidden[t]
                )
                if batch.snapshots[t] >= 0:
                    averages[batch.snapshots[t], -1] = b.own["attended"][t]

        ops.threads.call(kernel)

    def mix(self, ops, b):
        ops.project(b.own["attended"], (self._output, b.out))


@pytest.fixture(autouse=True)
def table_row(monkeypatch):
    monkeypatch.setitem(MIXERS, AverageSpec, Average)


@pytest.fixture(scope="module")
def parts(models, tmp_path_factory):
    """Grouped heads of two sizes and MLA, each with its own rope: folders, and references."""
    latent, folder = random_model("v3", intermediate_size=256), tmp_path_factory.mktemp("v3")
    copy.deepcopy(latent).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    llama, qwen = ((models.folder(name), models.reference(name)) for name in ("llama", "qwen3"))
    return tuple(zip(llama, qwen, (folder, latent), llama, strict=True))


@pytest.fixture(scope="module")
def recurrent(parts):
    """The same with a last layer that averages: the checkpoint, and the logprobs of TOKENS."""

    def edit(mixers, tensors):
        mixers[-1] = AverageSpec()
        for part in "qkv":
            del tensors[f"blk.3.attn_{part}"]

    def average(hidden_states, **_):
        ages = torch.arange(len(TOKENS))[:, None] - torch.arange(len(TOKENS))
        return attention.o_proj((GAIN * DECAY ** ages.clamp(min=0)).tril() @ hidden_states), None

    folders, references = parts
    last = copy.deepcopy(references[-1])
    attention = last.model.layers[0].self_attn
    attention.forward = average
    return stitched(folders, edit), stitched_logprobs([*references[:-1], last], TOKENS)


def exact(checkpoint, capacity):
    return load(checkpoint, ThreadPool(make_threads().cpus, None, True), capacity)


@pytest.mark.parametrize("chunk", [200, 37, 1])
def test_each_layer_has_its_own_heads_rope_and_state(recurrent, chunk):
    checkpoint, expected = recurrent
    model = load(checkpoint, make_threads())
    for _ in range(2):  # the second sequence finds the first one's slot
        assert_right(expected, logits(model, TOKENS, chunk))


@pytest.mark.parametrize("path", paths.ENGINE_PATHS)
def test_the_engine_keeps_each_sequence_its_own_state(recurrent, path):
    model = exact(recurrent[0], paths.capacity_for(SCRIPT))
    assert np.array_equal(paths.plain(model, SCRIPT), path(model, SCRIPT))


def test_a_void_step_leaves_no_trace(recurrent):
    model = exact(recurrent[0], paths.capacity_for(SCRIPT))
    expected, advance, steps = paths.plain(model, SCRIPT), model.advance, iter(range(10**6))

    def failing(progress, layers):
        result = advance(progress, layers)
        if result is not None and next(steps) % 3 == 0:
            raise ExpertsUnavailable("down")
        return result

    model.advance, run = failing, paths.Run(model, recovery=1, step_tokens=50)
    for _ in range(2):
        assert np.array_equal(expected, run.answer(SCRIPT))
    assert run.stepper.stats().voided_steps > 20


@pytest.mark.parametrize("path", [paths.cached, paths.restored])
def test_pages_of_several_shapes_are_saved_and_restored(parts, path):
    model = exact(stitched(parts[0]), paths.capacity_for(SCRIPT))
    page = model.read_page(0)
    shapes = {"kv": (2, 64, 256), "kv.1": (1, 64, 512), "kv.2": (1, 64, 576)}
    assert {name: array.shape for name, array in page.items()} == shapes
    assert sum(array.nbytes for array in page.values()) == page_bytes(model.spec)
    assert np.array_equal(paths.plain(model, SCRIPT), path(model, SCRIPT))


def test_a_shift_turns_each_layer_by_its_own_rope(parts):
    model, pages = exact(stitched(parts[0]), Capacity(4, 256)), range(4)
    # Every position of a repeated token has the same input, in every layer.
    model.forward([Span([7] * 192, 0, pages)])
    first, third = model.read_page(0), model.read_page(2)
    shift_back(model.spec, third, 128)
    for name in first:
        ours, theirs = (
            torch.from_numpy(p[name]).view(torch.bfloat16).float() for p in (first, third)
        )
        assert (ours - theirs).norm() < 0.02 * ours.norm()


def test_the_layers_may_be_on_several_devices(recurrent):
    checkpoint, _ = recurrent
    threads, capacity = make_threads(), Capacity(4, 256, step_logits=64)
    decoders = [
        Decoder(WeightLoader(checkpoint, CpuOps(threads), threads), None, capacity, held=held)
        for held in (range(2), range(2, 4))
    ]
    split, whole = SplitModel(decoders), load(checkpoint, threads, capacity)
    assert np.array_equal(logits(split, TOKENS, 50), logits(whole, TOKENS, 50))
    split.write_page(1, page := whole.read_page(3))
    assert all(np.array_equal(array, page[name]) for name, array in split.read_page(1).items())


@pytest.mark.parametrize("gpu_bytes", [(), (2 << 30,)])
def test_the_plan_counts_what_the_layers_declare(recurrent, gpu_bytes):
    class Larger(AverageSpec):
        def sequence_arrays(self):
            return {"averages": SequenceArray(RING_ROWS, WIDTH + 1024, 1)}

    def used(last):
        spec = replace(checkpoint.spec, mixers=(*checkpoint.spec.mixers[:-1], last))
        plan = make_plan(
            replace(checkpoint, spec=spec), gpu_bytes, kv_tokens=640, available=1 << 40
        )
        pools = plan.kv_bytes + sum(card.pool_bytes for card in plan.cards)
        assert pools == 640 * 2 * (256 + 512 + 576)
        return plan.total_bytes + sum(card.used_bytes for card in plan.cards)

    checkpoint = recurrent[0]
    assert used(Larger()) - used(AverageSpec()) == 4 * RING_ROWS * 1024 * MOST_SLOTS


def test_the_order_of_the_kinds_is_in_the_cache_key(recurrent):
    spec = recurrent[0].spec
    assert model_facts(spec) != model_facts(replace(spec, mixers=spec.mixers[::-1]))


def test_a_context_shift_is_refused(recurrent):
    with pytest.raises(UserError, match="Drop --context-shift"):
        ContextShift.of(recurrent[0].spec, 4096, 10)
