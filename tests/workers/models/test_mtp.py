"""The multi-token prediction layer, against the published equations."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_layers import MtpModel

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.models.pages import page_bytes
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from tests.support import running
from tests.support.mtp import MtpReference, compute, guess, guess_each
from tests.support.oracle import assert_right, random_tokens
from tests.support.running import make_threads

FAMILIES = "v3", "v3.2", "glm", "glm-flash", "glm-5"
TOKENS = random_tokens(150, 256)  # beyond YaRN's original length, and the indexers' choice
PAGES = [2, 0, 1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family, **changes):
        reference = MtpReference(family, moe_intermediate_size=64, **changes)
        return reference, reference.save(tmp_path_factory.mktemp("mtp"))

    return save


def load(path, kv_dtype="bf16", invariant=False, **options):
    capacity = Capacity(6, 192, step_tokens=192, step_logits=192, kv_dtype=kv_dtype)
    threads = ThreadPool(make_threads().cpus, None, invariant)
    return running.load(open_checkpoint(path, mtp=True)[0], threads, capacity, **options)


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_its_logits_are_those_of_the_equations(saved, tmp_path, family, container):
    reference, folder = saved(family)
    model = load(folder if container == "safetensors" else reference.gguf(tmp_path / "m.gguf"))
    expected = reference.logprobs(TOKENS)
    assert_right(expected[:6], guess_each(model, TOKENS[:7], PAGES))  # a row too many shows here
    assert_right(expected[119:], guess_each(model, TOKENS, PAGES, first=120))


@pytest.mark.parametrize("family", ["v3", "glm"])
def test_the_equations_are_what_transformers_makes_of_the_files(saved, family):
    reference, folder = saved(family)
    main = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    main._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{reference.layers}.*"]
    layer, tokens = MtpModel.from_pretrained(main), torch.tensor([TOKENS])
    with torch.inference_mode():
        states = main.model(tokens[:, :-1]).last_hidden_state
        positions = torch.arange(1, len(TOKENS))[None]
        states = layer.forward_layer(0, states, positions, None, tokens[:, 1:])
        found = main.lm_head(states)[0].log_softmax(-1)
    np.testing.assert_allclose(found, reference.logprobs(TOKENS), atol=2e-3)


@pytest.mark.parametrize(("family", "kv_dtype"), [("v3", "bf16"), ("glm", "q8"), ("glm-5", "bf16")])
def test_a_draft_goes_on_from_the_layers_own_state(saved, family, kv_dtype):
    """Two sequences at once, after a prompt in chunks. One draft crosses into a new page."""
    # With every expert, since a choice that rounding flips would stay in all the later states.
    reference, folder = saved(family, num_experts_per_tok=16, n_group=1, topk_group=1)
    model, draft = load(folder, kv_dtype, overlap=True), random_tokens(8, 256, seed=1)
    prompts, pages = (TOKENS[:125], TOKENS[:4:-30]), (PAGES, [3])
    compute(model, Span(prompts[0][:1], 0, PAGES))
    compute(model, Span(prompts[0][1:90], 1, PAGES))
    compute(model, Span(prompts[1][:-1], 0, [3]), Span(prompts[0][90:-1], 90, PAGES))
    spans = [Span(p[-1:], len(p) - 1, own) for p, own in zip(prompts, pages, strict=True)]
    states, found = np.stack([model.mtp.hidden_before(s.start, s.pages) for s in spans]), []
    for token in [*draft, 0]:
        logits, states = model.mtp.guess(spans, states)
        found.append(logits.copy())
        spans = [Span([token], span.stop, span.pages) for span in spans]
    for prompt, rows in zip(prompts, np.stack(found, axis=1), strict=True):
        assert_right(reference.logprobs(prompt, draft)[-len(rows) :], rows)


@pytest.mark.parametrize(("family", "kv_dtype"), [("v3.2", "bf16"), ("glm", "q8")])
def test_a_page_depends_only_on_its_tokens_and_is_all_that_a_draft_needs(saved, family, kv_dtype):
    _, folder = saved(family)
    drafted, plain, restored = (load(folder, kv_dtype, invariant=True) for _ in range(3))
    compute(plain, Span(TOKENS[:128], 0, PAGES))
    guess_each(drafted, TOKENS[:61], PAGES)
    drafted.forward([Span([*TOKENS[60:62], 1, 2, 3, 4], 60, PAGES, logits=6)])
    drafted.mtp.follow([Span(TOKENS[60:62], 60, PAGES)], [0])  # the others are rejected
    compute(drafted, Span([*TOKENS[62:128], 7, 7], 62, PAGES))
    guess(drafted, 9, 130, PAGES)
    for place, page in enumerate(PAGES[:2]):
        arrays = drafted.read_page(page)
        np.testing.assert_equal(arrays, plain.read_page(page))
        assert sum(a.nbytes for a in arrays.values()) == page_bytes(plain.spec, kv_dtype)
        restored.write_page(3 + place, arrays)
    np.testing.assert_array_equal(guess(restored, 5, 128, [3, 4, 5]), guess(plain, 5, 128, PAGES))


@pytest.mark.parametrize("deferred", [0, 2])
def test_the_models_own_logits_do_not_change(saved, deferred):
    _, folder = saved("glm-5")
    found = []
    for mtp in (False, True):
        checkpoint, _ = open_checkpoint(folder, mtp)
        routing = replace(checkpoint.spec.routing, deferred=deferred)
        checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, routing=routing))
        model = load_model(checkpoint, Plan(Capacity(3, 192)), make_threads())
        found.append(model.forward([Span(TOKENS, 0, PAGES, logits=64)]))
    np.testing.assert_array_equal(*found)
