"""Which tokens a guided reply may go on with."""

import re
import time
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from moeray.workers.engine.messages import Guidance

# Every stream waits while a mask is computed. One usually takes under a millisecond.
SECONDS_AT_ONCE = 1.0
SECONDS_PER_TOKEN = 0.03


class Guide:
    """A thought is free, until its budget is spent. The grammar holds whatever follows it."""

    def __init__(
        self,
        guidance: Guidance,
        matcher: LLMatcher | None,
        spellings: Sequence[bytes],
        stop_tokens: Sequence[int],
    ) -> None:
        self._guidance = guidance
        self._matcher = matcher
        self._spellings = spellings
        self._stop_tokens = np.array(stop_tokens, np.intp)
        self._stage = guidance.opening
        self._spent = 0
        # The reader finds a thought's end in its text, so this must too, however it is spelled.
        self._end = b"".join(spellings[token] for token in guidance.thought_end)
        self._recent = b""
        self._credit = SECONDS_AT_ONCE

    @property
    def failure(self) -> str | None:
        """Why the grammar has been given up. The reply has to end there."""
        if self._matcher and self._matcher.is_error():
            return f"The reply could not be held to its schema ({cause_of(self._matcher)})."
        if self._credit < 0:
            return "The schema takes too long to enforce for each token. Simplify it."
        return None

    def allowed(self) -> NDArray[np.intp] | None:
        """At least one token, in id order, or None for all. It is computed once for each token."""
        return self._allowed

    @cached_property
    def _allowed(self) -> NDArray[np.intp] | None:
        guidance, matcher = self._guidance, self._matcher
        if self._stage == "thinking":
            return self._in_thought()
        if matcher is None:
            return None
        started = time.thread_time()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        spent = time.thread_time() - started
        self._credit = min(self._credit + SECONDS_PER_TOKEN - spent, SECONDS_AT_ONCE)
        if matcher.is_stopped():
            return np.sort(self._stop_tokens)
        mask = np.unpackbits(bits, count=len(self._spellings), bitorder="little").view(bool)
        if matcher.is_accepting():
            mask[self._stop_tokens] = True
        if self._stage == "free" and guidance.thought_start is not None:
            mask[guidance.thought_start] = True
        return np.flatnonzero(mask)

    def advance(self, token: int) -> None:
        vars(self).pop("_allowed", None)
        guidance, matcher, text = self._guidance, self._matcher, self._spellings[token]
        if self._stage == "thinking":
            self._spent += 1
            self._recent = self._recent[-len(self._end) :] + text
            if self._end in self._recent or token in guidance.thought_exits:
                self._stage = "answering"
        elif self._stage == "free" and token == guidance.thought_start:
            self._stage = "thinking"
            if matcher:
                matcher.reset()
        else:
            if text.strip():
                self._stage = "answering"
            if matcher and token not in self._stop_tokens:
                matcher.consume_token(token)

    def _in_thought(self) -> NDArray[np.intp] | None:
        guidance = self._guidance
        budget = guidance.thinking_budget
        if budget is not None and self._spent >= budget:
            return np.array([guidance.thought_end[self._spent - budget]])
        if self._matcher is None:
            return None
        mask = np.ones(len(self._spellings), bool)  # the answer is still owed
        mask[[*self._stop_tokens, *guidance.thought_exits]] = False
        return np.flatnonzero(mask)


def cause_of(matcher: LLMatcher) -> str:
    """Without the place in the grammar, which the user has never seen."""
    error = matcher.get_error()
    detail = re.search(r"^error:( .*)", error, re.MULTILINE)  # of a pattern, below its quotation
    first = re.sub(r"^at \d+\(\d+\): ", "", error.partition("\n")[0])
    return first[:300] + (detail[1][:200] if detail else "")
