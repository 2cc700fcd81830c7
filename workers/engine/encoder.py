"""Gets the embeddings that the next chunks need: from memory, from the store, or from the tower."""

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from moeray.kernels import kv
from moeray.workers.engine.batch import Chunk
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Image
from moeray.workers.engine.scheduler import Scheduler
from moeray.workers.engine.store.embeddings import StoredEmbeddings
from moeray.workers.engine.store.restorer import patience_for
from moeray.workers.models.images import Embeddings, SpanEmbeddings, held_tokens
from moeray.workers.models.shortlist import Floats
from moeray.workers.models.step import Capacity

BRIEF_SECONDS = 0.02  # an answer that comes this soon is not worth giving the turn away for
PIXELS_SECONDS = 60
ROUNDED_ROWS = 512  # to bfloat16, in one piece of work

Pixels: TypeAlias = Callable[[str, Image], Future[bytes]]  # by the request's id
T = TypeVar("T")
Work: TypeAlias = Generator[Future[Any] | None, None, T]

log = logging.getLogger(__name__)


class Tower(Protocol):
    most_tokens: int  # of one image

    def identity(self) -> bytes:
        """All that decides its results and that the model's seed leaves out. It may read files."""

    def encode(self, pixels: bytes, width: int, height: int) -> Work[Floats]:
        """Yields after each short piece of work, with anything that the next has to wait for."""


def own_pixels(request_id: str, image: Image) -> Future[bytes]:
    pixels: Future[bytes] = Future()
    pixels.set_result(image.pixels)
    return pixels


@dataclass(eq=False, slots=True)
class Need:
    """An image whose embeddings are not held, and the job that first needed them."""

    key: bytes
    job: Job
    image: Image
    awaited: Future[Any] | None = None  # before `work` has begun, the store's answer
    deadline: float = math.inf
    work: Work[Embeddings] | None = None

    @property
    def waits(self) -> bool:
        unanswered = self.awaited is not None and not self.awaited.done()
        return unanswered and time.monotonic() < self.deadline


class Encoder:
    """The tower works on one image at a time. Embeddings stay until their room is needed."""

    def __init__(
        self,
        tower: Tower,
        pixels: Pixels,
        capacity: Capacity,
        scheduler: Scheduler,
        store: StoredEmbeddings | None,
    ) -> None:
        self.encoded = 0
        self._tower, self._pixels, self._scheduler, self._store = tower, pixels, scheduler, store
        self._ahead = capacity.longest_step  # a shorter step would pay its fixed cost for less
        self._room = held_tokens(tower.most_tokens, capacity.longest_step, capacity.context)
        self._held: OrderedDict[bytes, Embeddings] = OrderedDict()  # longest unused first
        self._needs: dict[bytes, Need] = {}  # the most urgent first

    def placed(self, chunk: Chunk) -> SpanEmbeddings:
        """Its job must not await images."""
        images = chunk.job.images_within(chunk.start, chunk.stop)
        return [(image.start, self._held[key]) for key, image in images]

    def review(self) -> Need | None:
        """Before each turn, mark the jobs that await images. Returns what the tower could do."""
        self._take_lookups()
        wanted = self._wanted()
        missing = {key: own for key, own in wanted.items() if key not in self._held}
        self._make_room(wanted, sum(image.tokens for _, image in missing.values()))
        for need in list(self._needs.values()):
            if need.key not in missing or not need.job.awaits_images:
                self._drop(need)
        known = self._needs
        self._needs = {key: known.get(key) or self._need(key, *missing[key]) for key in missing}
        if self._needs.keys() - known.keys():
            self.wait()
            return self.review()
        if begun := next((need for need in self._needs.values() if need.work), None):
            return None if begun.waits else begun
        return next((need for need in self._needs.values() if not need.awaited), None)

    def advance(self, need: Need) -> str | None:
        """One piece of its work. Returns why its job cannot go on, if so."""
        need.work, need.deadline = need.work or self._encode(need), math.inf
        try:
            need.awaited = next(need.work)
        except StopIteration as end:
            self._keep(need, end.value)
        except Exception as error:
            log.exception("An image could not be encoded")
            self._drop(need)
            why = str(error) or repr(error)
            return f"The image at token {need.image.start} could not be encoded: {why}"
        else:
            wait([need.awaited] if need.awaited else [], BRIEF_SECONDS)
        return None

    def wait(self) -> None:
        """Briefly, for an answer."""
        awaited = [need.awaited for need in self._needs.values() if need.awaited and need.waits]
        wait(awaited, BRIEF_SECONDS, FIRST_COMPLETED)

    def forget(self, job: Job) -> None:
        for need in [need for need in self._needs.values() if need.job is job]:
            self._drop(need)

    def _wanted(self) -> dict[bytes, tuple[Job, Image]]:
        """The images of each job's next step, as far as there is room. Paused steps have theirs."""
        scheduler, paused = self._scheduler, self._scheduler.paused_jobs()
        jobs = [job for job in scheduler.running if job.has_images_left or job.awaits_images]
        for job in jobs:
            if not (job.restoring or job in paused):
                scheduler.reuse(job)
        wanted: dict[bytes, tuple[Job, Image]] = {}
        room = self._room
        for job in sorted(jobs, key=lambda job: (job not in paused, job.work_left)):
            chunk = scheduler.paused_chunk(job)
            stop = chunk.stop if chunk else job.computed + self._ahead
            own = dict(job.images_within(job.computed, stop))
            missing = {key for key in own if key not in self._held}
            if job.restoring:  # it may yet skip the others
                own = {key: image for key, image in own.items() if key not in missing}
            more = {key: (job, image) for key, image in own.items() if key not in wanted}
            tokens = sum(image.tokens for _, image in more.values())
            job.awaits_images = bool(missing) or tokens > room
            if tokens <= room:
                wanted, room = wanted | more, room - tokens
        return wanted

    def _make_room(self, wanted: Iterable[bytes], tokens: int) -> None:
        """For that many more. The `wanted` ones go last, and so never have to."""
        for key in filter(self._held.__contains__, wanted):
            self._held.move_to_end(key)
        excess = tokens and tokens + sum(map(len, self._held.values())) - self._room
        while excess > 0:
            excess -= len(self._held.popitem(last=False)[1])

    def _need(self, key: bytes, job: Job, image: Image) -> Need:
        lookup = self._store.look_up(key) if self._store else None
        return Need(key, job, image, lookup, time.monotonic() + patience_for(job))

    def _take_lookups(self) -> None:
        for need in list(self._needs.values()):
            if need.work or need.waits or not (self._store and (lookup := need.awaited)):
                continue
            need.awaited = None
            if not lookup.done():
                self._store.give_up(lookup)
            elif (embeddings := lookup.result()) is not None:
                self._held[need.key] = embeddings
                self._drop(need)

    def _encode(self, need: Need) -> Work[Embeddings]:
        image, need.deadline = need.image, time.monotonic() + PIXELS_SECONDS
        yield (pixels := self._pixels(need.job.request.id, image))
        if not pixels.done():
            raise TimeoutError("the router did not send its pixels.")
        values = yield from self._tower.encode(pixels.result(), image.width, image.height)
        if len(values) != image.tokens:
            raise ValueError(f"it has {len(values)} tokens, but {image.tokens} placeholders.")
        embeddings = np.empty(values.shape, np.uint16)
        for row in range(0, len(values), ROUNDED_ROWS):
            if not np.isfinite(rows := values[row : row + ROUNDED_ROWS]).all():
                raise ValueError("the tower gave NaN or infinite values. Check the model's files.")
            kv.write_values(rows, embeddings[row : row + ROUNDED_ROWS])
            yield None
        return embeddings

    def _keep(self, need: Need, embeddings: Embeddings) -> None:
        self._held[need.key] = embeddings
        self.encoded += 1
        self._drop(need)
        if self._store:
            self._store.save(need.key, self._held.get)

    def _drop(self, need: Need) -> None:
        del self._needs[need.key]
        if need.work:
            need.work.close()
