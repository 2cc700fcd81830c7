import copy

import numpy as np
import pytest

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.engine.store.fingerprint import Numerics, start_key_seed
from moeray.workers.errors import UserError
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer
from tests.support.deferral import deferring
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.support.running import load, logits, make_shard, make_threads

TOKENS = random_tokens(100, 256)


def traded(models, family, trades):
    return trades.apply(open_checkpoint(models.folder(family))[0])


def assert_follows(models, family, trades, reference):
    found = logits(load(traded(models, family, trades), make_threads()), TOKENS, chunk=33)
    assert_right(logprobs(reference, TOKENS), found)
    with pytest.raises(AssertionError):
        assert_right(logprobs(models.reference(family), TOKENS), found)


@pytest.mark.parametrize("trades", [Trades(2), Trades(7), Trades(expert_scale=1.25)], ids=str)
def test_overrides_match_a_changed_config(models, trades):
    trained = models.reference("v3")
    config = copy.deepcopy(trained.config)
    config.num_experts_per_tok = trades.experts_per_token or config.num_experts_per_tok
    config.routed_scaling_factor = trades.expert_scale or config.routed_scaling_factor
    reference = type(trained)(config).eval()
    reference.load_state_dict(trained.state_dict())
    assert_follows(models, "v3", trades, reference)


@pytest.mark.parametrize(("family", "count"), [("v3", 2), ("qwen3-moe", 1)])
def test_the_lightest_experts_join_a_layer_late(models, family, count):
    reference = deferring(models.reference(family), count)
    assert_follows(models, family, Trades(deferred_experts=count), reference)


def test_of_equal_weights_the_last_is_deferred():
    weights = np.array([[3, 1, 2, 1, 1], [0, 5, 4, 9, 6]], np.float32)
    ids = np.arange(10, dtype=np.int32).reshape(2, 5)
    late = np.empty_like(ids)
    CpuOps(make_threads()).defer(weights, 2, ids, late)
    assert ids.tolist() == [[0, 1, 2, -1, -1], [-1, 6, -1, 8, 9]]
    assert late.tolist() == [[-1, -1, -1, 3, 4], [5, -1, 7, -1, -1]]


@pytest.mark.parametrize("shares_cores", [False, True])
def test_no_transport_or_chunk_changes_a_deferred_bit(models, shares_cores):
    checkpoint, cpus = traded(models, "qwen3-moe", Trades(deferred_experts=1)), make_threads().cpus
    expected = logits(load(checkpoint, ThreadPool(cpus, invariant=True)), TOKENS)
    server = MailboxServer(make_shard(checkpoint, ThreadPool(cpus, invariant=True), 0, 1), 1, 0)
    threads = ThreadPool(cpus[:1], invariant=True)
    experts = MailboxExperts([server.address], 0, 0, threads, shares_cores)
    model = load(checkpoint, threads, experts=experts, overlap=True)
    for chunk in (1, 70):  # the latter as two halves
        assert np.array_equal(logits(model, TOKENS, chunk), expected)
    server.close()


def test_each_trade_has_cache_keys_of_its_own(models, tmp_path):
    def seed(trades):
        return start_key_seed(traded(models, "v3", trades), tmp_path, Numerics()).result()

    each = Trades(), Trades(2), Trades(3), Trades(expert_scale=2), Trades(deferred_experts=1)
    assert len(set(map(seed, each))) == len(each)
    assert seed(Trades(models.reference("v3").config.num_experts_per_tok)) == seed(Trades())


@pytest.mark.parametrize(
    ("family", "trades", "advice"),
    [
        ("llama", Trades(2), "no routed experts"),
        ("v3", Trades(9), "among 8 experts"),
        ("v3", Trades(2, deferred_experts=2), "Lower --deferred-experts"),
    ],
)
def test_what_the_model_cannot_do_is_refused(models, family, trades, advice):
    with pytest.raises(UserError, match=advice):
        traded(models, family, trades)
