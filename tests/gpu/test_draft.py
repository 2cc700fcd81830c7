"""A draft model on the target's first card."""

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.messages import Sampling
from moeray.workers.errors import UserError
from moeray.workers.load import load_drafters
from moeray.workers.planning.planner import make_plan
from tests.gpu.rig import CPUS, load, load_as_served_on, save_tiny, skip_warm_up
from tests.support.oracle import logprobs, random_tokens
from tests.workers.engine.drafts.drafters import eager
from tests.workers.engine.fakes import request_of

pytestmark = pytest.mark.slow


def test_it_takes_its_memory_from_the_first_card(models):
    target, draft = (open_checkpoint(models.folder(family))[0] for family in ("v3", "granite"))

    def plan(gpu_bytes, draft):
        sizes = {"max_context": 512, "kv_tokens": 4096, "hot_experts": 0}
        return make_plan(target, gpu_bytes, draft=draft, available=1 << 40, **sizes)

    [alone], [both] = plan([2 << 30], None).cards, plan([2 << 30], draft).cards
    least = sum(tensor.nbytes for tensor in draft.tensors.values()) + both.draft.pool_bytes
    assert both.used_bytes - alone.used_bytes == both.draft_bytes > least
    assert [bool(card.draft) for card in plan([2 << 30] * 2, draft).cards] == [True, False]
    with pytest.raises(UserError, match=r"draft model.* fits with .*--speculate ngram"):
        plan([alone.used_bytes], draft)


@pytest.mark.usefixtures("few_programs")
def test_its_drafts_are_verified_there(device, tiny, tmp_path, monkeypatch):
    folder, reference = tiny
    draft = open_checkpoint(save_tiny("llama", tmp_path, num_hidden_layers=1)[0])[0]
    plan = make_plan(open_checkpoint(folder)[0], [2 << 30], draft=draft, max_context=512)
    load_as_served_on(device, monkeypatch, skip_warm_up)
    model, _ = load(folder, device)
    prompt = random_tokens(4, 256)
    request = request_of("a", prompt, 3, sampling=Sampling(temperature=0, logprobs=0))
    driver = eager(
        load_drafters(model, draft, plan, ThreadPool(CPUS[:1]), ["cuda:0"])[1], model
    ).run(request)
    tokens, stats = driver.tokens("a"), driver.stepper.stats()
    expected = logprobs(reference, [*prompt, *tokens])[range(3, 6), tokens]
    np.testing.assert_allclose([event.logprob for event in driver.events["a"]], expected, atol=0.1)
    assert stats.drafts == 1
