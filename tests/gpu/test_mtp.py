"""The multi-token prediction layer, and steps that verify drafts."""

import numpy as np
import pytest

from moeray.workers.models.step import Span
from tests.gpu.rig import TINY, WHERE_SET, load, logits_in_chunks
from tests.support.mtp import MtpReference, compute, guess, guess_each
from tests.support.oracle import assert_right, logprobs, random_tokens

TWO_CARDS = [2 << 30, 2 << 30]


@pytest.mark.parametrize("family", ["v3", "v3.2", "glm", "glm-flash", "glm-5"])
@pytest.mark.parametrize("placement", [{"hot_experts": 5}, {"gpu_layers": 1}], ids=str)
def test_every_family_is_right(cuda, family, placement, tmp_path):
    reference, tokens = MtpReference(family), random_tokens(150, 256)
    model, _ = load(reference.save(tmp_path), cuda, mtp=True, **placement)
    model.warm_up()
    assert_right(reference.logprobs(tokens)[99:], guess_each(model, tokens, [2, 0, 1], first=100))


def test_it_is_right_on_the_last_of_two_cards(device, tmp_path, few_programs):
    """Its experts are hot or behind the mailbox, its rows are q8, and its page has travelled."""
    reference, tokens = MtpReference("v3", **TINY | WHERE_SET), random_tokens(20, 256)
    settings = {"gpu_bytes": TWO_CARDS, "hot_experts": 3, "kv_dtype": "q8"}
    model, _ = load(reference.save(tmp_path), device, mtp=True, **settings)
    assert [part.held for part in model.parts] == [range(1), range(1, 3)]
    compute(model, Span(tokens[:18], 0, [0]))
    model.write_page(1, model.read_page(0))
    found = [guess(model, tokens[18], 18, [1])]
    compute(model, Span(tokens[18:19], 18, [1]))
    found.append(guess(model, tokens[19], 19, [1]))
    assert_right(reference.logprobs(tokens)[-2:], np.stack(found))


def test_a_draft_is_verified_as_a_batch_of_single_tokens(device, tiny, few_programs, monkeypatch):
    """Only such steps replay a graph."""
    folder, reference = tiny
    (model, _), tokens, steps = load(folder, device), random_tokens(5, 256), []
    ops = model.parts[0].ops
    monkeypatch.setattr(ops, "run", lambda *a, run=ops.run: (steps.append(a[1]), run(*a)))
    assert_right(logprobs(reference, tokens), logits_in_chunks(model, tokens, [2, 3]))
    assert steps == [[(1, 1), (1, 2)], [(1, 3), (1, 4), (1, 5)]]
