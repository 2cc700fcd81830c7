"""A model whose logits depend on everything in its pages, and the plainest way to run it."""

import threading
import zlib
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue

import numpy as np

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Request, Sampling
from moeray.workers.engine.sampling import Sampler
from moeray.workers.engine.stepper import Stepper
from moeray.workers.models.mixers.grouped import GroupedSpec
from moeray.workers.models.step import Capacity
from moeray.workers.spec import ModelSpec, Rope, Routing

VOCAB = 97
SPEC = ModelSpec(
    architecture="fake",
    vocab_size=VOCAB,
    hidden=1,
    mixers=(GroupedSpec(1, 1, 1, 1, Rope(dims=0, theta=1, adjacent_pairs=False)),),
    dense_layers=0,
    max_context=1 << 20,
    norm_eps=0,
    routing=Routing(experts=1, active=1, scoring="softmax", normalize=False),
)


def kv_rows(tokens):
    """As in a real model, a token's row depends on the tokens before it."""
    tokens = np.array(tokens, np.int64)
    history = np.cumsum((tokens + 1) * np.arange(1, len(tokens) + 1))
    return np.stack([tokens, history], axis=1).astype(np.uint16)


def logits_of(rows):
    return np.random.default_rng(zlib.crc32(rows.tobytes())).standard_normal(VOCAB, np.float32)


class FakeModel:
    spec = SPEC

    def __init__(self, pages=64, context=4096, step_tokens=256, step_spans=8, layers=1):
        """With several layers, each takes a second, so a step pauses after every one."""
        self.spec = replace(self.spec, mixers=self.spec.mixers * layers)
        self.now, self._layers = 0.0, layers
        self.capacity = Capacity(pages, context, step_tokens, step_spans, step_spans)
        self.cache = np.full((pages, PAGE_TOKENS, 2), 7, np.uint16)
        self.steps = []  # each step's (start, count) pairs
        self.after_step = lambda spans, logits: None

    @property
    def computed(self):
        return sum(count for step in self.steps for _, count in step)

    def advance(self, progress, layers):
        if progress.layer == 0 and layers >= self._layers:
            return self.forward(progress.spans)
        self.now += layers * (self._layers > 1)
        progress.layer += layers
        if progress.layer >= self._layers:
            return self.forward(progress.spans)
        for span in progress.spans:
            self.scribble(span)
        return None

    def scribble(self, span):
        """On all that the span may write."""
        for at in range(span.start, span.stop):
            self.cache[span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = 3

    def forward(self, spans):
        self.now += 0.125
        assert len(spans) <= self.capacity.step_spans
        most = max(self.capacity.step_tokens, self.capacity.long_step_tokens * (len(spans) == 1))
        assert sum(len(span.tokens) for span in spans) <= most
        for span in spans:
            before = self._rows(span)[: span.start, 0].tolist()
            rows = kv_rows([*before, *span.tokens])
            for at in range(span.start, len(rows)):
                self.cache[span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = rows[at]
        assert sum(span.logits for span in spans) <= self.capacity.step_logits
        logits = np.stack(
            [
                logits_of(self._rows(span)[: span.start + len(span.tokens) - back])
                for span in spans
                for back in reversed(range(span.logits))
            ]
        )
        self.steps.append([(span.start, len(span.tokens)) for span in spans])
        self.after_step(spans, logits)
        return logits

    def _rows(self, span):
        return self.cache[list(span.pages)].reshape(-1, 2)[: span.start + len(span.tokens)]

    def read_page(self, page):
        return {"kv": self.cache[None, page].copy()}

    def write_page(self, page, arrays):
        self.cache[page] = arrays["kv"][0]


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, length).tolist()


def request_of(id, prompt, max_tokens=4, **fields):
    return Request(id, prompt, **{"sampling": Sampling(seed=1), "max_tokens": max_tokens} | fields)


def expected(request):
    """The request's tokens with no pages, chunks or batch-mates."""
    tokens, sampler = list(request.prompt), Sampler(request)
    for _ in range(request.max_tokens):
        tokens.append(sampler.choose(logits_of(kv_rows(tokens)), len(tokens)))
    return tokens[len(request.prompt) :]


def seed_of(value=b"model"):
    seed = Future()
    seed.set_result(value)
    return seed


class Driver:
    """Runs a Stepper on the test's own thread."""

    def __init__(self, model=None, store=None, seed=None, context_shift=None, **options):
        self.model, self.context_shift = model or FakeModel(), context_shift
        if isinstance(self.model, FakeModel):
            options.setdefault("clock", lambda: self.model.now)
        self.stepper = Stepper(self.model, store, seed or seed_of(), **options)
        self.events = {}

    def add(self, request):
        job = Job(request, self.model.capacity.context, self.context_shift)
        self.stepper.add(job, Sampler(request))
        self.events[request.id] = []
        return job

    def step(self):
        for event in self.stepper.step():
            self.events[event.request_id].append(event)
        self.stepper.save()

    def run(self, *requests):
        for request in requests:
            self.add(request)
        for _ in range(20_000):
            if not self.stepper.busy:
                return self
            self.step()
        raise AssertionError("the requests never ended")

    def overtake(self, long, short):
        """Check that `short` is answered while the first step of `long` is paused, then both."""
        job = self.add(long)
        self.step()
        self.add(short)
        while not self.events[short.id] or not self.last(short.id).finish:
            self.step()
        assert job.computed == 0 and self.tokens(short.id) == expected(short)
        assert self.run().tokens(long.id) == expected(long)

    def check_accounting(self):
        scheduler = self.stepper.scheduler
        pool = scheduler.pool
        held = Counter(page for job in scheduler.running for page in job.pages)
        assert pool.holders == [held[page] for page in range(pool.size)]
        assert pool.free == pool.size - len(held)
        assert not any(job.pages for job in scheduler.waiting)
        for job in scheduler.running:
            full = job.full_pages
            assert [pool.find(key) for key in job.keys[:full]] == list(job.pages[:full])
            assert all(held[page] == 1 for page in job.pages[job.found :])

    def tokens(self, id):
        return [event.token for event in self.events[id] if event.token is not None]

    def last(self, id):
        return self.events[id][-1]

    def answer(self, request):
        """Run one request, check its tokens, and return how many of its prompt were cached."""
        assert self.run(request).tokens(request.id) == expected(request)
        return self.last(request.id).cached_tokens


class Served:
    """Runs an Engine, on its own thread."""

    def __init__(self, model=None, **options):
        self.model = model or FakeModel()
        self.events = SimpleQueue()
        self.engine = Engine(self.model, lambda batch: [*map(self.events.put, batch)], **options)
        self.close = self.engine.close

    def until_finish(self):
        events = [self.events.get(timeout=30)]
        while not events[-1].finish:
            events.append(self.events.get(timeout=30))
        return events

    def ask(self, request):
        self.engine.submit(request)
        return self.until_finish()

    def hold_steps(self):
        """Returns an event set when a step has begun, and one that lets steps end."""
        entered, released = threading.Event(), threading.Event()
        self.model.after_step = lambda *_: (entered.set(), released.wait(30))
        return entered, released
