"""The engine on a model with fixed state, which refuses any slot that is not its sequence's."""

import os
import random
import time
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.store import DiskStore
from moeray.kernels.ops import PAGE_TOKENS, REWIND_TOKENS
from moeray.workers.engine.slots import most_running
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.models.mixers.delta_net import DeltaNetSpec
from tests.workers.engine.drafts.drafters import Oracle, eager
from tests.workers.engine.fakes import (
    SPEC,
    VOCAB,
    Driver,
    FakeModel,
    expected,
    prompt_of,
    request_of,
)

END = VOCAB - 1  # of a message


class RecurrentModel(FakeModel):
    """A slot maps each position that it could go on from to a hash of the tokens before it."""

    spec = replace(SPEC, mixers=(*SPEC.mixers, DeltaNetSpec(1, 1, 32, 2, 0)))

    def __init__(self, pages=400, context=20_000, step_tokens=1024, slots=24, layers=1):
        super().__init__(pages, context, step_tokens, layers=layers)
        self.capacity = replace(self.capacity, slots=slots)
        self.slots = [{} for _ in range(slots)]
        self.wrong, self.copies = [], 0

    def forward(self, spans):
        written = [s for span in spans for s in (span.slot, *(s for _, s in span.snapshots))]
        if len(set(written)) < len(written) or set(written) & {span.source for span in spans}:
            self.wrong.append(spans)
        for span in spans:
            if span.source is not None:
                self.slots[span.slot] = self.slots[span.source]
                self.copies += 1
            text = np.array([*span.text[: span.start], *span.tokens], np.uint8)
            if span.start and self.slots[span.slot].get(span.start) != digest(text[: span.start]):
                self.wrong.append(span)
            first = span.start if len(span.tokens) <= REWIND_TOKENS else span.stop
            self.slots[span.slot] = {at: digest(text[:at]) for at in range(first, span.stop + 1)}
            for at, slot in span.snapshots:
                self.slots[slot] = {at: digest(text[:at])}
        return super().forward(spans)

    def scribble(self, span):
        super().scribble(span)
        for slot in (span.slot, *(slot for _, slot in span.snapshots)):
            self.slots[slot] = {}

    def read_snapshot(self, slot):
        [pair] = self.slots[slot].items()
        return np.array([*pair, *[0] * 2000], np.float32)

    def write_snapshot(self, slot, values):
        self.slots[slot] = {int(values[0]): int(values[1])}


def digest(tokens):
    return zlib.crc32(tokens.tobytes()) >> 8  # exact in float32


def text(length, seed):
    return [token % END for token in prompt_of(length, seed)]


class Server(Driver):
    def __init__(self, folder=None, size=1 << 40, **options):
        super().__init__(RecurrentModel(**options), folder and DiskStore(folder, size))
        self.asked = 0

    def ask(self, prompt, max_tokens=4, **fields):
        """Returns the reply, and how many tokens of the prompt were computed."""
        self.asked += 1
        request, before = (
            request_of(str(self.asked), prompt, max_tokens, **fields),
            self.model.computed,
        )
        self.run(request)
        reply, cached = self.tokens(request.id), self.last(request.id).cached_tokens
        assert reply == expected(request)[: len(reply)] and not self.model.wrong
        assert self.model.computed - before == len(prompt) - cached + max(len(reply) - 1, 0)
        self.flush()
        return reply, len(prompt) - cached

    def flush(self):
        self.stepper.save()
        while self.stepper.stats().unsaved_pages:
            time.sleep(0.001)
            self.stepper.save()


def check_slots(driver):
    slots = driver.stepper.scheduler.slots
    held = Counter(holding.slot for holding in slots._held.values())
    held += Counter(holding.latest.slot for holding in slots._held.values() if holding.latest)
    for job, loan in slots.loans.items():
        held += Counter({loan.slot, *loan.snapshots.values()} - {slots._held[job].slot})
    assert slots.pool.holders == [held[slot] for slot in range(slots.pool.size)]
    assert not driver.model.wrong


@pytest.fixture(params=["same worker", "restarted", "no folder"])
def server(request, tmp_path):
    """Gives the server for the next request."""
    first = Server(None if request.param == "no folder" else tmp_path)
    return lambda: Server(tmp_path) if request.param == "restarted" else first


@pytest.mark.parametrize("rewrites", [False, True])
def test_a_follow_up_turn_repeats_at_most_256_tokens(server, rewrites):
    rng, history, opening = random.Random(0), text(150, 0), text(7, 1)
    known = 0
    for turn in range(12):
        prompt = [*history, *opening]
        reply, computed = server().ask(prompt, rng.choice([1, 30, 100, 190, 500]))
        assert computed <= len(prompt) - known + 256
        history = [*history, *opening[:3], *text(20, turn)] if rewrites else [*prompt, *reply]
        known = len(prompt) - 4 if rewrites else len(history)
        history += text(rng.choice([1, 20, 700]), 100 + turn)


@pytest.mark.parametrize("kept", [255, 500, 717])
def test_a_reply_may_come_back_changed_anywhere(server, kept):
    reply, _ = server().ask(prompt := text(500, 0), 720)
    assert server().ask([*prompt, *reply[:kept], END], 1)[1] <= 1 + 256


def test_a_long_reply_does_not_push_its_prompts_snapshot_out_of_memory():
    server, prompt = Server(slots=6), text(500, 0)
    server.ask(prompt, 1500)
    assert server.ask([*prompt, END], 1)[1] <= PAGE_TOKENS


def test_streams_keep_their_snapshots_while_prompts_have_the_spare_slots(tmp_path):
    server = Server(tmp_path, pages=2000, step_tokens=512, slots=18)
    streams = [server.add(request_of(f"s{n}", text(300 + n % 2, n), 260)) for n in range(7)]
    prompt = None
    while any(job.length < 560 for job in streams):
        if not (prompt and prompt.running):
            seed = 10 + len(server.model.steps)
            prompt = server.add(request_of(f"p{seed}", text(6000, seed), 1))
        server.step()
        server.flush()
        check_slots(server)
    for job in streams:
        assert Server(tmp_path).ask([*job.tokens, END], 1)[1] <= 3 * PAGE_TOKENS


def test_a_full_cache_keeps_what_the_next_user_turn_needs(tmp_path):
    """A run of tool calls ends in a long reply. The template then drops every thought."""
    server, history = Server(tmp_path, 2 * 14 * 8200), text(1500, 0)
    for call in range(30):
        reply, _ = server.ask(history, 100, first_thought=1400)
        history = [*history, *reply, *text(100, call)]
    server.ask(history, 1500, first_thought=1400)
    kept = snapshots_in(tmp_path)
    assert len(kept) <= 14 and {1400 // 64 * 64, (len(history) - 16) // 64 * 64} <= kept.keys()


def test_an_edit_anywhere_repeats_at_most_2048(tmp_path):
    prompt = text(9000, 0)
    Server(tmp_path).ask(prompt)
    for edit in (100, 2047, 2048, 4000, 6143, 8990):
        _, computed = Server(tmp_path).ask([*prompt[:edit], END], 1)
        assert computed <= 2048


def test_snapshots_follow_messages(tmp_path):
    messages = [[*text(size, size), END] for size in (700, 900, 500, 1200, 1500, 300)]
    Server(tmp_path).ask([token for message in messages for token in message], stop_tokens=[END])
    for kept in (1, 3, 4):
        prompt = [token for message in messages[:kept] for token in message]
        assert Server(tmp_path).ask([*prompt, *text(10, 1)], 1)[1] <= PAGE_TOKENS + 10


def test_thoughts_that_a_template_drops_part_at_a_snapshot(server):
    prompt = text(3000, 0)
    server().ask(prompt, first_thought=1500)
    assert server().ask([*prompt[:1500], *text(10, 1)])[1] <= PAGE_TOKENS + 10


def test_that_snapshot_counts_as_used_while_the_thoughts_stay(tmp_path):
    Server(tmp_path).ask(prompt := text(3000, 0), first_thought=1500)
    os.utime(path := snapshots_in(tmp_path)[1472], (1, 1))
    Server(tmp_path).ask([*prompt, *text(10, 1)], first_thought=1500)
    assert path.stat().st_mtime > 1


def test_where_two_prompts_parted_a_third_goes_on(server):
    system = text(1500, 0)
    first, second, third = ([*system, *text(400, seed)] for seed in (1, 2, 3))
    server().ask(first)
    assert (own := server()).ask(second)[1] == 1900
    assert own.stepper.stats().unresumable_tokens == 1500 // 64 * 64
    assert server().ask(third)[1] <= 400 + PAGE_TOKENS


@pytest.mark.parametrize("own", [0, 400])
def test_requests_that_arrive_together_compute_what_they_share_once(own):
    server, shared = Server(), text(5000, 0)
    requests = [request_of(str(seed), [*shared, *text(own, seed)]) for seed in range(4)]
    server.run(*requests)
    assert all(server.tokens(request.id) == expected(request) for request in requests)
    assert server.model.computed <= 5000 + 4 * (own + PAGE_TOKENS + 4)
    check_slots(server)


@pytest.mark.parametrize(("fate", "most"), [("dropped", PAGE_TOKENS), ("killed", 2048)])
@pytest.mark.parametrize(("length", "steps"), [(9000, 7), (300, 2500)], ids=["prompt", "reply"])
def test_what_an_interrupted_request_loses(tmp_path, fate, most, length, steps):
    server = Server(tmp_path)
    job = server.add(request_of("a", text(length, 0), 5000))
    while len(server.model.steps) < steps:
        server.step()
    tokens = job.tokens[: job.computed + 1].tolist()
    if fate == "dropped":
        server.stepper.cancel(job)
    server.flush()
    assert Server(tmp_path).ask(tokens, 1)[1] <= most


def test_drafts_copy_no_state():
    request = request_of("a", text(100, 0), 400)
    texts = {"a": [*request.prompt, *expected(request)]}
    driver = eager(Oracle(texts), RecurrentModel()).run(request)
    assert driver.tokens("a") == expected(request) and driver.stepper.stats().accepted_tokens > 100
    assert driver.model.copies == 0
    check_slots(driver)


def snapshots_in(folder):
    blocks = {path: blockfile.decode(path.read_bytes()) for path in folder.glob("blocks-1/*/*")}
    return {
        int(b.arrays["snapshot"][0]): path for path, b in blocks.items() if "snapshot" in b.arrays
    }


@pytest.mark.parametrize("damaged", ["snapshot", "page"])
def test_damage_costs_one_interval(tmp_path, damaged):
    prompt = text(5000, 0)
    Server(tmp_path).ask(prompt, 1)
    path = (snapshots := snapshots_in(tmp_path))[max(snapshots)]
    if damaged == "page":
        page = blockfile.decode(path.read_bytes()).parent.hex()
        path = path.parents[1] / page[:2] / page
    path.write_bytes(path.read_bytes()[:-1])
    assert Server(tmp_path).ask(prompt, 1)[1] == 5000 - 4096
    assert Server(tmp_path).ask(prompt, 1)[1] < 2 * PAGE_TOKENS


def test_warming_stores_the_snapshot_before_the_opening_whatever_else_is_there(tmp_path):
    server, prompt = Server(tmp_path), text(1030, 0)
    server.ask([*prompt, *text(20, 1)])
    server.ask(prompt, 0)
    assert 960 in snapshots_in(tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_requests_faults_and_shortages(tmp_path, seed):
    rng, texts = random.Random(seed), {}
    slots = rng.choice([4, 6, 12])
    model = RecurrentModel(
        rng.choice([24, 60]), 1500, rng.choice([40, 300, 1024]), slots, layers=1 + seed % 3
    )
    store = DiskStore(tmp_path, rng.choice([30_000, 1 << 40])) if seed % 4 else None
    driver, jobs = eager(Oracle(texts), model, store), []

    def sometimes_fail(*_):
        if rng.random() < 0.1:
            raise ExpertsUnavailable("down")

    model.after_step = sometimes_fail
    while len(jobs) < 30 or driver.stepper.busy:
        if len(jobs) < 30 and rng.random() < 0.1:
            base = rng.choice([*texts.values()] or [[]])[: rng.randrange(1100)]
            prompt = [*base, *text(rng.choice([1, 17, 300]), rng.randrange(3))]
            request = request_of(str(len(jobs)), prompt, rng.choice([1, 20, 90]))
            texts[request.id] = [*prompt, *expected(request)]
            jobs.append(driver.add(request))
        if jobs and rng.random() < 0.02:
            driver.stepper.cancel(rng.choice(jobs))
        driver.step()
        driver.check_accounting()
        check_slots(driver)
        assert len(driver.stepper.scheduler.running) <= most_running(slots)
    for job in jobs:
        request = job.request
        tokens = driver.tokens(request.id)
        assert tokens == texts[request.id][len(request.prompt) :][: len(tokens)]
    stats = driver.stepper.stats()
    assert stats.cached_tokens and stats.voided_steps and not stats.store_errors
    assert not any(event.error for events in driver.events.values() for event in events)
