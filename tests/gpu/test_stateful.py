"""gpt-oss, DeepSeek V4 and V4.1, and GLM-5.3-Flash, as whole models."""

import numpy as np
import pytest

from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.models.step import Span
from moeray.workers.planning.cards import cuts
from tests.gpu.rig import load, logits_in_chunks, on_cpu
from tests.support import published, v41
from tests.support.families import STATEFUL, random_model
from tests.support.mtp import guess_each
from tests.support.oracle import assert_right, log_softmax, logprobs, random_tokens
from tests.support.stateful_mtp import MTP_REFERENCES

TWO_CARDS = [2 << 30, 2 << 30]
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXING = SMALL | EXPERTS | {"q_lora_rank": 32, "hc_sinkhorn_iters": 2, "index_head_dim": 32}
COMPRESSED = MIXING | {"head_dim": 64, "qk_rope_head_dim": 32, "o_lora_rank": 32, "index_topk": 4}
TINY = {
    "gpt-oss": SMALL
    | {"num_key_value_heads": 1, "sliding_window": 20, "intermediate_size": 64}
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "v4": COMPRESSED | {"compress_ratios": [128, 4], "sliding_window": 20},
    "glm-5.3": MIXING
    | {"layer_types": ["linear_attention", "indexed_attention"], "index_topk": 16}
    | {"mlp_layer_types": ["dense", "sparse"], "num_key_value_heads": 2, "intermediate_size": 32}
    | {"linear_num_heads": 2, "linear_head_dim": 32, "kv_lora_rank": 32}
    | {"qk_nope_head_dim": 32, "v_head_dim": 32},
    "v4.1": COMPRESSED
    | {"num_hidden_layers": 3, "compress_ratios": [2, 1, 1], "sliding_window": 20}
    | {"kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1, 2], "engram_head_dim": 32}
    | {"candidate_source_layer_id": 1, "candidate_topk_blocks": 3, "engram_layer_ids": [0, 1]},
}


@pytest.fixture
def quick(device, few_programs, monkeypatch):
    """The vector kernel takes the interpreter longest, so only routed experts use it here."""
    if device.type == "cpu":
        monkeypatch.setattr("moeray.kernels.gpu.stack.VECTOR_TOKENS", 0)
        monkeypatch.setattr("moeray.kernels.gpu.indexer.SPLITS", 1)
        monkeypatch.setattr("moeray.kernels.gpu.indexer.PROGRAMS", 1)


def step(model, text, start, stop, tokens=None, **more):
    own = tokens or text[start:stop]
    return model.forward([Span(own, start, [2, 0, 1, 3], len(own), text=text, **more)]).copy()


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt-oss", {"gpu_layers": 1}),
        ("v4", {}),
        ("glm-5.3", {}),
        ("v4.1", {"gpu_bytes": TWO_CARDS}),
    ],
)
def test_a_tiny_model_steps_as_on_the_cpu(device, family, settings, tmp_path):
    if family == "v4.1":
        v41.save(tmp_path, **TINY[family])
    else:
        published.save(random_model(family, **TINY[family]), tmp_path)
    model, hosts = load(tmp_path, device, stream_from=17, hot_experts=1, **settings)
    cpu, text = on_cpu(tmp_path, model.capacity), random_tokens(193, 256)
    hosts.orders.clear()
    expected = log_softmax(step(cpu, text, 0, 17))
    assert_right(expected, step(model, text, 0, 17))
    assert hosts.orders  # streamed

    # The interpreter is slow, so the CPU takes it past every window, group and top-k.
    cpu.forward([Span(text[:128], 0, [2, 0], text=text, snapshots=[(128, 1)])])
    for page in (2, 0):
        model.write_page(page, cpu.read_page(page))
    model.write_snapshot(1, cpu.read_snapshot(1))
    kept = step(model, text, 128, 130, [text[128], text[129] ^ 1], source=1)[:1]  # of a draft
    found = np.concatenate([kept, step(model, text, 129, 130)])
    assert_right(log_softmax(step(cpu, text, 128, 130)), found)

    # Whatever the slot holds at the end of a page, a snapshot must hold the same.
    straight = step(model, text, 191, 193, snapshots=[(192, 1)])[1:]
    model.write_snapshot(2, model.read_snapshot(1))
    assert_right(log_softmax(straight), step(model, text, 192, 193, slot=2), 1e-3, 1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("family", MTP_REFERENCES)
def test_the_mtp_layer_is_right(device, family, tmp_path):
    reference, tokens = MTP_REFERENCES[family](**TINY[family]), random_tokens(6, 256)
    model, _ = load(reference.save(tmp_path), device, mtp=True, hot_experts=1)
    assert_right(reference.logprobs(tokens)[-2:], guess_each(model, tokens, [1], first=4))


@pytest.mark.parametrize("family", [*STATEFUL, "v4.1"])
def test_every_family_is_right_with_graphs(cuda, models, family):
    tokens = v41.TOKENS
    expected = v41.expected() if family == "v4.1" else logprobs(models.reference(family), tokens)
    model, _ = load(models.folder(family), cuda, stream_from=100, hot_experts=3)
    model.warm_up()
    logits = logits_in_chunks(model, tokens, [400, 40, 3, 16, *[1] * 53])
    assert_right(expected, logits)
    assert_right(expected[-53:], logits[-53:])
    assert model.counters()["gpu_graphs"]


def test_layers_that_share_rows_stay_on_one_card(models):
    assert cuts(open_checkpoint(models.folder("v4.1"))[0].spec) == [0, 1, 3, 7]
