"""From an order to the engine's request."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from moeray.cluster.api.model import ServedModel
from moeray.cluster.api.order import Order
from moeray.cluster.text import Conversation, Reader
from moeray.workers.engine.messages import Request, Sampling


@dataclass(frozen=True)
class Prepared:
    order: Order
    request: Request  # without an id
    new_reader: Callable[[], Reader]


def prepare(model: ServedModel, order: Order, seed: int) -> Prepared:
    """`seed` is for an order that brings none. It can take seconds: keep it off the event loop."""
    chat = order.prompt
    vocabulary = model.card.vocabulary
    sampling = Sampling(**{"seed": seed, **vocabulary.sampling, **order.sampling})
    bias = dict(sampling.logit_bias)
    model.require_known([*order.stop_tokens, *bias])
    prompt = model.render(order.prompt)
    request = Request(
        "",
        model.fitting(prompt.tokens, order.scores_prompt),
        sampling,
        order.max_tokens and min(order.max_tokens, model.card.longest),
        [*order.stop_tokens, *(() if order.ignore_eos else vocabulary.stop_ids)],
        cache_salt=order.cache_salt,
        scores_prompt=order.scores_prompt,
        reports_progress=order.streamed,
    )
    if not isinstance(chat, Conversation):
        return Prepared(order, request, lambda: Reader(model.tokenizer, order.stop))
    bias |= dict.fromkeys(model.chat.banned(chat), -math.inf)
    request = replace(
        request,
        sampling=replace(sampling, logit_bias=tuple(bias.items())),
        guidance=model.chat.guidance(chat, prompt.opening),
    )
    return Prepared(order, request, lambda: model.chat.reader(chat, prompt.opening, order.stop))
