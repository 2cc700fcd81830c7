"""A card whose experts are on other hosts, and one that leaves layers to the CPU."""

import numpy as np
import pytest

from moeray.cluster.channels.expert_hosts import ExpertHosts
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.tcp.client import Table
from moeray.workers.gpu.hot import REVIEW_TOKENS
from moeray.workers.models.step import Span
from tests.gpu.rig import CPUS, load, logits_in_chunks, save_tiny
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.workers.experts.conftest import Host

TOKENS = random_tokens(20, 256)
pytestmark = pytest.mark.usefixtures("few_programs")


@pytest.fixture
def hosted(device, tmp_path, monkeypatch):
    monkeypatch.setattr("moeray.workers.gpu.model.WARM_UP_TOKENS", ())
    folder, reference = save_tiny("v3", tmp_path)
    checkpoint, threads = open_checkpoint(folder)[0], ThreadPool(CPUS[:1])
    host = Host(checkpoint, None, 1, None, True)
    workers = ExpertHosts(checkpoint.spec, threads, lambda **_: None)
    workers.table, workers.threads = Table(1, {"a": host.address}, [["a"]] * 8), threads
    model, _ = load(checkpoint, device, hosts=workers, expert_workers=None, hot_experts=2)
    workers.reconnect()
    yield model, host, folder, logprobs(reference, TOKENS)
    host.close()


def favour(hot, expert):
    hot.counts[1, expert] = 1000
    for _ in range(2):
        hot.before_step(REVIEW_TOKENS)
    hot.arriving.result()
    hot.before_step(1)


def test_it_reaches_other_hosts_through_a_mailbox_and_keeps_hot_experts(hosted):
    model, host, _, expected = hosted
    experts = model.cards[0].experts
    assert experts.mailbox and not experts.streamer.ring
    favour(experts.hot, 6)
    assert 6 in experts.residents[1].held
    logits = logits_in_chunks(model, TOKENS, [18, 1, 1])
    assert_right(expected, logits)
    assert_right(expected[-2:], logits[-2:])
    assert 0 < host.counted("expert_tokens") < 2 * len(TOKENS)
    host.close()
    with pytest.raises(ExpertsUnavailable, match="host is not answering"):
        model.forward([Span(TOKENS[:4], 0, [1])])


def test_no_expert_is_read_from_a_checkpoint_that_has_changed(hosted):
    model, _, folder, _ = hosted
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b"x")
    favour(model.cards[0].experts.hot, 6)
    assert list(model.cards[0].experts.residents[1].held) == [0, 1]


def test_the_first_layer_runs_on_the_cpu(device, tmp_path):
    folder, reference = save_tiny("v3", tmp_path, first_k_dense_replace=0)
    model, _ = load(folder, device, cpu_layers=1, stream_from=17)
    assert [part.held for part in model.parts] == [range(1), range(1, 2)] and len(model.cards) == 1
    expected, logits = logprobs(reference, TOKENS), logits_in_chunks(model, TOKENS, [18, 1])
    assert_right(expected[:19], logits)
    model.write_page(1, model.read_page(0))
    last = model.forward([Span(TOKENS[19:], 19, [1])])
    assert_right(expected[18:], np.concatenate([logits[18:], last]))
