"""The MTP layers of DeepSeek V4 and GLM-5.3, and what is refused of the families with slots."""

import json
import os
from pathlib import Path

import psutil
import pytest

from moeray.workers.checkpoints.gguf_names import first_shards
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.engine.context_shift import ContextShift
from moeray.workers.errors import UserError
from moeray.workers.models.step import Span
from tests.support import published, v41
from tests.support.edits import copy_folder, edit_json, edit_tensors
from tests.support.families import STATEFUL
from tests.support.mtp import guess_each
from tests.support.oracle import INT8_LIMITS, assert_right, log_softmax, logprobs, random_tokens
from tests.support.running import load, logits, make_threads
from tests.support.stateful_mtp import MTP_REFERENCES

TOKENS = random_tokens(200, 256)
# V4's go past its window. Beyond its indexer's budget, our GLM's MTP layer sees more.
DRAFTED = {"v4": TOKENS, "glm-5.3": TOKENS[:90]}


def run(path, mtp=False):
    return load(open_checkpoint(path, mtp)[0], make_threads())


@pytest.mark.parametrize("family", MTP_REFERENCES)
def test_the_mtp_layer(tmp_path, family):
    reference, tokens = MTP_REFERENCES[family](), DRAFTED[family]
    found = guess_each(run(reference.save(tmp_path), mtp=True), tokens, range(4))
    assert_right(reference.logprobs(tokens), found)
    assert_right(logprobs(reference.main, TOKENS), logits(run(tmp_path), TOKENS))


@pytest.mark.parametrize("family", MTP_REFERENCES)
def test_the_mtp_layer_from_llama_cpps_converter(llama_cpp, tmp_path, family):
    """V4's is a file of its own."""
    folder, tokens = MTP_REFERENCES[family]().save(tmp_path / "a", True), DRAFTED[family]
    path = llama_cpp.convert(folder, tmp_path / "model.gguf")
    if family == "v4":
        llama_cpp.convert(folder, tmp_path / "mtp-model.gguf", "--mtp")
    expected, found = (guess_each(run(each, True), tokens, range(4)) for each in (folder, path))
    assert_right(log_softmax(expected), found, *INT8_LIMITS)


def test_engram_stays_on_disk(tmp_path):
    model = run(v41.save(tmp_path, published=True))
    logits(model, TOKENS)
    assert not [each for each in psutil.Process().memory_maps() if str(tmp_path) in each.path]
    os.truncate(tmp_path / "model.safetensors", 1000)
    with pytest.raises(UserError, match=r"n-gram table in .* cannot be read"):
        model.forward([Span(TOKENS, 0, range(4))])


@pytest.mark.parametrize("family", [*STATEFUL, "v4.1"])
def test_context_shift_is_refused_by_name(models, family):
    with pytest.raises(UserError, match="Drop --context-shift"):
        ContextShift.of(open_checkpoint(models.folder(family))[0].spec, 4096, 0)


@pytest.mark.parametrize(
    ("family", "trades", "cause"),
    [
        ("v4", Trades(experts_per_token=3), "Drop --experts-per-token"),
        ("v4.1", Trades(deferred_experts=1), "Drop --deferred-experts"),
    ],
)
def test_trades_that_cannot_work_are_refused_by_name(models, family, trades, cause):
    with pytest.raises(UserError, match=cause):
        trades.apply(open_checkpoint(models.folder(family))[0])


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt-oss", {"layer_types": ["sliding_attention"] * 4}, "no layer that sees all"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "layer_types must be"),
        ("gpt-oss", {"hidden_size": 128}, "settings make it"),
        ("gpt-oss", {"swiglu_limit": -1}, "swiglu_limit must be"),
        ("v4", {"layer_types": None, "compress_ratios": [0, 4, 7, 4]}, "compress_ratios must be"),
        ("v4", {"compress_rates": {"heavily_compressed_attention": 96}}, "groups of 96"),
        ("v4", {"scoring_func": "sigmoid"}, "scoring_func = 'sigmoid'"),
        ("v4", {"o_groups": 3}, "o_groups must be a divisor of 4"),
        ("v4", {"hc_mult": 8}, "hc_mult must be from 2 to 4"),
        ("v4", {"mlp_layer_types": ["moe"] * 4}, "the tensor blk.0.ffn_gate_tid2eid"),
        ("glm-5.3", {"linear_lower_bound": None}, "linear_lower_bound must be below zero"),
        ("glm-5.3", {"indexer_types": ["full", "shared"] * 2}, "indexer_types must be"),
        ("glm-5.3", {"index_kpool_always_select_tail": False}, "always_select_tail = False"),
        ("glm-5.3", {"qk_rope_head_dim": 64}, "qk_rope_head_dim = 64"),
        ("v4.1", {"kv_source_layer_ids": [1]}, "an indexing layer like layer 3"),
        ("v4.1", {"candidate_source_layer_id": 1}, "candidate_source_layer_id must be"),
        ("v4.1", {"candidate_block_size": 3}, "candidate blocks of 3 rows"),
        ("v4.1", {"index_topk": 600}, "fewer candidates than the 600"),
        ("v4.1", {"engram_layer_ids": [4, 1]}, "engram_layer_ids must be"),
        ("v4.1", {"engram_vocab_size": 200}, "the sums of the heads' primes"),
        ("v4.1", {"engram_compressed_vocab_size": 7}, "the tokenizer's 420"),
    ],
)
def test_settings_that_cannot_run_are_refused(models, tmp_path, family, changes, cause):
    path = copy_folder(models.folder(family), tmp_path) / "config.json"
    text = json.loads(path.read_text()).get("text_config")
    edit_json(path, **{"text_config": text | changes} if text else changes)
    with pytest.raises(UserError, match=cause):
        open_checkpoint(path.parent)


def test_drafters_and_importance_matrices_are_not_taken_for_the_model():
    names = "dspark-a-Q8_0", "eagle3-a-Q8_0", "dflash-a", "imatrix", "a.imatrix", "imatrix_unsloth"
    models = [Path("Q8_0/a-Q8_0.gguf"), Path("a-imatrix-IQ4_XS.gguf")]
    assert first_shards([*models, *(Path(f"{name}.gguf") for name in names)]) == sorted(models)


def test_a_requantized_file(llama_cpp, tmp_path, models):
    """`llama-quantize` rounds even V4's stream weights and position biases."""
    reference = published.publish("v4", models.reference("v4"), tmp_path)
    path = llama_cpp.quantize(
        llama_cpp.convert(tmp_path, tmp_path / "a.gguf"), tmp_path / "b.gguf", "Q8_0"
    )
    assert open_checkpoint(path)[0].tensors["blk.0.hc_attn_fn"].format == "Q8_0"
    assert_right(logprobs(reference, TOKENS), logits(run(path), TOKENS), 0.1, 0.5)


def test_a_route_to_no_expert_is_refused_while_loading(models, tmp_path):
    folder = copy_folder(models.folder("v4"), tmp_path)
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.ffn.gate.tid2eid"][-1].fill_(16))
    with pytest.raises(UserError, match="experts that it lacks"):
        run(folder)
