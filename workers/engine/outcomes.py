"""From a chunk's logits to its request's events. Accepted tokens are added to the job."""

import logging
from dataclasses import replace

from moeray.workers.engine.batch import Chunk
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Event, Finish, Score, Stats
from moeray.workers.engine.sampling import Sampler, logprobs
from moeray.workers.models.shortlist import Logits, Row

log = logging.getLogger(__name__)


def events_of(chunk: Chunk, logits: Logits, sampler: Sampler, totals: Stats) -> list[Event]:
    """An event for each position that the chunk settles, or one for a part of a prompt."""
    job = chunk.job
    request, scores = job.request, _scores_of(chunk, logits)
    if not chunk.ends_prompt:
        progress = Event(request.id, None, None, job.cached_tokens, computed=chunk.stop)
        wanted = scores or request.reports_progress
        return [replace(progress, prompt_scores=scores)] if wanted else []
    if job.length == len(request.prompt) + len(request.generated):
        totals.prompt_tokens += len(request.prompt)
        totals.cached_tokens += job.cached_tokens
    # Each position is sampled as if there were no draft. A right guess vouches for the next.
    events = []
    for row, guess in zip(logits[-1 - len(chunk.draft) :], [*chunk.draft, None], strict=True):
        events.append(event := _generate(job, row, sampler, totals))
        if event.finish or event.token != guess:
            break
    if chunk.draft:
        totals.drafts += 1
        totals.draft_tokens += len(chunk.draft)
        totals.accepted_tokens += len(events) - 1
    return [replace(events[0], prompt_scores=scores)] if scores else events


def _generate(job: Job, logits: Row, sampler: Sampler, totals: Stats) -> Event:
    request = job.request
    if job.at_limit:
        return ending(job, "length")
    try:
        token = sampler.choose(logits, job.length)
        if sampler.failure:
            return replace(ending(job, "error", sampler.failure), invalid=True)
        count = request.sampling.logprobs
        logprob, top = (None, ()) if count is None else logprobs(logits, token, count)
    except Exception as error:
        log.exception("Sampling failed")
        return ending(job, "error", f"Sampling failed: {error!r}")
    totals.generated_tokens += 1
    return Event(request.id, token, job.append(token), job.cached_tokens, logprob, top)


def ending(job: Job, finish: Finish, error: str | None = None) -> Event:
    return Event(job.request.id, None, finish, job.cached_tokens, error=error)


def _scores_of(chunk: Chunk, logits: Logits) -> list[Score]:
    job = chunk.job
    return [
        logprobs(row, job.tokens[position + 1], job.request.sampling.logprobs or 0)
        for position, row in enumerate(logits, chunk.stop - len(logits))
        if position in job.unscored
    ]
