"""A drafter that knows the answers, and an engine that verifies whatever the clock says."""

import random

from moeray.workers.engine.drafts.costs import FreeCosts
from moeray.workers.engine.drafts.drafter import Guess
from tests.workers.engine.fakes import Driver

WRONG = 0  # a guess that is meant to miss


class Oracle:
    """Guesses each request's whole text, prompt first, and is right this `share` of the time."""

    def __init__(self, texts, share=0.8):
        self.texts, self.share = texts, share
        self.kept, self.known = [], set()
        self._rng = random.Random(0)

    def follow(self, kept, seconds):
        for each in kept:
            assert each.job.computed == each.start < each.stop <= len(each.job.tokens)
        self.kept.append(kept)

    def extend(self, drafts):
        self.known.update(drafts)
        return {job: self._guess(job, len(draft)) for job, draft in drafts.items()}

    def forget(self, job):
        self.known.discard(job)

    def _guess(self, job, drafted):
        assert len(job.tokens) + drafted <= 64 * len(job.pages)
        text, at = self.texts[job.request.id], job.length + drafted
        return Guess(text[at] if at < len(text) and self._rng.random() < self.share else WRONG, 0)


def eager(drafter, model=None, *arguments, **options):
    """It also takes a list of drafters."""
    drafters = drafter if isinstance(drafter, list) else [drafter]
    driver = Driver(model, *arguments, drafters=drafters, **options)
    driver.stepper.speculator.costs = FreeCosts()
    return driver
