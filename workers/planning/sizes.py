"""The GPU memory that some settings take, with the layers divided among the cards."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

from moeray.kernels.gpu.limits import GRAPH_TOKENS, WRAPPER_BYTES
from moeray.kernels.kv import KvDtype, row_bytes
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.weights import Quantize, resident_sizes
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.models.step import Capacity
from moeray.workers.planning.cards import RING_HEADER_BYTES, RING_SLOT_BYTES, CardPlan
from moeray.workers.planning.plan import DRAFT_STEP_TOKENS, buffer_bytes
from moeray.workers.spec import LatentAttention, ModelSpec


@dataclass(frozen=True)
class Choice:
    quantize: Quantize
    kv_dtype: KvDtype
    tokens: int  # in the KV pool
    step: int
    gpu_layers: int  # the last ones, whose experts are all on a GPU
    hot: int  # experts of each other layer

    @property
    def pages(self) -> int:
        return pages_for(self.tokens)


class Sizes:
    def __init__(
        self, checkpoint: Checkpoint, gpu_bytes: Sequence[int], draft: Checkpoint | None = None
    ) -> None:
        self._draft = Sizes(draft, gpu_bytes[:1]) if draft else None
        self._checkpoint, self._spec, self._gpu_bytes = checkpoint, checkpoint.spec, gpu_bytes
        self._weights = cache(self._weights_by_layer)
        self._packed = cache(self._packed_by_layer)
        self._scratch_bytes = cache(self._most_scratch)

    def fits(self, choice: Choice) -> bool:
        return all(card.spare_bytes >= 0 for card in self.cards(choice))

    def host_layers(self, choice: Choice) -> tuple[int, ...]:
        layers = self._spec.expert_layers
        return tuple(layers[: len(layers) - choice.gpu_layers])

    def cards(self, choice: Choice) -> tuple[CardPlan, ...]:
        spec, packed = self._spec, self._packed(choice.quantize)
        weights, remote = self._weights(choice.quantize), self.host_layers(choice)
        places = dict.fromkeys(packed, spec.routing.experts) | dict.fromkeys(remote, choice.hot)
        pool = choice.pages * PAGE_TOKENS * row_bytes(spec.attention.cached_dims, choice.kv_dtype)
        largest = max((packed[layer].nbytes for layer in remote), default=0)
        group = min(max(RING_SLOT_BYTES, largest), largest * spec.routing.experts)
        capacity = Capacity(0, spec.max_context, choice.step, kv_dtype=choice.kv_dtype)
        buffers = buffer_bytes(spec, capacity) + spec.mtp * GRAPH_TOKENS * WRAPPER_BYTES
        scratch, slot = self._scratch_bytes(choice.step), RING_HEADER_BYTES + group
        empty = CardPlan(range(0), 0, 0, 0, buffers, scratch, slot, {}, {})
        fixed, draft = empty.used_bytes, self._draft.as_draft(choice) if self._draft else None

        def end_bytes(run: range) -> int:
            """The embedding and the head. If they are tied, the head is the embedding."""
            first, last = run.start == 0, run.stop == spec.layers
            embeds = first or (last and (spec.mtp or not weights["output"]))
            embedding = weights["token_embd"] * embeds
            return embedding + (weights["output"] + weights["output_norm"]) * last

        residents = Counter({layer: places[layer] * packed[layer].nbytes for layer in packed})
        layer_bytes = (weights[layer] + pool + residents[layer] for layer in range(spec.layers))
        before = [0, *accumulate(layer_bytes)]

        def used_bytes(run: range) -> int:
            beside = draft.tensor_bytes if draft and run.start == 0 else 0
            return fixed + beside + end_bytes(run) + before[run.stop] - before[run.start]

        runs = divide(self._gpu_bytes, cuts(spec), used_bytes)
        return tuple(
            replace(
                empty,
                layers=run,
                gpu_bytes=size,
                weight_bytes=end_bytes(run) + sum(weights[layer] for layer in run),
                pool_bytes=pool * len(run),
                packed={layer: packed[layer] for layer in run if layer in packed},
                places={layer: places[layer] for layer in run if places.get(layer)},
                draft=draft if run.start == 0 else None,
            )
            for run, size in zip(runs, self._gpu_bytes, strict=True)
        )

    def as_draft(self, target: Choice) -> CardPlan:
        pinned = len(self._spec.expert_layers)
        return self.cards(replace(target, step=DRAFT_STEP_TOKENS, gpu_layers=pinned, hot=0))[0]

    def _weights_by_layer(self, quantize: Quantize) -> Counter[int | str]:
        """Tensors outside the layers go by name."""
        sizes: Counter[int | str] = Counter()
        for name, size in resident_sizes(self._checkpoint, quantize).items():
            sizes[int(name.split(".")[1]) if name.startswith("blk.") else name] += size
        return sizes

    def _packed_by_layer(self, quantize: Quantize) -> dict[int, PackedExpert]:
        layers = self._spec.expert_layers
        return {layer: PackedExpert.of(self._checkpoint, layer, quantize) for layer in layers}

    def _most_scratch(self, step: int) -> int:
        """That one operation takes from `Scratch`. Most of it is bfloat16."""
        spec, attention, tensors = self._spec, self._spec.attention, self._checkpoint.tensors
        mlp = max((t.columns for name, t in tensors.items() if name.endswith("down")), default=0)
        expert = max((t.columns for name, t in tensors.items() if "down_exps" in name), default=0)
        feeding = spec.hidden + max(mlp, spec.routing.active * (expert + spec.hidden))
        if not isinstance(attention, LatentAttention):
            return 2 * (step + 1) * max(feeding, 2 * attention.heads * attention.query_dims)
        rank, latent = attention.kv_rank, attention.latent_dims
        per_token = max(feeding, attention.heads * (latent + rank))
        if spec.indexer:  # the scores of a decode step, and their counts
            return max(2 * (step + 1) * per_token, 4 * GRAPH_TOKENS * (spec.max_context + 33_000))
        # Expanding takes its matrix, some keys, and a number for each query.
        expanded = attention.heads * (attention.nope_dims + attention.value_dims)
        expanding = (
            expanded * rank + 4 * PAGE_TOKENS * (expanded + latent) + 2 * step * attention.heads
        )
        return 2 * max((step + 1) * per_token, expanding + per_token)


def cuts(spec: ModelSpec) -> list[int]:
    """A layer stays with an earlier one whose choice of positions, or final state, it takes."""
    starts = spec.indexer.layers if spec.indexer else range(spec.layers)
    return [*sorted(layer for layer in starts if layer < spec.main_layers), spec.layers]


def divide(sizes: Sequence[int], cuts: Sequence[int], used: Callable[[range], int]) -> list[range]:
    """A run between two of `cuts` for each card, such that the fullest is as empty as can be."""

    @cache
    def best(card: int, first: int) -> tuple[float, list[range]]:
        if (later := len(sizes) - 1 - card) == 0:
            run = range(cuts[first], cuts[-1])
            return used(run) / sizes[card], [run]
        options = []
        for stop in range(first + 1, len(cuts) - later):
            run, (fullest, runs) = range(cuts[first], cuts[stop]), best(card + 1, stop)
            options.append((max(used(run) / sizes[card], fullest), [run, *runs]))
        return min(options, key=lambda option: option[0])

    return best(0, 0)[1]
