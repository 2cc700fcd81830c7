"""A small MLA model against transformers, far into its context. `make test-long` goes further."""

import copy
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from moeray.cluster.cache import blockfile
from moeray.cluster.verify.paths import Run, Script
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan
from tests.support.families import FAMILIES, random_model
from tests.support.oracle import assert_right, last_logprobs
from tests.support.running import make_threads
from tests.support.text import save_tokenizer

REPLY = 48
NEEDLES = 16  # the first tokens of the vocabulary
NEEDLE_PAGE = 5


def model_with_needles():
    """One head favours the needles wherever they are, so that a single far page can matter."""
    rope = FAMILIES["v2"]["rope_parameters"]
    model = random_model(
        "v2",
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=163_840,
        rope_parameters=rope | {"factor": 40.0, "original_max_position_embeddings": 4096},
    )
    embedding, layer = model.model.embed_tokens.weight, model.model.layers[0]
    embedding[:, 0], embedding[:, 1], embedding[:NEEDLES, 1] = 4, 0, 4
    layer.input_layernorm.weight[:2] = 1
    queries = layer.self_attn.q_proj.weight.view(2, -1, embedding.shape[1])
    key = layer.self_attn.kv_a_proj_with_mqa.weight
    queries[:, -2:], key[-2:] = 0, 0  # the pair that turns slowest
    queries[0, -2, 0], key[-2, 1] = 2.5, 2.5
    return model


@pytest.fixture(scope="module")
def long(request, tmp_path_factory):
    """The results of a cold run and of the same again, and the folder that they left."""
    length, folder = request.config.getoption("--long-context"), tmp_path_factory.mktemp("long")
    reference, rng = model_with_needles(), np.random.default_rng(0)
    copy.deepcopy(reference).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    tokens = rng.integers(NEEDLES, reference.config.vocab_size, length)
    tokens[NEEDLE_PAGE * PAGE_TOKENS :][:PAGE_TOKENS] = rng.integers(0, NEEDLES, PAGE_TOKENS)
    script = Script.of(tokens, length - REPLY, length)
    # The request takes every page of the pool.
    model = load_model(
        open_checkpoint(folder)[0], Plan(Capacity(pages_for(length), length)), make_threads()
    )
    with Run(model, folder / "cache") as run:
        cold, cached = run.answer(script), run.answer(script)
    return SimpleNamespace(
        model=model,
        script=script,
        reusable=len(script.prompt) // PAGE_TOKENS * PAGE_TOKENS,
        folder=folder / "cache",
        expected=last_logprobs(reference, tokens[:-1].tolist(), REPLY, "update", 2),
        cold=cold,
        cached=cached,
        stats=run.stepper.stats(),
    )


def after_a_restart(long, folder):
    with Run(long.model, folder) as run:
        logits = run.answer(long.script)
    assert run.stepper.stats().restored_tokens == long.reusable
    return logits


def test_cold(long):
    assert_right(long.expected, long.cold)


def test_from_the_pool(long):
    assert (long.stats.cached_tokens, long.stats.restored_tokens) == (long.reusable, 0)
    assert_right(long.expected, long.cached)


def test_after_a_restart(long):
    np.testing.assert_array_equal(after_a_restart(long, long.folder), long.cached)


def test_one_wrong_distant_page_fails(long, tmp_path):
    shutil.copytree(long.folder, tmp_path / "cache")
    children = {blockfile.decode_header(p.read_bytes())[1]: p for p in tmp_path.glob("*/*/*/*")}
    chain = [children[None]]
    for _ in range(NEEDLE_PAGE + 1):
        chain.append(children[bytes.fromhex(chain[-1].name)])
    needles, next_page = (blockfile.decode(path.read_bytes()) for path in chain[-2:])
    chain[-2].write_bytes(b"".join(blockfile.encode(replace(needles, arrays=next_page.arrays))))
    logits = after_a_restart(long, tmp_path / "cache")
    with pytest.raises(AssertionError, match="percentile errors"):
        assert_right(long.expected, logits)
