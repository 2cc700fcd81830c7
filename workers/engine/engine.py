"""The engine's thread, and the face it shows to others."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.context_shift import ContextShift, longest_request
from moeray.workers.engine.drafts.drafter import Drafter
from moeray.workers.engine.encoder import Pixels, Tower, own_pixels
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Event, Finish, QueueFull, Request, Stats
from moeray.workers.engine.pace import Pace
from moeray.workers.engine.sampling import Sampler
from moeray.workers.engine.stepper import RECOVERY_SECONDS, Stepper, call_hook
from moeray.workers.engine.store.blocks import BlockStore
from moeray.workers.errors import UserError
from moeray.workers.models.step import Model

IDLE_SECONDS = 1.0
SAVING_SECONDS = 0.05  # how often an idle engine looks in on its writes

log = logging.getLogger(__name__)


class Engine:
    """Serves requests on a thread of its own. Any thread may call its methods.

    The engine's thread calls the hooks: `emit` with each step's events, `refresh` about once a
    second between steps, and `reconnect` from a step that lost its experts until it stops raising
    ExpertsUnavailable. Requests wait `recovery` seconds for that, from the last ExpertsLoading.
    It asks for an image's `pixels` only if it has to encode them.
    """

    def __init__(
        self,
        model: Model,
        emit: Callable[[list[Event]], None],
        *,
        store: BlockStore | None = None,
        seed: Future[bytes] | None = None,
        samplers: Callable[[Request], Sampler] = Sampler,
        max_requests: int = 256,
        context_shift: int | None = None,
        reconnect: Callable[[], None] | None = None,
        refresh: Callable[[], object] | None = None,
        recovery: float = RECOVERY_SECONDS,
        drafters: Sequence[Drafter] = (),
        tower: Tower | None = None,
        pixels: Pixels = own_pixels,
    ) -> None:
        self.context = min(model.capacity.context, model.capacity.pages * PAGE_TOKENS)
        self._context_shift = ContextShift.of(model.spec, self.context, context_shift)
        self._vocab_size, self._why_no_vision = model.spec.vocab_size, model.spec.why_no_vision
        self._emit, self._refresh, self._max_requests = emit, refresh, max_requests
        self._samplers, self._tower = samplers, tower
        self._stepper = Stepper(
            model, store, seed, reconnect, recovery, drafters, tower=tower, pixels=pixels
        )
        self._inbox: SimpleQueue[Callable[[], list[Event] | None]] = SimpleQueue()
        self._lock = threading.RLock()  # orders events, and guards the next two
        self._open: dict[str, Job] = {}
        self._stopped: str | None = None
        self._pace = Pace()
        self._flush_deadline = 0.0
        self._refresh_at = time.monotonic() + IDLE_SECONDS
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        """Unless this raises UserError or QueueFull, events follow, and the last has a finish."""
        shift = None if request.images else self._context_shift  # it would cut through one
        # A shift would drop tokens that are to be scored.
        self._check(request, shifts=shift is not None and not request.scores_prompt)
        tower = self._tower_for(request) if request.images else b""
        with self._lock:  # before hashing and compiling too, which can take seconds
            self._require_room(request)
        job, sampler = Job(request, self.context, shift, tower), self._samplers(request)
        with self._lock:
            self._require_room(request)
            self._open[request.id] = job
            if self._stopped:
                self._stop("unavailable", self._stopped)
            else:
                self._inbox.put(partial(self._stepper.add, job, sampler))

    def cancel(self, request_id: str) -> None:
        """End a request at the next pause. Its full pages stay cached."""
        with self._lock:
            if job := self._open.get(request_id):
                self._inbox.put(partial(self._stepper.cancel, job))

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def stats(self) -> Stats:
        stats = self._stepper.stats()
        stats.waiting = max(0, len(self._open) - stats.running)
        stats.failure = self._stopped
        stats.token_gaps, stats.token_gap_seconds = tuple(self._pace.counts), self._pace.seconds
        return stats

    def close(self, timeout: float = 30) -> None:
        """End the open requests, then give the step in progress and the store time to finish."""
        self._flush_deadline = time.monotonic() + timeout
        self._stop("unavailable", "The server is shutting down.")
        self._inbox.put(lambda: None)
        self._thread.join(timeout)

    def _require_room(self, request: Request) -> None:
        if request.id in self._open:
            raise UserError(f"Request {request.id!r} is still open. Use another id.")
        room, groups = self._max_requests, (job.request.group for job in self._open.values())
        if request.group and not request.generated and request.group in groups:
            room //= 2  # further choices leave room for other requests
        if len(self._open) >= room:
            raise QueueFull(f"{len(self._open)} requests are open. Try again shortly.")

    def _check(self, request: Request, shifts: bool) -> None:
        if not request.prompt:
            raise UserError("The prompt is empty. Send at least one token.")
        tokens = [*request.prompt, *request.generated]
        if len(tokens) >= (longest := longest_request(self.context, shifts)):
            raise UserError(
                f"The prompt has {len(tokens)} tokens, but the context holds {longest}, "
                "reply included. Shorten the prompt, or raise --max-context."
            )
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocab_size:
                raise UserError(f"Token id {token} is unknown. Use 0 to {self._vocab_size - 1}.")
        if request.max_tokens is not None and request.max_tokens < len(request.generated):
            raise UserError(f"max_tokens must be at least {len(request.generated)}.")

    def _tower_for(self, request: Request) -> bytes:
        """Check its images, and return the identity of what encodes them."""
        if not self._tower:
            raise UserError(self._why_no_vision)
        stop, most = 0, self._tower.most_tokens
        for number, image in enumerate(request.images, 1):
            if min(image.rows, image.columns) < 1 or image.tokens > most:
                raise UserError(f"Image {number} has {image.tokens} tokens. Use 1 to {most}.")
            if image.start < stop or (stop := image.stop) > len(request.prompt):
                raise UserError(f"Image {number} overlaps another, or lies outside the prompt.")
        return self._tower.identity()

    def _run(self) -> None:
        try:
            while not self._stopped:
                self._turn()
            self._stepper.close(self._flush_deadline)
        except BaseException as error:
            log.exception("The engine has stopped")
            self._stop("error", f"The engine has stopped: {error!r}")
            self._stepper.close(deadline=0)

    def _turn(self) -> None:
        if time.monotonic() >= self._refresh_at:
            call_hook(self._refresh)
            self._refresh_at = time.monotonic() + IDLE_SECONDS
        if not self._inbox.empty():
            self._send(self._inbox.get()())
            return
        if self._stepper.busy:
            self._send(self._stepper.step())
        else:
            self._rest()
        self._stepper.save()

    def _rest(self) -> None:
        seconds = SAVING_SECONDS if self._stepper.stats().unsaved_pages else IDLE_SECONDS
        with suppress(Empty):
            self._send(self._inbox.get(timeout=seconds)())

    def _stop(self, finish: Finish, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
            ends = [Event(id, finish=finish, error=reason, resumable=True) for id in self._open]
            self._send(ends)

    def _send(self, events: list[Event] | None) -> None:
        with self._lock:
            events = [event for event in events or () if event.request_id in self._open]
            self._pace.observe(events, time.monotonic())
            for event in events:
                if event.finish:
                    del self._open[event.request_id]
            try:
                if events:
                    self._emit(events)
            except Exception:
                log.exception("Events could not be delivered")
