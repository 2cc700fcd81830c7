"""A draft model on the target's first card."""

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.messages import Sampling
from moeray.workers.errors import UserError
from moeray.workers.gpu.load import load_gpu_model
from moeray.workers.planning.planner import plan_gpu
from moeray.workers.speculation.draft_model import ModelDrafter
from tests.gpu.rig import CPUS, load, save_tiny
from tests.support.oracle import logprobs, random_tokens
from tests.workers.engine.drafts.drafters import eager
from tests.workers.engine.fakes import request_of

pytestmark = pytest.mark.slow


def test_it_takes_its_memory_from_the_first_card(models):
    target, draft = (open_checkpoint(models.folder(family))[0] for family in ("v3", "granite"))

    def plan(gpu_bytes, draft):
        sizes = {"max_context": 512, "kv_tokens": 4096, "hot_experts": 0}
        return plan_gpu(target, gpu_bytes, draft=draft, available=1 << 40, **sizes)

    [alone], [both] = plan([2 << 30], None).cards, plan([2 << 30], draft).cards
    least = sum(tensor.nbytes for tensor in draft.tensors.values()) + both.draft.pool_bytes
    assert both.used_bytes - alone.used_bytes == both.draft_bytes > least
    assert [bool(card.draft) for card in plan([2 << 30] * 2, draft).cards] == [True, False]
    with pytest.raises(UserError, match=r"draft model.* fits with .*--speculate ngram"):
        plan([alone.used_bytes], draft)


@pytest.mark.usefixtures("few_programs")
def test_its_drafts_are_verified_there(device, tiny, tmp_path):
    folder, reference = tiny
    draft = open_checkpoint(save_tiny("llama", tmp_path, num_hidden_layers=1)[0])[0]
    plan = plan_gpu(open_checkpoint(folder)[0], [2 << 30], draft=draft, max_context=512)
    own, on_card = plan.of_draft(draft.spec), device.type == "cuda"
    small = load_gpu_model(draft, own, [device], ThreadPool(CPUS[:1]), flashinfer=on_card)
    model, _ = load(folder, device)
    prompt = random_tokens(4, 256)
    request = request_of("a", prompt, 3, sampling=Sampling(temperature=0, logprobs=0))
    driver = eager(ModelDrafter(small, model.spec.vocab_size), model).run(request)
    tokens, stats = driver.tokens("a"), driver.stepper.stats()
    expected = logprobs(reference, [*prompt, *tokens])[range(3, 6), tokens]
    np.testing.assert_allclose([event.logprob for event in driver.events["a"]], expected, atol=0.1)
    assert stats.drafts == 1
