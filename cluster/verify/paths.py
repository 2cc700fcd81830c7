"""Ways to compute the same logits: plainly, and through each of the engine's shortcuts."""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from moeray.cluster.cache.store import DiskStore
from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.engine.drafts.costs import FreeCosts
from moeray.workers.engine.drafts.drafter import Drafter, Guess, Kept
from moeray.workers.engine.excerpt import ROUNDING
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Request
from moeray.workers.engine.sampling import Floats, Sampler
from moeray.workers.engine.stepper import Stepper
from moeray.workers.models.shortlist import Row, Shortlist, whole
from moeray.workers.models.step import Capacity, Model, Span

REPLY_TOKENS = 32
ODD_CHUNK = 100
MISS_EVERY = 5
NEIGHBOURS = 3
NEIGHBOUR_PROMPT = PAGE_TOKENS - 4
NEIGHBOUR_TOKENS = 2 * PAGE_TOKENS + 12
FLUSH_SECONDS = 600


class PathFailed(Exception):
    """It gave no logits, or did not take the shortcut that it is named for."""


@dataclass(frozen=True)
class Script:
    """The reply is dictated, so that one different token cannot send two runs apart."""

    prompt: Sequence[int]
    reply: Sequence[int]

    @classmethod
    def of(cls, tokens: Sequence[int], prompt: int, total: int) -> "Script":
        repeated = np.resize(tokens, total).tolist()
        return cls(repeated[:prompt], repeated[prompt:])

    @property
    def pages(self) -> int:
        return pages_for(len(self.prompt) + len(self.reply))


def context_for(depth: int) -> int:
    return (max(2, pages_for(depth)) + 1) * PAGE_TOKENS


def script_at(tokens: Sequence[int], depth: int) -> Script:
    """Half of the reply lies on each side of the first page boundary from `depth` on."""
    prompt = context_for(depth) - PAGE_TOKENS - REPLY_TOKENS // 2
    return Script.of(tokens, prompt, prompt + REPLY_TOKENS)


def capacity_for(script: Script, kv_dtype: KvDtype = "bf16") -> Capacity:
    pages = script.pages + NEIGHBOURS * pages_for(NEIGHBOUR_TOKENS)
    return Capacity(pages, script.pages * PAGE_TOKENS, kv_dtype=kv_dtype)


def plain(model: Model, script: Script) -> Floats:
    """No engine: one sequence, in the pool's first pages. [reply tokens, vocabulary]."""
    tokens, prompt = [*script.prompt, *script.reply], len(script.prompt)
    starts = [*range(0, prompt, model.capacity.step_tokens), *range(prompt, len(tokens))]
    rows = []
    for start, stop in pairwise(starts):
        logits = model.forward(
            [Span(tokens[start:stop], start, range(pages_for(stop)), text=tokens)]
        )
        if stop >= prompt:
            rows.append(logits[0].copy())
    return np.stack(rows)


def chunked(model: Model, script: Script) -> Floats:
    return Run(model, step_tokens=ODD_CHUNK).answer(script)


def batched(model: Model, script: Script) -> Floats:
    """Others join when the reply begins, so it shares steps with their prompts and replies."""
    run = Run(model)
    dictation = run.add(script)
    run.until(lambda: bool(dictation.rows))
    for index in range(NEIGHBOURS):
        neighbour = run.add(_neighbour(script, index))
    logits = run.finish(dictation)
    _require(bool(neighbour.rows), "the pool has no room for other requests")
    return logits


def cached(model: Model, script: Script) -> Floats:
    run = Run(model)
    run.answer(_first_token(script))
    logits = run.answer(script)
    _require(run.stepper.stats().cached_tokens == _reusable(script), "pages were not reused")
    return logits


def restored(model: Model, script: Script) -> Floats:
    with tempfile.TemporaryDirectory() as folder:
        with Run(model, Path(folder)) as run:
            run.answer(_first_token(script))
        with Run(model, Path(folder)) as run:
            logits = run.answer(script)
    _require(
        run.stepper.stats().restored_tokens == _reusable(script),
        f"blocks were not restored from {tempfile.gettempdir()}",
    )
    return logits


def preempted(model: Model, script: Script) -> Floats:
    """An older request grows until it has taken this one's last pages."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(model, Path(folder), pages=script.pages + 1) as run,
    ):
        run.add(_neighbour(script, 0))
        logits = run.answer(script)
    _require(run.stepper.stats().preemptions > 0, "nothing was preempted")
    return logits


def drafted(model: Model, script: Script) -> Floats:
    run = Run(model, drafters=[Fallible(script, model.spec.vocab_size)])
    logits, stats = run.answer(script), run.stepper.stats()
    _require(0 < stats.accepted_tokens < stats.draft_tokens, "no draft was partly accepted")
    return logits


ENGINE_PATHS = (chunked, batched, cached, restored, preempted, drafted)


def _first_token(script: Script) -> Script:
    return replace(script, reply=script.reply[:1])


def _neighbour(script: Script, index: int) -> Script:
    return Script.of(script.prompt[1 + index :], NEIGHBOUR_PROMPT, NEIGHBOUR_TOKENS)


def _reusable(script: Script) -> int:
    return (len(script.prompt) - 1) // PAGE_TOKENS * PAGE_TOKENS


def _is_of_its_row(row: Shortlist) -> bool:
    others = np.delete(row.whole, row.ids).astype(np.float64) - row.floor
    return (
        np.array_equal(row.logits, row.whole[row.ids])
        and bool(np.all(others <= 0))
        and abs(np.exp(others).sum() - row.rest) <= ROUNDING * (row.rest + len(row.ids))
    )


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise PathFailed(otherwise)


class Dictation(Sampler):
    """Chooses the script's tokens, and keeps the logits."""

    def __init__(self, script: Script) -> None:
        super().__init__(Request("", script.prompt))
        self.script = script
        self.rows: list[Floats] = []

    def choose(self, row: Row, position: int) -> int:
        if isinstance(row, Shortlist):
            _require(_is_of_its_row(row), "a shortlist differs from its row of logits")
        self.rows.append(whole(row).copy())
        return self.script.reply[position - len(self.script.prompt)]


class Fallible:
    """A `Drafter` that knows the script, and gets some positions wrong."""

    def __init__(self, script: Script, vocab_size: int) -> None:
        self._tokens, self._vocab_size = [*script.prompt, *script.reply], vocab_size

    def follow(self, kept: Sequence[Kept], seconds: float) -> None:
        pass

    def extend(self, drafts: Mapping[Job, Sequence[int]]) -> dict[Job, Guess]:
        return {job: self._guess(job.length + len(draft)) for job, draft in drafts.items()}

    def forget(self, job: Job) -> None:
        pass

    def _guess(self, position: int) -> Guess:
        wrong = position % MISS_EVERY == 0
        return Guess((self._tokens[position] + wrong) % self._vocab_size, grade=0)


class Run:
    """A new engine on a wiped pool, so that what an earlier one left can hide no fault."""

    def __init__(
        self,
        model: Model,
        folder: Path | None = None,
        drafters: Sequence[Drafter] = (),
        recovery: float = 0,
        **limits: Any,
    ) -> None:
        blank = {name: np.zeros_like(array) for name, array in model.read_page(0).items()}
        for page in range(model.capacity.pages):
            model.write_page(page, blank)
        for slot in range(model.capacity.slots) if model.spec.has_sequence_state else ():
            model.write_snapshot(slot, np.zeros_like(model.read_snapshot(slot)))
        seed: Future[bytes] = Future()
        seed.set_result(b"verify")
        self._model = Narrowed(model, replace(model.capacity, **limits))
        store = DiskStore(folder, sys.maxsize) if folder else None
        # Its clock stands still, so that the machine's speed does not decide which path is taken.
        self.stepper = Stepper(
            self._model, store, seed, None, recovery, drafters, clock=lambda: 0.0
        )
        if self.stepper.speculator:
            self.stepper.speculator.costs = FreeCosts()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.stepper.close(time.monotonic() + FLUSH_SECONDS)

    def add(self, script: Script) -> Dictation:
        request, dictation = (
            Request("", script.prompt, max_tokens=len(script.reply)),
            Dictation(script),
        )
        self.stepper.add(Job(request, self._model.capacity.context), dictation)
        return dictation

    def until(self, done: Callable[[], bool]) -> None:
        while not done():
            for event in self.stepper.step():
                _require(not event.error, str(event.error))
            self.stepper.save()

    def finish(self, dictation: Dictation) -> Floats:
        self.until(lambda: len(dictation.rows) == len(dictation.script.reply))
        return np.stack(dictation.rows)

    def answer(self, script: Script) -> Floats:
        return self.finish(self.add(script))


class Narrowed:
    """A `Model` that offers less than its capacity."""

    def __init__(self, model: Model, capacity: Capacity) -> None:
        self.capacity, self._model = capacity, model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
