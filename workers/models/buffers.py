"""The tensors that a step works in, allocated once."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from moeray.kernels.matrix import PANEL_ROWS
from moeray.kernels.ops import Batch, Ops, Tensor, Weights
from moeray.workers.models.images import write_embeddings
from moeray.workers.models.inputs import Inputs, input_bytes
from moeray.workers.models.mixers.mixer import MixerBuffers
from moeray.workers.models.step import Capacity, Progress, Span
from moeray.workers.spec import Buffer, HyperConnections, MixerSpec, ModelSpec, Rope

KEPT_VIEWS = 64  # of steps' shapes: slicing a GPU's tensors anew takes as long as loading them


@dataclass(frozen=True)
class Buffers:
    """One step's views, each with a row per token unless it says otherwise."""

    batch: Batch
    tokens: Tensor
    residual: Tensor
    hidden: Tensor  # the normed residual
    update: Tensor  # what is added to the residual next
    normed: Tensor  # the residual's streams, each normed; also the rows that need logits
    read_rank: Tensor  # what the streams are projected to
    read_gates: Tensor  # also the n-grams' keys
    write_gates: Tensor  # with hyper-connections, all of a sublayer's weights
    ngrams: Tensor  # their embeddings, table after table
    ngram_update: Tensor
    joined: Tensor  # the MTP layer's input
    expert_logits: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    late_hidden: Tensor  # the deferred experts' input, which must outlast the next attention
    late_ids: Tensor
    logit_rows: Tensor  # [logits]
    logits: Tensor  # [logits, vocabulary]
    cos_sin: Mapping[Rope, Tensor]
    for_mixers: Mapping[tuple[str, str], Tensor]  # by name and type, as wide as any layer needs
    _views: dict[MixerSpec, dict[str, Tensor]] = field(default_factory=dict)

    def of(self, mixer: MixerSpec) -> MixerBuffers:
        if (own := self._views.get(mixer)) is None:
            tokens, own = len(self.tokens), self._views.setdefault(mixer, {})
            for name, buffer in mixer.buffers().items():
                memory = self.for_mixers[name, buffer.dtype].reshape(-1)
                own[name] = memory[: tokens * buffer.width].reshape(tokens, buffer.width)
        return MixerBuffers(self.batch, self.hidden, self.cos_sin, own, self.update)

    def part(self, tokens: slice, logits: slice = slice(0)) -> "Buffers":
        """The same memory, for some of the tokens and some rows of logits."""

        def cut(name: str, value: Any) -> Any:
            if isinstance(value, Batch):
                return Batch(**{n: cut(n, x) for n, x in vars(value).items()})
            if isinstance(value, Mapping):
                return {key: x[tokens] for key, x in value.items()}
            rows = {"page_table": slice(None), "logit_rows": logits, "logits": logits}
            return value[rows.get(name, tokens)]

        return Buffers(**{n: cut(n, x) for n, x in vars(self).items() if n != "_views"})


def _decoder_buffers(spec: ModelSpec) -> dict[str, Buffer]:
    defers, wide = bool(spec.routing.deferred), spec.residual_dims
    rank, reads, writes = _stream_widths(spec)
    return {
        "residual": Buffer(wide, carried=True),
        "normed": Buffer(wide),
        **dict.fromkeys(("hidden", "update"), Buffer(spec.hidden)),
        "read_rank": Buffer(rank),
        "read_gates": Buffer(spec.stream_dims if spec.tables else reads),
        "write_gates": Buffer(writes),
        "ngrams": Buffer(sum(table.dims for table in spec.tables)),
        "ngram_update": Buffer(spec.stream_dims if spec.tables else 0),
        "joined": Buffer(2 * spec.hidden * spec.mtp),
        "expert_logits": Buffer(spec.routing.experts),
        "expert_ids": Buffer(spec.routing.active, "int32"),
        "expert_weights": Buffer(spec.routing.active, carried=defers),
        "late_hidden": Buffer(spec.hidden * defers, carried=defers),
        "late_ids": Buffer(spec.routing.active * defers, "int32", carried=defers),
    }


def carried_buffers(spec: ModelSpec) -> dict[str, Buffer]:
    """What a layer leaves for later ones."""
    buffers = [_decoder_buffers(spec), *(mixer.buffers() for mixer in set(spec.mixers))]
    named = sorted((pair for own in buffers for pair in own.items()), key=lambda p: p[1].width)
    return {name: buffer for name, buffer in named if buffer.carried and buffer.width}


def lasting_buffers(spec: ModelSpec) -> dict[str, Buffer]:
    """Those, and what a layer still needs once its routed experts have answered."""
    own = _decoder_buffers(spec)
    waiting = (name for name in ("write_gates", "expert_ids", "expert_weights") if own[name].width)
    return carried_buffers(spec) | {name: own[name] for name in waiting}


def _stream_widths(spec: ModelSpec) -> tuple[int, int, int]:
    if isinstance(streams := spec.streams, HyperConnections):
        return PANEL_ROWS * streams.parts(spec.hidden), 0, streams.weights
    return (streams.rank, spec.stream_dims, streams.count) if streams else (0, 0, 0)


def _mixer_widths(spec: ModelSpec) -> dict[tuple[str, str], int]:
    widths: dict[tuple[str, str], int] = {}
    for mixer in set(spec.mixers):
        for name, buffer in mixer.buffers().items():
            widths[name, buffer.dtype] = max(widths.get((name, buffer.dtype), 0), buffer.width)
    return widths


def workspace_bytes(spec: ModelSpec, capacity: Capacity) -> int:
    widths = [buffer.width for buffer in _decoder_buffers(spec).values()]
    widths += _mixer_widths(spec).values()
    values = capacity.step_tokens * sum(widths) + capacity.step_logits * spec.vocab_size
    return 4 * values + input_bytes(spec, capacity)


class Workspace:
    def __init__(self, ops: Ops, spec: ModelSpec, capacity: Capacity) -> None:
        self._ops = ops
        self._capacity, self._embedding_scale = capacity, spec.embedding_scale
        tokens = capacity.step_tokens
        self.inputs = Inputs(ops, spec, capacity)
        self._per_token = {
            name: ops.zeros((tokens, buffer.width), buffer.dtype)
            for name, buffer in _decoder_buffers(spec).items()
        }
        self._for_mixers = {
            (name, dtype): ops.zeros((tokens, width), dtype)
            for (name, dtype), width in _mixer_widths(spec).items()
        }
        named = {name: tensor for (name, _), tensor in self._for_mixers.items()} | self._per_token
        self.lasting = {name: named[name] for name in lasting_buffers(spec)}
        self._carried = {name: named[name] for name in carried_buffers(spec)}
        self.paused: Progress | None = None  # the step whose values it holds for a later layer
        self._views: dict[tuple[int, ...], list[Buffers]] = {}  # least recently used first
        self._logits = ops.zeros((capacity.step_logits, spec.vocab_size))

    def load(self, spans: Sequence[Span], parts: int = 1) -> list[Buffers]:
        """Write a step's inputs to the device, as `parts` runs of about as many tokens."""
        ends = list(accumulate(len(span.tokens) for span in spans))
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

        self.vacate()
        cuts = [ends[-1] * part // parts for part in range(parts + 1)]
        logit_cuts = [bisect_left(rows, cut) for cut in cuts]
        own_rows = [row - cuts[bisect_right(cuts, row) - 1] for row in rows]  # within their parts

        self.inputs.write(spans, own_rows)
        shape = *cuts, *logit_cuts
        self._views[shape] = views = self._views.pop(shape, None) or [
            self._whole(ends[-1]).part(slice(*tokens), slice(*logits))
            for tokens, logits in zip(pairwise(cuts), pairwise(logit_cuts), strict=True)
        ]
        if len(self._views) > KEPT_VIEWS:
            del self._views[next(iter(self._views))]
        return views

    def vacate(self) -> None:
        """Let a paused step keep what it still needs."""
        if progress := self.paused:
            tokens, read = sum(len(span.tokens) for span in progress.spans), self._ops.read
            progress.carried = {n: read(x[:tokens]).copy() for n, x in self._carried.items()}
        self.paused = None

    def resume(self, progress: Progress, spans: Sequence[Span], parts: int) -> list[Buffers]:
        """`load`, with what the step has carried."""
        if self.paused is progress:
            self.paused = None
            return next(reversed(self._views.values()))  # no other step has been loaded since
        views = self.load(spans, parts)
        for name, values in progress.carried.items():
            self._ops.write(values, self._carried[name][: len(values)])
        progress.carried = {}
        return views

    def embed(self, table: Weights, spans: Sequence[Span], outs: Sequence[Tensor]) -> None:
        """For a loaded step with images. Their rows differ each time, so this is never replayed."""
        ops, (first, *others), row = self._ops, outs, 0
        ops.embed(table, self.inputs.of(len(first)).tokens, self._embedding_scale, first)
        for span in spans:
            own = first[row : (row := row + len(span.tokens))]
            write_embeddings(ops, span.embeddings, span.start, own)
        for other in others:
            ops.copy(first, other)

    def residual(self, tokens: int) -> Tensor:
        """That of all the parts."""
        return self._per_token["residual"][:tokens]

    def hidden(self, tokens: int) -> Tensor:
        return self._per_token["hidden"][:tokens]

    def update(self, tokens: int) -> Tensor:
        return self._per_token["update"][:tokens]

    def ngrams(self, tokens: int) -> Tensor:
        return self._per_token["ngrams"][:tokens]

    def logits(self, rows: int) -> Tensor:
        """Those of all the parts."""
        return self._logits[:rows]

    def _whole(self, tokens: int) -> Buffers:
        inputs, table = self.inputs.of(tokens), self.inputs.page_table
        return Buffers(
            batch=Batch(inputs.positions, inputs.owners, table, inputs.slots, inputs.snapshots),
            tokens=inputs.tokens,
            logit_rows=inputs.logit_rows,
            logits=self._logits,
            cos_sin=inputs.cos_sin,
            for_mixers=self._for_mixers,
            **self._per_token,
        )
