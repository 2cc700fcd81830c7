"""Embeddings and M-RoPE in the MTP layer, which transformers' vision models do not have."""

import numpy as np
import pytest

from moeray.kernels import kv
from moeray.kernels.cpu import CpuOps
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.messages import Image
from moeray.workers.models.images import Grids
from moeray.workers.models.inputs import Inputs
from moeray.workers.models.step import Capacity, Span
from tests.support.hybrid_mtp import HybridMtpReference
from tests.support.oracle import assert_right, random_tokens
from tests.support.running import load, make_threads
from tests.support.seeing import StandIns
from tests.workers.engine.fakes import request_of
from tests.workers.speculation.test_mtp import drafting

GRIDS = [(3, 4, 9), (50, 7, 5)]


class Tower:
    most_tokens = 64

    def __init__(self, stand_ins):
        self._embeddings = dict(stand_ins.fields["embeddings"])

    def encode(self, pixels, width, height):
        yield
        return kv.read_values(self._embeddings[pixels[0]])


@pytest.mark.parametrize("family", ["qwen3.5", "flash-next"])
def test_its_guesses_follow_the_images(family, tmp_path):
    reference = HybridMtpReference(family)
    checkpoint = open_checkpoint(reference.save(tmp_path), True)[0]
    stand_ins = StandIns(GRIDS, checkpoint.spec.hidden)
    driver = drafting(
        load(checkpoint, make_threads(), Capacity(4, 256, 30)), tower=Tower(stand_ins)
    )
    images = [Image(start, *grid, 1, 1, bytes([start])) for start, *grid in GRIDS]
    driver.run(request := request_of("a", random_tokens(90, 256), 30, images=images))
    tokens = [*request.prompt, *driver.tokens("a")]

    first = {}  # of each draft. The later guesses rest on the layer's own state.
    for [span], logits in driver.guesses:
        first[span.start] = logits[0] if span.tokens[0] == tokens[span.start] else None
    places = [place for place, logits in first.items() if logits is not None]
    main, extra = reference.main.model, reference.extra.model
    with stand_ins.shown_to(main, tokens), stand_ins.shown_to(extra, tokens, 1):
        expected = reference.logprobs(tokens)
    assert len(places) > 8
    assert_right(
        expected[np.array(places) - 1], np.stack([first[place] for place in places]), 0.005, 0.03
    )


def test_inputs_prepared_ahead_have_the_positions_of_their_own_sequence(models):
    spec = open_checkpoint(models.folder("flash-next"))[0].spec

    def angles(grids, expected_after=()):
        inputs = Inputs(CpuOps(make_threads()), spec, Capacity(4, 256))
        for before in expected_after:
            inputs.expect_after([Span([1], 89, [0, 1], grids=before)])
        inputs.write([Span([1], 90, [0, 1], grids=grids)], [0])
        return np.stack(list(inputs.of(1).cos_sin.values())).tolist()

    own, other = Grids(GRIDS), Grids(GRIDS[:1])
    assert angles(own, [own]) == angles(own, [other]) == angles(own) != angles(other)
