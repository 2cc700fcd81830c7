"""A model's layers on several CPU devices."""

import numpy as np
import pytest

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.load import load_model
from moeray.workers.machine.topology import discover
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.split import SplitModel
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from tests.support.running import make_shard


@pytest.mark.parametrize(
    ("family", "kv_dtype"), [("v3", "bf16"), ("granite", "q8"), ("glm-5", "bf16")]
)
def test_splitting_changes_no_bit(models, family, kv_dtype):
    checkpoint, _ = open_checkpoint(models.folder(family))
    capacity, cpus = Capacity(4, 256, kv_dtype=kv_dtype), [discover().cpus[0].id]
    whole, parts = load_model(checkpoint, Plan(capacity), ThreadPool(cpus)), []
    for held in (range(2), range(2, checkpoint.spec.layers)):
        threads = ThreadPool(cpus)
        experts = InProcessExperts(
            make_shard(checkpoint, threads, layers=set(held) & set(checkpoint.spec.expert_layers))
        )
        parts.append(
            Decoder(
                WeightLoader(checkpoint, CpuOps(threads), threads), experts, capacity, held=held
            )
        )
    split = SplitModel(parts)

    def check(*spans):
        assert np.array_equal(split.forward(spans), whole.forward(spans))

    check(Span([7], 0, [1]), Span(range(64), 0, [0], logits=3))
    assert np.array_equal(split.read_page(0)["kv"], whole.read_page(0)["kv"])
    for model in (split, whole):
        model.write_page(2, whole.read_page(0))
    for position in (64, 65):  # the second replays a recorded step
        check(Span([9], position, [2, 3]))
