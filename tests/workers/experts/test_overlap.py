import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from moeray.workers.models.decoder import OVERLAP_TOKENS
from moeray.workers.models.step import Span
from tests.support import oracle, running
from tests.support.callback import CallbackExperts
from tests.support.running import make_shard
from tests.workers.experts.calls import CPUS, eventually

TOKENS = np.random.default_rng(0).integers(3, 200, 3 * OVERLAP_TOKENS).tolist()


@pytest.fixture
def threads():
    return ThreadPool(CPUS[-1:], invariant=True)


def steps():
    """Of one size, with the cut within a span or between two, and logits on either side of it."""
    half = OVERLAP_TOKENS
    pages = -(-2 * half // 64)
    for lengths, logits in [
        ([2 * half], [1]),
        ([2 * half], [0]),
        ([half, half], [1, 1]),
        ([half + 1, half - 1], [1, 1]),
        ([1, 2 * half - 1], [1, half + 3]),
        ([2 * half - 3, 1, 1], [0, 1, 1]),
    ]:
        yield [
            Span(TOKENS[i : i + length], 0, range(i * pages, (i + 1) * pages), rows)
            for i, (length, rows) in enumerate(zip(lengths, logits, strict=True))
        ]


@pytest.mark.parametrize("transport", ["local", "mailbox", "tcp"])
def test_halves_give_the_bits_of_a_whole_step(
    checkpoint, threads, start_host, connect, closing, transport
):
    if transport == "tcp":
        experts = connect(start_host(), start_host([1, 2]), invariant=True).on(threads)
    else:
        shard = make_shard(checkpoint, ThreadPool(CPUS[:1], invariant=True))
        address = closing(MailboxServer(shard, 1, 0)).address
        experts = MailboxExperts([address], 0, 0, threads, False)
        if transport == "local":
            experts = InProcessExperts(make_shard(checkpoint, threads))
    plain, halved = (running.load(checkpoint, threads, experts=experts, overlap=o) for o in (0, 1))
    for spans in steps():
        np.testing.assert_array_equal(halved.forward(spans), plain.forward(spans))


def test_each_half_keeps_its_own_choice_for_the_layers_that_share_it(models, threads):
    checkpoint, _ = open_checkpoint(models.folder("glm-5"))
    plain, halved = (running.load(checkpoint, threads, overlap=o) for o in (0, 1))
    spans = [Span(oracle.random_tokens(300, 256), 0, range(5), 300)]
    np.testing.assert_array_equal(halved.forward(spans), plain.forward(spans))


@pytest.mark.parametrize("invariant", [False, True])
def test_hosts_and_halves_agree_with_transformers(
    models, checkpoint, threads, start_host, connect, invariant
):
    count = checkpoint.spec.routing.experts
    hosts = start_host(range(0, count, 2), workers=2), start_host([0, *range(1, count, 2)])
    experts = connect(*hosts, invariant=invariant).on(threads)
    model = running.load(checkpoint, threads, experts=experts, overlap=True)
    expected = oracle.logprobs(models.reference("v3"), TOKENS)
    for chunk in OVERLAP_TOKENS + 3, 1:
        oracle.assert_right(expected, running.logits(model, TOKENS, chunk))


def test_each_half_attends_while_the_other_is_at_the_experts(checkpoint, threads):
    events = []

    class Watched:
        def submit(self, *_):
            events.append("submit")

        def enqueue(self, *_):
            events.append("enqueue")

        def wait(self, out):
            events.append("wait")

    model = running.load(
        checkpoint, threads, experts=CallbackExperts(threads, Watched()), overlap=True
    )
    layers = len(checkpoint.spec.expert_layers)
    running.logits(model, TOKENS[:OVERLAP_TOKENS])
    assert events == ["submit", "enqueue", *["wait", "enqueue"] * 2 * (layers - 1), "wait", "wait"]
    events.clear()
    running.logits(model, TOKENS[: OVERLAP_TOKENS - 1])
    assert events == ["submit", "wait"] * layers


def test_a_failed_step_leaves_nothing_for_the_next(checkpoint, threads, start_host, connect):
    count = checkpoint.spec.routing.experts
    failing = start_host(range(count // 2))
    experts = connect(failing, start_host(range(count // 2, count)), invariant=True)
    model = running.load(
        checkpoint, threads, experts=CallbackExperts(threads, experts), overlap=True
    )
    expected = running.logits(model, TOKENS)
    failing.hold([])
    with pytest.raises(ExpertsUnavailable):
        running.logits(model, TOKENS[::-1])
    failing.hold(range(count // 2))
    eventually(lambda: experts.usable)
    np.testing.assert_array_equal(running.logits(model, TOKENS), expected)
