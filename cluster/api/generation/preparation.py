"""From an order to the engine's request."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from moeray.cluster.api.generation.prompts import Rendered, ServedModel
from moeray.cluster.api.order import Order
from moeray.cluster.text import Conversation, Reader, text_guidance
from moeray.cluster.text.fill_in import FillIn, MiddleReader
from moeray.workers.engine.messages import Request, Sampling


@dataclass(frozen=True)
class Prepared:
    order: Order
    prompt: Rendered
    request: Request  # without an id, or the images of `prompt`
    new_reader: Callable[[], Reader]


def prepare(model: ServedModel, order: Order, seed: int) -> Prepared:
    """`seed` is for an order that brings none. It can take seconds: keep it off the event loop."""
    given, vocabulary, defaults = order.prompt, model.card.vocabulary, model.card.defaults
    sampling = Sampling(
        **{"seed": seed, **vocabulary.sampling, **defaults.sampling, **order.sampling}
    )
    bias = dict(sampling.logit_bias)
    model.require_known([*order.stop_tokens, *bias])
    prompt = model.render(given, add_bos=order.add_bos)
    limit = order.max_tokens
    if limit is None:
        limit = defaults.max_tokens or order.usual_tokens
    ends = vocabulary.stop_ids | (vocabulary.fill_in_stops if isinstance(given, FillIn) else set())
    request = Request(
        "",
        model.fitting(prompt.tokens, order.scores_prompt),
        sampling,
        limit and min(limit, model.card.longest),
        [*order.stop_tokens, *(() if order.ignore_eos else ends)],
        cache_salt=order.cache_salt,
        scores_prompt=order.scores_prompt,
        reports_progress=order.streamed,
        guidance=text_guidance(order.constraint) if order.constraint else None,
        images=order.images,
    )
    options: dict[str, Any] = {
        "keep_control": order.keep_control,
        "keep_stop": order.keep_stop,
        "min_tokens": sampling.min_tokens,
    }
    if not isinstance(given, Conversation):
        reader = partial(MiddleReader, given) if isinstance(given, FillIn) else Reader
        return Prepared(
            order, prompt, request, lambda: reader(model.tokenizer, order.stop, **options)
        )
    chat = defaults.fill(given)
    bias |= dict.fromkeys(model.chat.banned(chat), -math.inf)
    request = replace(
        request,
        sampling=replace(sampling, logit_bias=tuple(bias.items())),
        guidance=model.chat.guidance(chat, prompt.opening),
        first_thought=model.chat.first_thought(request.prompt),
    )
    new_reader = partial(model.chat.reader, chat, prompt.opening, order.stop, **options)
    return Prepared(order, prompt, request, new_reader)
