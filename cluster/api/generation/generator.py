"""From orders to a generation."""

import random
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from moeray.cluster.api.backend import Backend
from moeray.cluster.api.generation.choice import Choice, Scores
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.preparation import Prepared, prepare
from moeray.cluster.api.generation.prompts import Rendered, ServedModel
from moeray.cluster.api.metrics import Metrics, Tally
from moeray.cluster.api.order import Order
from moeray.cluster.offload import checkpoint, offload
from moeray.cluster.routing.histories import Histories
from moeray.cluster.text import Conversation
from moeray.cluster.text.pictures import indices_in
from moeray.workers.errors import UserError

MOST_SCORES = 1 << 22  # of prompts' tokens and their alternatives, at 12 bytes each


class Generator:
    def __init__(
        self, model: ServedModel, backend: Backend, seed: int | None, metrics: Metrics
    ) -> None:
        self.model = model
        self._backend, self._metrics = backend, metrics
        self._seeds = random.Random(seed)  # for requests that bring none
        self._histories = Histories()

    def plan(self, orders: Sequence[Order], id: str, session: str = "") -> Generation:
        """Its choices are each order's `n` in turn. It can take seconds: keep it off the loop."""
        started = time.monotonic()
        prompts = [prepare(self.model, order, self._seeds.getrandbits(63)) for order in orders]
        _require_few_scores(prompts)
        # Last, since it is the most work. Only a conversation has pictures, and it comes alone.
        if (lease := self.model.images(prompts[0].prompt)).images:
            prompts = [replace(p, request=replace(p.request, images=lease.images)) for p in prompts]
        opener = partial(self._backend.open, live=any(o.live for o in orders), session=session)
        choices = list(_choices(prompts, id, started))
        generation = Generation(id, choices, opener, self._metrics.record, lease)
        if isinstance(chat := orders[0].prompt, Conversation):
            name = session or _first_question(chat, prompts[0].prompt)
            generation.lost_tokens = self._histories.lost(name, prompts[0].request)
            self._metrics.lost_tokens.inc(generation.lost_tokens)
        return generation

    async def run(self, order: Order) -> None:
        """For its effect on the cache: the reply is dropped."""
        generation = await offload(self.plan, [order], uuid.uuid4().hex)
        with closing(generation):
            await generation.start()
            await generation.take_all()


def _first_question(chat: Conversation, prompt: Rendered) -> str:
    """The same words about another picture begin another conversation."""
    words = next((turn.content for turn in chat.turns if turn.role == "user"), "")
    return words + "".join(p.entry.key.hex() for p in prompt.pictures[: len(indices_in(words))])


def _choices(prompts: Sequence[Prepared], id: str, started: float) -> Iterator[Choice]:
    index = 0
    for prepared in prompts:
        request, sampling = prepared.request, prepared.request.sampling
        scores = Scores(len(request.prompt) - 1 if request.scores_prompt else 0)
        for repeat in range(prepared.order.n):
            checkpoint()
            own = replace(
                request,
                id=f"{id}-{index}",
                group=id,
                sampling=replace(sampling, seed=sampling.seed ^ repeat),
                scores_prompt=request.scores_prompt and not repeat,
            )
            tally = Tally(len(request.prompt), started)
            reader, hides_thoughts = prepared.new_reader(), prepared.order.hides_thoughts
            yield Choice(index, own, reader, tally, scores, repeat > 0, hides_thoughts)
            index += 1


def _require_few_scores(prompts: Sequence[Prepared]) -> None:
    scored = [prepared.request for prepared in prompts if prepared.request.scores_prompt]
    if sum(len(r.prompt) * (1 + (r.sampling.logprobs or 0)) for r in scored) > MOST_SCORES:
        raise UserError(
            f"The prompts' tokens and their alternatives are over {MOST_SCORES:,}. "
            "Lower logprobs, or send fewer prompts at a time."
        )
