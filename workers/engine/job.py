"""A request's progress."""

import itertools
import secrets
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.context_shift import ContextShift, longest_request
from moeray.workers.engine.keys import embeddings_key, image_marks, page_key, root_key
from moeray.workers.engine.messages import Finish, Image, Request
from moeray.workers.models.images import Grids

DOUBLE_COST_DEPTH = 8192  # where attention costs about as much as all the rest

_arrivals = itertools.count()


class Job:
    """There are no prefill and decode phases, only `computed` catching up with `tokens`."""

    def __init__(
        self,
        request: Request,
        context: int,
        context_shift: ContextShift | None = None,
        tower: bytes = b"",
    ) -> None:
        """`tower` is the identity of the one that encodes its images."""
        self.request, self.context_shift = request, context_shift
        self.arrival = next(_arrivals)
        self.tokens = array("i", [*request.prompt, *request.generated])
        self.length = len(self.tokens)  # with those that a shift has dropped
        self.keys: list[bytes] = []  # one for each full page of `tokens`
        self._root, images = root_key(request.cache_salt), request.images
        self._marks = image_marks(tower, ((image.start, image.digest) for image in images))
        self._images = [(embeddings_key(self._root, tower, i.digest), i) for i in images]
        self.grids = Grids((i.start, i.rows, i.columns) for i in images) if images else None
        self.pages = array("i")
        self.running = False
        self.found = 0  # leading pages that hold their KV. Without a snapshot, some may not count.
        self.seen = 0  # leading pages whose KV is known to exist, also in the store
        self.most_reused = sys.maxsize  # pages
        self.computed = 0  # leading tokens whose KV is committed to `pages`
        self.cached_tokens = 0
        self.restoring = False  # waiting for the store
        self.awaits_images = False  # for the embeddings that its next step needs
        self.cancelled = False  # it stays only until its paused step has ended
        self.last_chunk: tuple[int, float] | None = None  # its tokens and seconds
        self._reached = 0  # the most that `computed` has been
        self._limit = self._storable = longest_request(context, context_shift is not None)
        if request.max_tokens is not None:
            self._limit = min(self._limit, len(request.prompt) + request.max_tokens)
        if context_shift:
            del self.tokens[context_shift.excess(self.length)]
        self._extend_keys()

    def arrive_again(self) -> None:
        self.arrival = next(_arrivals)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def waits(self) -> bool:
        return self.restoring or self.awaits_images

    @property
    def has_images_left(self) -> bool:
        return any(image.stop > self.computed for image in self.request.images[-1:])

    def images_within(self, start: int, stop: int) -> list[tuple[bytes, Image]]:
        """Those with tokens there, and the keys of their embeddings."""
        first = bisect_right(self.request.images, start, key=lambda image: image.stop)
        last = bisect_left(self.request.images, stop, key=lambda image: image.start)
        return self._images[first:last]

    @property
    def work_left(self) -> float:
        """What its remaining tokens cost, roughly, in tokens at the start of a prompt."""
        return self.remaining * (1 + (self.computed + self.remaining / 2) / DOUBLE_COST_DEPTH)

    @property
    def full_pages(self) -> int:
        return self.computed // PAGE_TOKENS

    @property
    def unscored(self) -> range:
        """The positions whose logits have yet to score the prompt's next token."""
        request = self.request
        return range(self._reached, len(request.prompt) - 1 if request.scores_prompt else 0)

    @property
    def reusable_pages(self) -> int:
        """A token whose logits are needed is always computed."""
        tokens = self._reached if self.unscored else len(self.tokens) - 1
        return min(tokens // PAGE_TOKENS, self.most_reused)

    @property
    def at_limit(self) -> bool:
        return self.length >= self._limit

    @property
    def overflows(self) -> bool:
        return self.context_shift is not None and len(self.tokens) >= self.context_shift.context

    @property
    def draftable(self) -> int:
        """The most guesses that could be accepted before the job ends or is shifted."""
        left = self._limit - self.length
        return (
            min(left, self.context_shift.context - len(self.tokens)) if self.context_shift else left
        ) - 1

    def may_store(self, place: int) -> bool:
        """A shifted page remembers dropped tokens, so it is not what its own tokens would give."""
        return place * PAGE_TOKENS < self._storable

    def shift(self, context_shift: ContextShift) -> None:
        """Drop a stride of tokens. The pages after it get keys that no other job can have."""
        del self.tokens[context_shift.excess(len(self.tokens))]
        self.keys[context_shift.kept :] = [secrets.token_bytes(32)]
        self._storable = context_shift.kept * PAGE_TOKENS
        self._extend_keys()

    def advance(self, computed: int, *, reused: bool) -> None:
        if reused:
            self.last_chunk = None  # further in, a token costs more
            self.cached_tokens += max(0, min(computed, len(self.request.prompt)) - self._reached)
        self.computed = computed
        self._reached = max(self._reached, computed)

    def append(self, token: int) -> Finish | None:
        """Add a generated token, and say if it is the last."""
        self.tokens.append(token)
        self.length += 1
        self._extend_keys()
        if token in self.request.stop_tokens:
            return "stop"
        return "length" if self.at_limit else None

    def _extend_keys(self) -> None:
        for start in range(
            len(self.keys) * PAGE_TOKENS, len(self.tokens) - PAGE_TOKENS + 1, PAGE_TOKENS
        ):
            before = self.keys[-1] if self.keys else self._root
            marks = self._marks.get(len(self.keys), b"")
            self.keys.append(page_key(before, self.tokens[start : start + PAGE_TOKENS], marks))


def by_precedence(jobs: Iterable[Job]) -> list[Job]:
    """Every request's first open choice, oldest first; then every request's second, and so on."""
    seen: Counter[str | Job] = Counter()
    rounds = {}
    for job in sorted(jobs, key=lambda job: job.arrival):
        seen[group := job.request.group or job] += 1
        rounds[job] = seen[group]
    return sorted(rounds, key=rounds.__getitem__)
