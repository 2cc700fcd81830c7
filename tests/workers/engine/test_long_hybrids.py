"""Small models with state in slots against transformers, far into their context."""

import copy

import numpy as np
import pytest

from moeray.cluster.verify.paths import Run, Script
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.models.step import Capacity
from tests.support.families import random_model
from tests.support.oracle import assert_right, last_logprobs, random_tokens
from tests.support.running import load, make_threads
from tests.support.text import save_tokenizer
from tests.workers.engine.test_long_context import REPLY

SMALL = {"num_hidden_layers": 2, "max_position_embeddings": 262_144, "num_attention_heads": 2}
DELTA_NET = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 3}
GROUPED = {"num_key_value_heads": 1}
CHANGES = {
    "qwen3.5": DELTA_NET | GROUPED,
    "flash-next": DELTA_NET | GROUPED | {"ple_layer_ids": [1], "indexer_budget": 2048},
    "gpt-oss": GROUPED,
    "v4": {"compress_ratios": [128, 4], "index_topk": 512},
    "glm-5.3": {
        **{"num_key_value_heads": 2, "linear_num_heads": 1, "index_topk": 2048},
        "layer_types": ["linear_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
    },
}
# The last call with which the last layer fills its cache, and how many of them a chunk makes.
LAST_STORE = {
    "qwen3.5": ("update", 1),
    "gpt-oss": ("update", 2),
    "v4": ("update_compressed_states", 3),
}


@pytest.mark.parametrize("family", CHANGES)
def test_cold_and_after_a_restart(request, tmp_path, family):
    length = request.config.getoption("--long-context")
    reference = random_model(family, **SMALL | CHANGES[family])
    copy.deepcopy(reference).bfloat16().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    script = Script.of(tokens := random_tokens(length, 256), length - REPLY, length)
    model = load(open_checkpoint(tmp_path)[0], make_threads(), Capacity(pages_for(length), length))
    last_store = LAST_STORE.get(family, ("update_compressed_states", 1))
    expected, found = last_logprobs(reference, tokens[:-1], REPLY, *last_store), []
    for _ in range(2):
        with Run(model, tmp_path / "cache") as run:
            found.append(run.answer(script))
    assert run.stepper.stats().restored_tokens >= len(script.prompt) - 2 * PAGE_TOKENS
    assert_right(np.tile(expected, (2, 1)), np.concatenate(found))
