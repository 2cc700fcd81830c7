"""A prompt that goes through one layer at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import KernelInterface

from moeray.kernels.gpu.ops import CudaOps
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.gpu.long_step import chunks_of
from moeray.workers.models.step import Progress, Span
from moeray.workers.planning.division import Division
from tests.gpu.rig import NEVER, halve, load, save_tiny
from tests.gpu.test_stateful import TINY, quick  # noqa: F401
from tests.support import published, v41
from tests.support.deferral import deferring
from tests.support.families import random_model
from tests.support.oracle import assert_right, log_softmax, logprobs, random_tokens
from tests.support.stateful_mtp import MTP_REFERENCES
from tests.workers.engine.fakes import Driver, request_of

CHUNK, TOKENS = 17, 34
TEXT = random_tokens(TOKENS + 1, 256)
TWO_CARDS = [2 << 30, 2 << 30]


def load_long(path, device, on_host=False, **settings):
    capacity = {"step_tokens": CHUNK, "long_step_tokens": 2 * TOKENS}
    settings = {
        "stream_from": CHUNK,
        "edit": lambda c: replace(c, keeps_on_host=on_host),
    } | settings
    return load(path, device, capacity=capacity, **settings)


def prompt(page=0, **more):
    return Span(TEXT[:TOKENS], 0, [page], logits=20, text=TEXT, **more)


def staged(hosts):
    return [(order.layer, expert) for order in hosts.orders for expert in order.experts]


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    """Both of its layers have routed experts."""
    folder = tmp_path_factory.mktemp("routed")
    return save_tiny("v3", folder, first_k_dense_replace=0, moe_intermediate_size=32)


def test_chunks_share_out_logits_and_snapshots():
    span = Span(range(100, 110), 64, [0, 1], logits=5, source=3, snapshots=[(67, 1), (74, 2)])
    found = [(c.start, [*c.tokens], c.logits, c.source, c.snapshots) for c in chunks_of(span, 4)]
    assert found == [
        (64, [100, 101, 102], 0, 3, [(67, 1)]),
        (67, [103, 104, 105], 1, None, []),
        (70, [106, 107, 108, 109], 4, None, [(74, 2)]),
    ]


@pytest.mark.usefixtures("quick")
def test_it_streams_each_expert_once_and_survives_other_steps(device, routed):
    folder, reference = routed
    (model, hosts), expected = load_long(folder, device), logprobs(reference, TEXT)
    first, second = Progress([prompt(0)]), Progress([Span(TEXT[::-1][:18], 0, [1])])
    assert model.advance(first, 1) is None and first.layer == 1
    assert len(staged(hosts)) == len(set(staged(hosts))) > 4
    model.forward([Span([7], 0, [2])])
    assert not first.carried
    assert model.advance(second, 1) is None
    assert first.carried  # it has had to leave the card
    assert_right(expected[TOKENS - 20 : TOKENS], model.advance(first, 1))
    assert_right(logprobs(reference, TEXT[::-1][:18])[-1:], model.advance(second, 1))
    assert_right(expected[-1:], model.forward([Span(TEXT[-1:], TOKENS, [0])]))


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
def test_it_can_be_taken_again_after_a_loss_with_the_cpu_and_a_second_card_helping(device, routed):
    def thirds(work):
        chosen = np.flatnonzero(work.counts)
        return Division(chosen[::3], (chosen[1::3], chosen[2::3]), 60)

    folder, reference = routed
    model, hosts = load_long(folder, device, gpu_bytes=TWO_CARDS, division=thirds, hot_experts=1)
    hosts.stagers[0].stages_left = 1
    with pytest.raises(ExpertsUnavailable):
        model.forward([prompt()])
    hosts.stagers[0].stages_left = NEVER
    assert_right(logprobs(reference, TEXT)[TOKENS - 20 : TOKENS], model.forward([prompt()]))


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
def test_deferred_experts_join_late_in_it(device, routed):
    folder, reference = routed
    model, _ = load_long(folder, device, on_host=True, deferred=1, division=halve)
    expected = logprobs(deferring(reference, 1), TEXT)
    assert_right(expected[TOKENS - 20 : TOKENS], model.forward([prompt()]))


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt-oss", {}),
        ("v4", {"mtp": True, "on_host": True}),
        ("glm-5.3", {}),
        ("v4.1", {"gpu_bytes": TWO_CARDS}),
    ],
)
def test_it_leaves_what_its_chunks_would_one_after_another(device, family, settings, tmp_path):
    """Residual streams, recurrent state, biases, tables, shared choices and MTP."""
    if family == "v4.1":
        v41.save(tmp_path, **TINY[family])
    elif settings.get("mtp"):
        MTP_REFERENCES[family](**TINY[family]).save(tmp_path)
    else:
        published.save(random_model(family, **TINY[family]), tmp_path)
    model, _ = load_long(tmp_path, device, **settings)
    rows = []
    for chunk in chunks_of(prompt(0, slot=0), CHUNK):
        rows.append(model.forward([chunk]).copy())
        if model.mtp:
            model.mtp.follow([chunk], [0])
    found = model.forward([prompt(1, slot=1)])
    assert_right(log_softmax(np.concatenate(rows)), found, 2e-3, 2e-2)
    chunked, long = (model.read_snapshot(slot) for slot in (0, 1))
    assert np.abs(long - chunked).max() <= 0.02 * np.abs(chunked).max()
    if model.mtp:
        chunked, long = model.mtp.last_hidden[:2]
        assert np.abs(long - chunked).max() <= 0.02 * np.abs(chunked).max()


@pytest.mark.parametrize("family", ["v3", "qwen3.5"])
def test_a_prompt_of_32k_streams_the_experts_once(family, tmp_path, monkeypatch):
    """Counted with the real planner and scheduler. No kernel runs, and routing is drawn."""

    def route(ops, logits, bias, router, ids, weights):
        ids.copy_(torch.rand(logits.shape).topk(ids.shape[1]).indices)

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr(CudaOps, "route", route)
    folder, _ = save_tiny(family, tmp_path, max_position_embeddings=131_072, num_hidden_layers=4)
    checkpoint, _ = open_checkpoint(folder)
    experts = checkpoint.spec.routing.experts
    model, _ = load(checkpoint, torch.device("cpu"), stream_from=17, max_context=131_072)
    driver = Driver(model)
    driver.run(request_of("long", random_tokens(32_768, 256), max_tokens=1))
    assert driver.last("long").finish == "length"
    layers = model.cards[0].experts.layers.values()
    once = sum(layer.packed.nbytes for layer in layers) * experts
    assert model.capacity.step_tokens <= 8192
    assert once <= model.counters()["gpu_streamed_bytes"] <= 1.05 * once
