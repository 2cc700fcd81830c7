"""Small models with recurrent layers against transformers, far into their context."""

import copy

import numpy as np
import pytest
import torch

from moeray.cluster.verify.paths import Run, Script
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.models.step import Capacity
from tests.support.families import random_model
from tests.support.oracle import assert_right, random_tokens
from tests.support.running import load, make_threads
from tests.support.text import save_tokenizer
from tests.workers.engine.test_long_context import REPLY, last_logprobs

SMALL = {
    **{"num_hidden_layers": 2, "full_attention_interval": 2, "max_position_embeddings": 262_144},
    **{"num_attention_heads": 2, "num_key_value_heads": 1},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 3},
}
CHANGES = {"qwen3.5": {}, "flash-next": {"ple_layer_ids": [1], "indexer_budget": 2048}}


@pytest.fixture(autouse=True)
def _attend_only_for_the_reply(monkeypatch):
    """Attention is the last layer, so the oracle needs only the keys and values of the prompt."""
    real = torch.nn.functional.scaled_dot_product_attention

    def attend(queries, *others, **options):
        return real(queries, *others, **options) if queries.shape[2] == REPLY else 0 * queries

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)


@pytest.mark.parametrize("family", CHANGES)
def test_cold_and_after_a_restart(request, tmp_path, family):
    length = request.config.getoption("--long-context")
    reference = random_model(family, **SMALL | CHANGES[family])
    copy.deepcopy(reference).bfloat16().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    script = Script.of(tokens := random_tokens(length, 256), length - REPLY, length)
    model = load(open_checkpoint(tmp_path)[0], make_threads(), Capacity(pages_for(length), length))
    expected, found = last_logprobs(reference, tokens[:-1], REPLY), []
    for _ in range(2):
        with Run(model, tmp_path / "cache") as run:
            found.append(run.answer(script))
    assert run.stepper.stats().restored_tokens >= len(script.prompt) - 2 * PAGE_TOKENS
    assert_right(np.tile(expected, (2, 1)), np.concatenate(found))
