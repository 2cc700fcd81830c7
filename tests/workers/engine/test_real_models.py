"""The engine on the native kernels, against transformers."""

from contextlib import closing

import numpy as np
import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.cluster.verify import paths
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.messages import Sampling
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan
from tests.support.edits import copy_folder, edit_json, edit_tensors
from tests.support.oracle import assert_right, logprobs, random_tokens
from tests.support.running import make_threads
from tests.workers.engine.fakes import Served, request_of, seed_of


@pytest.fixture(scope="module", params=["v3", "granite"])
def case(request, models):
    reference = models.reference(request.param)
    script = paths.script_at(random_tokens(400, reference.config.vocab_size), depth=300)
    checkpoint, _ = open_checkpoint(models.folder(request.param))
    model = load_model(checkpoint, Plan(paths.capacity_for(script)), make_threads())
    expected = logprobs(reference, [*script.prompt, *script.reply])[len(script.prompt) - 1 : -1]
    return model, script, expected


@pytest.mark.parametrize("path", paths.ENGINE_PATHS)
def test_every_path_agrees_with_the_plain_one_and_with_transformers(case, path):
    model, script, expected = case
    plain, logits = paths.plain(model, script), path(model, script)
    assert_right(expected, logits)
    assert_right(plain - np.logaddexp.reduce(plain, axis=1, keepdims=True), logits)


def test_restored_pages_give_the_very_logits_of_those_in_the_pool(case):
    model, script, _ = case
    np.testing.assert_array_equal(paths.restored(model, script), paths.cached(model, script))


@pytest.mark.parametrize("quantize", [None, "q8"])
@pytest.mark.parametrize("family", ["v3", "granite"])
def test_an_overflow_fails_its_own_request_and_is_not_cached(models, tmp_path, family, quantize):
    def spoil(tensors):
        if "lm_head.weight" not in tensors:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.embed_tokens.weight"][7, 3] = float("inf")

    folder = copy_folder(models.folder(family), tmp_path)
    edit_tensors(folder, spoil)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    model = load_model(open_checkpoint(folder)[0], Plan(Capacity(4, 256), quantize), make_threads())
    good = request_of("good", range(10, 40), 8, sampling=Sampling(temperature=0, logprobs=3))
    store = DiskStore(tmp_path / "cache")
    with closing(Served(model, store=store, seed=seed_of())) as served:
        before = served.ask(good)
        (failure,) = served.ask(request_of("bad", [*range(10, 50), 7, *range(10, 170)]))
        assert (failure.finish, "NaN" in failure.error) == ("error", True)
        assert served.ask(good) == before
    assert before[-1].finish == "length"
    assert store.stats().blocks == 0
