"""What the host does while a device works, and an engine that gets shortlists from it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.gpu import staging
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Sampling
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.load import load_model
from moeray.workers.models.buffers import Workspace
from moeray.workers.models.rope import RotaryEmbedding
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from moeray.workers.speculation.draft_model import ModelDrafter
from moeray.workers.speculation.mtp import MtpDrafter
from tests.support.mtp import MtpReference
from tests.support.oracle import random_tokens
from tests.support.running import make_threads
from tests.workers.engine import test_guidance as guided
from tests.workers.engine.drafts.drafters import eager
from tests.workers.engine.fakes import Driver, request_of

samplers = guided.samplers


@pytest.fixture
def load(ops, monkeypatch):
    """The CPU's quick kernels. With a `log`, the logits come back as from the device."""
    monkeypatch.setattr("moeray.workers.models.shortlist.SHORTLIST_TOKENS", 64)

    def load(folder, log=None, mtp=False):
        threads = ThreadPool(make_threads().cpus[:1], None, invariant=True)
        plan = Plan(Capacity(12, 256, step_tokens=100))
        model = load_model(open_checkpoint(folder, mtp)[0], plan, threads)

        def shortlist(logits, *rest):
            log.append("launch")
            return ops.shortlist(torch.from_numpy(logits).to(ops.device), *rest)

        def read(tensor):
            if isinstance(tensor, torch.Tensor):
                log.append("read")
                return ops.read(tensor)
            return tensor.copy()

        if log is not None:
            vars(model.ops).update(on_host=False, shortlist=shortlist, read=read)
        return model

    return load


def assert_same(found, wanted):
    def scores(driver):
        events = [event for own in driver.events.values() for event in own]
        return [s for e in events for s in [*e.prompt_scores, (e.logprob or 0, e.top_logprobs)]]

    assert all(found.tokens(id) == wanted.tokens(id) != [] for id in wanted.events)
    for (own, top), (right, right_top) in zip(scores(found), scores(wanted), strict=True):
        assert own == pytest.approx(right, abs=1e-5)
        assert dict(top) == pytest.approx(dict(right_top), abs=1e-5)


@pytest.mark.parametrize("source", ["model", "mtp"])
def test_a_drafted_batch_gives_the_same_events(load, models, source, tmp_path):
    """Granite scales its logits. Each row must be summed at its own request's temperature."""
    mtp, log, draft_log = source == "mtp", [], []
    folder = MtpReference.agreeing("v3").save(tmp_path) if mtp else models.folder("granite")
    settings = [{"temperature": 0}, {"top_k": 5}, {}]
    settings += [{"temperature": t, "top_p": p} for t, p in ((0.4, 0.9), (2, 0.3))]
    requests = [
        request_of(str(at), random_tokens(5 + 30 * at, 256, at), 12, scores_prompt=at == 1)
        for at in range(len(settings))
    ]
    requests = [
        replace(request, sampling=Sampling(logprobs=2, **own))
        for request, own in zip(requests, settings, strict=True)
    ]
    model = load(folder, log, mtp)
    drafter = MtpDrafter(model.mtp) if mtp else ModelDrafter(load(folder, draft_log), 256)
    driver = eager(drafter, model).run(*requests)
    assert_same(driver, Driver(load(folder)).run(*requests))
    stats = driver.stepper.stats()
    assert stats.accepted_tokens and (log + draft_log).count("launch") > stats.steps


def test_a_mask_is_computed_once_and_while_its_step_runs(load, models, samplers, monkeypatch):
    """Also if that step turns out to be void."""
    monkeypatch.setattr("tests.workers.engine.fakes.Sampler", samplers)
    folder, log = models.folder("granite"), []
    request = replace(guided.request("start: /[a-z]{30}/", top_k=3), max_tokens=3)
    model = load(folder, log)
    sampler, driver = samplers(request), Driver(model)

    class Watched:
        def __getattr__(self, name, matcher=sampler._guide._matcher):
            log.extend(["mask"] * (name == "compute_bitmask"))
            return getattr(matcher, name)

    def void_once(*arguments):
        del model.advance
        model.advance(*arguments)
        raise ExpertsUnavailable("late")

    sampler._guide._matcher, model.advance = Watched(), void_once
    driver.stepper.add(Job(request, model.capacity.context), sampler)
    driver.events[request.id] = []
    assert_same(driver.run(), Driver(load(folder)).run(request))
    step = ["launch", "mask", "read"]
    assert log == [*step, "launch", "read", *step, *step]


def test_the_next_steps_inputs_are_prepared_while_one_runs(load, models, monkeypatch):
    """Unless it begins a page."""
    folder, log, cos_sin = models.folder("granite"), [], RotaryEmbedding.cos_sin
    request = request_of("a", random_tokens(62, 256), 5, sampling=Sampling(top_k=3, logprobs=1))
    wanted = Driver(load(folder)).run(request)
    monkeypatch.setattr(RotaryEmbedding, "cos_sin", lambda *a: log.append("rope") or cos_sin(*a))
    assert_same(Driver(load(folder, log)).run(request), wanted)
    step = ["launch", "rope", "read"]
    assert log[log.index("launch") :] == [*step * 3, "rope", *step * 2]


def test_loads_in_a_row_wait_for_nothing(ops, models, monkeypatch):
    """Each copy runs only after the last load. On a GPU, a long kernel holds them back."""
    spec = open_checkpoint(models.folder("v3"))[0].spec
    workspace, [rope] = Workspace(ops, spec, Capacity(8, 512, 64)), spec.mixers[0].ropes()
    steps = [[Span(range(n, 2 * n), 9 * n, range(n % 3, 8), 1), Span([n], 0, [n])] for n in (7, 30)]
    queue, found, copy = [], [], torch.Tensor.copy_

    def work(b):
        own = b.tokens, b.batch.positions, b.batch.page_table[1, :1], b.logit_rows, b.cos_sin[rope]
        found.append([tensor.clone() for tensor in own])

    def enqueue():
        for spans in steps * 3:
            [b] = workspace.load(spans)
            queue.append((work, b)) if ops.device.type == "cpu" else work(b)

    if ops.device.type == "cuda":
        enqueue()  # so that its memory is there
        ops.wait()
        torch.cuda._sleep(2 * 10**9)
        (slept := torch.cuda.Event()).record()
        enqueue()
        assert not slept.query()
    else:
        monkeypatch.setattr(ops, "wait", None)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "copy_", lambda a, b, **_: queue.append((copy, a, b)) or a)
            enqueue()
        for call, *arguments in queue:
            call(*arguments)
    for (first, last), own in zip(steps * 3, found[-6:], strict=True):
        positions, n = np.array([*range(first.start, first.stop), 0]), last.tokens[0]
        wanted = [*first.tokens, n], positions, [n], [n - 1, n]
        for tensor, values in zip(
            own, [*wanted, RotaryEmbedding(rope).cos_sin(positions)], strict=True
        ):
            np.testing.assert_array_equal(tensor.cpu(), values)


def test_the_host_gets_two_marks_ahead_and_never_waits_for_its_latest_copy():
    class Mark:
        at = reached = 0

        def record(self, stream):
            self.at = sent

        def synchronize(self):
            self.reached = self.at

    sent, values, mark = 0, np.zeros(staging.AHEAD_BYTES // 4, np.uint8), Mark()
    memory, ahead = staging.Staging(torch.device("cpu"), mark), []
    for _ in range(20):
        memory.holding(values)
        ahead.append((sent := sent + 1) - mark.reached)
    assert (min(ahead[4:]), max(ahead)) == (5, 8)
