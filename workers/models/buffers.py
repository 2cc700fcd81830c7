"""The tensors that a step works in, allocated once."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import Batch, Ops, Tensor
from moeray.workers.models.rope import Turns
from moeray.workers.models.step import Capacity, Span
from moeray.workers.spec import LatentAttention, ModelSpec


@dataclass(frozen=True)
class Buffers:
    """One step's views, each with a row per token unless it says otherwise."""

    batch: Batch
    tokens: Tensor
    turns: Tensor
    residual: Tensor
    hidden: Tensor  # the normed residual
    update: Tensor  # what is added to the residual next
    joined: Tensor  # the next-token layer's input
    query_latent: Tensor
    queries: Tensor
    cached: Tensor  # what the KV cache takes
    index_queries: Tensor
    index_weights: Tensor
    chosen: Tensor  # positions, which stay for the layers that have no indexer
    attended: Tensor
    expert_logits: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    late_hidden: Tensor  # the deferred experts' input, which must outlast the next attention
    late_ids: Tensor
    logit_rows: Tensor  # [logits]
    logits: Tensor  # [logits, vocabulary]


def token_shapes(spec: ModelSpec) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each per-token buffer's row shape and type."""
    attention, indexer, defers = spec.attention, spec.indexer, bool(spec.routing.deferred)
    widths = {
        "turns": spec.rope.dims,
        "residual": spec.hidden,
        "hidden": spec.hidden,
        "update": spec.hidden,
        "joined": 2 * spec.hidden * spec.mtp,
        "query_latent": attention.query_rank if isinstance(attention, LatentAttention) else 0,
        "queries": attention.heads * attention.query_dims,
        "cached": attention.cached_dims,
        "index_queries": indexer.heads * indexer.dims if indexer else 0,
        "index_weights": indexer.heads if indexer else 0,
        "attended": attention.heads * attention.value_dims,
        "expert_logits": spec.routing.experts,
        "expert_weights": spec.routing.active,
        "late_hidden": spec.hidden * defers,
    }
    return {
        **{name: ((width,), "float32") for name, width in widths.items()},
        **dict.fromkeys(("tokens", "positions", "owners"), ((), "int32")),
        "chosen": ((indexer.top if indexer else 0,), "int32"),
        "expert_ids": ((spec.routing.active,), "int32"),
        "late_ids": ((spec.routing.active * defers,), "int32"),
    }


def page_table(spans: Sequence[Span]) -> NDArray[np.int32]:
    table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    for row, span in zip(table, spans, strict=True):
        row[: len(span.pages)] = span.pages
    return table


class Workspace:
    def __init__(self, ops: Ops, spec: ModelSpec, capacity: Capacity) -> None:
        self._ops = ops
        self._capacity = capacity
        self._turns = Turns(spec.rope)
        self._per_token = {
            name: ops.zeros((capacity.step_tokens, *shape), dtype)
            for name, (shape, dtype) in token_shapes(spec).items()
        }
        self._page_table = ops.zeros((capacity.step_spans, capacity.sequence_pages), "int32")
        self._logit_rows = ops.zeros((capacity.step_logits,), "int32")
        self._logits = ops.zeros((capacity.step_logits, spec.vocab_size))

    def load(self, spans: Sequence[Span], parts: int = 1) -> list[Buffers]:
        """Write a step's inputs to the device, as `parts` runs of about as many tokens."""
        counts = [len(span.tokens) for span in spans]
        ends = np.cumsum(counts).tolist()
        rows = [
            row for s, end in zip(spans, ends, strict=True) for row in range(end - s.logits, end)
        ]
        limit = self._capacity
        if (
            ends[-1] > limit.step_tokens
            or len(spans) > limit.step_spans
            or len(rows) > limit.step_logits
        ):
            raise ValueError(
                f"{ends[-1]} tokens, {len(spans)} spans and {len(rows)} logits exceed {limit}"
            )

        positions = np.concatenate([np.arange(s.start, s.stop, dtype=np.int32) for s in spans])
        pages = page_table(spans)

        cuts = [ends[-1] * part // parts for part in range(parts + 1)]
        logit_cuts = [bisect_left(rows, cut) for cut in cuts]
        own_rows = [row - cuts[bisect_right(cuts, row) - 1] for row in rows]  # within their parts

        write, tensors = self._ops.write, self._per_token
        tokens = np.concatenate([span.tokens for span in spans], dtype=np.int32)
        owners = np.repeat(np.arange(len(spans), dtype=np.int32), counts)
        write(tokens, tensors["tokens"][: ends[-1]])
        write(positions, tensors["positions"][: ends[-1]])
        write(owners, tensors["owners"][: ends[-1]])
        write(pages, self._page_table[: len(spans), : pages.shape[1]])
        write(self._turns.at(positions), tensors["turns"][: ends[-1]])
        write(np.array(own_rows, np.int32), self._logit_rows[: len(rows)])
        return [
            self._view(slice(*tokens), slice(*logits))
            for tokens, logits in zip(pairwise(cuts), pairwise(logit_cuts), strict=True)
        ]

    def residual(self, tokens: int) -> Tensor:
        """That of all the parts."""
        return self._per_token["residual"][:tokens]

    def hidden(self, tokens: int) -> Tensor:
        return self._per_token["hidden"][:tokens]

    def logits(self, rows: int) -> Tensor:
        """Those of all the parts."""
        return self._logits[:rows]

    def _view(self, tokens: slice, logits: slice) -> Buffers:
        views = {name: tensor[tokens] for name, tensor in self._per_token.items()}
        return Buffers(
            batch=Batch(views.pop("positions"), views.pop("owners"), self._page_table),
            logit_rows=self._logit_rows[logits],
            logits=self._logits[logits],
            **views,
        )
