"""What a request's reader has been given, so that another worker can go on from there."""

import uuid
from dataclasses import replace

from moeray.workers.engine.messages import Event, Request


class Journal:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.losses = 0  # of workers, since it last got further
        self._generated = list(request.generated)
        self._computed = self._scores = self._repeated_scores = 0
        self._cached_tokens: int | None = None

    def resumed(self) -> Request:
        """Sampling depends only on the seed and the position, so the reply goes on as it would."""
        self._repeated_scores = self._scores
        scores = self.request.scores_prompt and self._scores < len(self.request.prompt) - 1
        id = uuid.uuid4().hex  # a worker that was only thought lost may still hold the last one
        resumed = replace(self.request, id=id, generated=list(self._generated))
        return replace(resumed, scores_prompt=scores, reports_progress=True)

    def record(self, event: Event) -> Event:
        """The event as it would have been, had no worker been lost."""
        if event.prompt_scores:
            fresh = event.prompt_scores[self._repeated_scores :]
            self._repeated_scores -= len(event.prompt_scores) - len(fresh)
            self._scores += len(fresh)
            event = replace(event, prompt_scores=fresh)
        if event.computed > self._computed:
            self._computed, self.losses = event.computed, 0
        if event.token is not None:
            self._generated.append(event.token)
            self.losses = 0
            if self._cached_tokens is None:
                self._cached_tokens = event.cached_tokens
        if self._cached_tokens in (None, event.cached_tokens):
            return event
        return replace(event, cached_tokens=self._cached_tokens or 0)
