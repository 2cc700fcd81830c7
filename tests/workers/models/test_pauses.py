"""A step that is taken a layer at a time, with other steps in between."""

from dataclasses import replace

import numpy as np
import pytest

from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.models.step import Progress, Span
from tests.support.families import HYBRIDS, STATEFUL
from tests.support.oracle import random_tokens
from tests.support.running import CAPACITY, load, make_threads

PAGES = 6
TEXT, OTHER = (random_tokens(64 * PAGES, 256, seed) for seed in (1, 2))


def in_pieces(model, spans, between):
    progress = Progress(spans)
    while (logits := model.advance(progress, 1)) is None:
        between()
    assert progress.layer == model.spec.main_layers
    return logits.copy()


def check(checkpoint, overlap=False):
    model = load(checkpoint, make_threads(), replace(CAPACITY, pages=2 * PAGES), overlap=overlap)
    model.forward([Span(TEXT[:64], 0, [0], text=TEXT)])
    spans = [Span(TEXT[64:], 64, range(PAGES), logits=8, slot=1, source=0, text=TEXT)]
    other = [Span(OTHER, 0, range(PAGES, 2 * PAGES), slot=2, text=OTHER)]
    whole = model.forward(spans).copy()
    np.testing.assert_array_equal(in_pieces(model, spans, lambda: None), whole)
    np.testing.assert_array_equal(in_pieces(model, spans, lambda: model.forward(other)), whole)


@pytest.mark.parametrize("family", ["v3", "glm-5", *HYBRIDS, *STATEFUL, "v4.1"])
def test_it_changes_no_bit(models, family):
    check(open_checkpoint(models.folder(family))[0])


@pytest.mark.parametrize("overlap", [False, True])
def test_deferred_experts_join_after_the_pause(models, overlap):
    check(Trades(deferred_experts=1).apply(open_checkpoint(models.folder("granite"))[0]), overlap)
