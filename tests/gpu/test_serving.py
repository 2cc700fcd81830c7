"""What an attention worker loads for a GPU plan, and an engine on it. No Ray."""

import pytest

from moeray.cluster.planning.config import prepare
from moeray.cluster.settings import Settings
from moeray.kernels.cpu import ThreadPool
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Request, Sampling
from moeray.workers.engine.sampling import Sampler
from moeray.workers.engine.stepper import Stepper
from moeray.workers.load import load_drafters, load_model
from tests.gpu.rig import CPUS, load_as_served_on
from tests.support.oracle import logprobs

pytestmark = pytest.mark.slow

PROMPT, REPLY_TOKENS = [5, 9], 3


def test_a_worker_decodes_with_a_draft_model(device, tiny, few_programs, monkeypatch):
    folder, reference = tiny
    load_as_served_on(device, monkeypatch)
    flags = {"gpu_memory": "4GiB", "hot_experts": 0, "expert_workers": 0, "max_context": 7}
    settings = Settings(model=str(folder), speculate=str(folder), **flags)
    config = prepare(settings, memory=1 << 40, find_gpus=False)
    where = config.plan, ThreadPool(CPUS[:1])
    model = load_model(config.checkpoint, *where, gpus=settings.devices(0))
    stepper = Stepper(
        model, drafters=load_drafters(model, config.draft, *where, settings.devices(0))
    )

    request = Request("", PROMPT, Sampling(temperature=0, logprobs=0), max_tokens=REPLY_TOKENS)
    stepper.add(Job(request, model.capacity.context), Sampler(request))
    events = []
    while stepper.busy:
        events += stepper.step()
    reply = [event.token for event in events]
    expected = logprobs(reference, PROMPT + reply)[len(PROMPT) - 1 :]
    assert len(reply) == REPLY_TOKENS and model.counters()["gpu_streamed_bytes"] == 0
    for event, row in zip(events, expected, strict=False):
        assert event.logprob == pytest.approx(row.max(), abs=0.2)
    _, small = stepper.speculator.sources
    assert stepper.speculator.costs.round_seconds[small] > 0  # the draft model has guessed
