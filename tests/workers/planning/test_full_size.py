"""DeepSeek V4-Flash and GLM-5.3-Flash, from their headers before a hole."""

import os

import pytest

from benchmarks.make_flash import FULL_SIZE
from benchmarks.make_model import new_writer, write_header
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.models.pages import page_bytes
from moeray.workers.planning.plan import GB
from moeray.workers.planning.planner import make_plan

# The makers' counts of weights, less GLM's MTP layer, and the bytes of a token's rows and keys.
PUBLISHED = {"v4-flash": (284e9, 6880), "glm-5.3-flash": (313e9, 11_968)}


@pytest.fixture(scope="module", params=FULL_SIZE)
def model(request, tmp_path_factory):
    architecture, settings, vocab, tensors = FULL_SIZE[request.param].header()
    path = tmp_path_factory.mktemp("full") / f"{request.param}.gguf"
    missing = write_header(writer := new_writer(path, architecture, settings, vocab), tensors)
    writer.close()
    os.truncate(path, path.stat().st_size + missing)
    return open_checkpoint(path)[0], *PUBLISHED[request.param]


def test_a_token_takes_little_more_than_the_architecture_needs(model):
    checkpoint, weights, token_bytes = model
    counted = sum(tensor.rows * tensor.columns for tensor in checkpoint.tensors.values())
    assert counted == pytest.approx(weights, rel=0.01)
    assert token_bytes <= page_bytes(checkpoint.spec) / PAGE_TOKENS <= 1.03 * token_bytes


def test_256k_tokens_fit_a_card_of_24_gb(model):
    plan = make_plan(model[0], available=256 * GB, gpu_bytes=[24 * GB], max_context=262_144)
    assert plan.capacity.context == 262_144 and plan.cards[0].spare_bytes >= 0
