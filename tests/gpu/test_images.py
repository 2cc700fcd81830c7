"""Images on a card. In the decoder's tests, random embeddings stand in for them."""

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import open_tower
from moeray.workers.models.step import Span
from moeray.workers.planning.planner import make_plan
from tests.gpu.rig import CPUS, load, save_tiny
from tests.gpu.test_long_step import TEXT, TOKENS, TWO_CARDS, load_long, prompt
from tests.gpu.test_recurrent import TINY
from tests.gpu.test_stateful import quick  # noqa: F401
from tests.support.oracle import assert_right, logprobs
from tests.support.seeing import StandIns
from tests.support.vision import embeddings, error, picture, reference_embeddings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

LIMITS = 0.008, 0.04  # the usual ones would nearly pass this model without M-RoPE


@pytest.fixture(scope="module")
def flash_next(tmp_path_factory):
    """Its folder, the stand-ins, and the logprobs with them."""
    folder, reference = save_tiny("flash-next", tmp_path_factory.mktemp("flash-next"), **TINY)
    stand_ins = StandIns([(1, 2, 3), (9, 4, 3)], reference.config.hidden_size)
    with stand_ins.shown_to(reference.model, TEXT):
        return folder, stand_ins.fields, logprobs(reference, TEXT)


@pytest.mark.parametrize("settings", [{"gpu_bytes": TWO_CARDS}, {"cpu_layers": 1}], ids=str)
def test_chunks_drafts_and_single_tokens(device, flash_next, settings):
    (folder, images, expected), rows = flash_next, []
    model, _ = load(folder, device, **settings)
    for start, stop in [(0, 18), (18, 20), (20, 21), (21, 23), (23, 24)]:
        own = images if start < 21 else images | {"embeddings": ()}
        span = Span(TEXT[start:stop], start, [0], stop - start, text=TEXT, **own)
        rows.append(model.forward([span]).copy())
    assert_right(expected[:18], rows[0], *LIMITS)
    assert_right(expected[18:24], np.concatenate(rows[1:]), *LIMITS)


def test_a_long_step_whose_chunks_cut_an_image(device, flash_next):
    folder, images, expected = flash_next
    model, _ = load_long(folder, device)
    assert_right(expected[TOKENS - 20 : TOKENS], model.forward([prompt(**images)]), *LIMITS)


def test_the_tower_runs_on_the_first_card(device, models):
    checkpoint = open_checkpoint(models.folder(name := "qwen3.5-vision"))[0]
    plan = make_plan(checkpoint, [2 << 30], available=1 << 40, max_context=512)
    model, _ = load(checkpoint, device)
    tower = open_tower(model, checkpoint, plan, ThreadPool(CPUS[:1]))
    assert tower._tower._ops is model.cards[0].ops
    tower.spec, small = checkpoint.spec.vision, picture(64, 64)
    expected = reference_embeddings(name, models.reference(name), small)
    assert error(embeddings(tower, small), expected) < 0.03
