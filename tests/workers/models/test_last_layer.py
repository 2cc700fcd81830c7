"""Tokens that need no logits leave the last layer once they are in its cache."""

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.models.step import Span
from tests.support.families import HYBRIDS, STATEFUL
from tests.support.oracle import random_tokens
from tests.support.running import load, make_threads

TEXT = random_tokens(192, 256)


def check(checkpoint, overlap=False):
    model = load(checkpoint, ThreadPool(make_threads().cpus, invariant=True), overlap=overlap)

    def after(logits, pages, slot):
        """A prompt's last logits, and those of the next tokens, which read what it cached."""
        prompt = model.forward([Span(TEXT[:190], 0, pages, logits, slot, text=TEXT)])[-1:].copy()
        return prompt, model.forward([Span(TEXT[190:], 190, pages, 2, slot, text=TEXT)]).copy()

    expected = after(190, range(3), 0)
    for logits, first_page in (1, 3), (100, 5):
        np.testing.assert_equal(after(logits, range(first_page, first_page + 3), 1), expected)


@pytest.mark.parametrize("family", ["v3", "glm-5", "v3.2", *HYBRIDS, *STATEFUL, "v4.1"])
def test_it_changes_no_bit(models, family):
    check(open_checkpoint(models.folder(family))[0])


@pytest.mark.parametrize("overlap", [False, True])
def test_nor_with_deferred_experts(models, overlap):
    check(Trades(deferred_experts=1).apply(open_checkpoint(models.folder("granite"))[0]), overlap)


def test_they_do_not_reach_its_experts(models):
    model = load(open_checkpoint(models.folder("granite"))[0], make_threads())
    model.forward([Span(TEXT, 0, range(3), logits=2)])
    tokens = len(TEXT) * (model.spec.layers - 1) + 2
    assert model.counters()["expert_tokens"] == tokens * model.spec.routing.active
