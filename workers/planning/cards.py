"""The GPU memory that some settings take, with the layers divided among the cards."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from moeray.kernels.gpu.limits import ATTENTION_BYTES, GRAPH_TOKENS, WRAPPER_BYTES
from moeray.kernels.matrix import FORMATS
from moeray.workers.checkpoints.checkpoint import Checkpoint, split_name
from moeray.workers.checkpoints.quantize import Quantize, packed_format, weight_sizes
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.models.buffers import workspace_bytes
from moeray.workers.models.mtp import mtp_bytes
from moeray.workers.models.pages import paged_bytes
from moeray.workers.models.slots import slot_bytes
from moeray.workers.models.step import Capacity
from moeray.workers.planning.choice import Choice
from moeray.workers.planning.plan import (
    DRAFT_STEP_TOKENS,
    RING_HEADER_BYTES,
    CardPlan,
    kept_buffers,
)
from moeray.workers.spec import ModelSpec
from moeray.workers.vision.sizes import device_bytes, scratch_bytes

RING_SLOT_BYTES = 64 << 20


class CardSizes:
    def __init__(
        self,
        checkpoint: Checkpoint,
        gpu_bytes: Sequence[int],
        draft: Checkpoint | None = None,
        streams: bool = True,
    ) -> None:
        """It `streams` if the experts are on this host."""
        self._streams = streams
        self._draft = CardSizes(draft, gpu_bytes[:1]) if draft else None
        self._checkpoint, self._spec, self._gpu_bytes = checkpoint, checkpoint.spec, gpu_bytes
        self._tower_bytes = device_bytes(checkpoint)
        self.weights = cache(self._weights_by_layer)
        self._packed = cache(self._packed_by_layer)
        self._scratch_bytes = cache(self._most_scratch)

    def cards(self, choice: Choice) -> tuple[CardPlan, ...]:
        if not self._gpu_bytes:
            return ()
        spec, packed = self._spec, self._packed(choice.quantize)
        weights, on_host = (
            self.weights(choice.quantize),
            range(spec.dense_layers, spec.layers - choice.gpu_layers),
        )
        places = dict.fromkeys(packed, spec.routing.experts) | dict.fromkeys(on_host, choice.hot)
        empty = self._empty(choice, max((packed[layer].nbytes for layer in on_host), default=0))
        draft = self._draft.as_draft(choice) if self._draft and choice.drafts else None
        tower = self._tower_bytes * (choice.tower == "card")
        on_first = tower + (draft.tensor_bytes if draft else 0)
        pools = [choice.pages * paged_bytes([mixer], choice.kv_dtype) for mixer in spec.mixers]
        slots = [choice.slots * slot_bytes(spec, [layer]) for layer in range(spec.layers)]

        # A codebook's kernels need their weights on the card.
        coded = FORMATS[packed_format(self._checkpoint.tensors["token_embd"], choice.quantize)]
        embeds_from_host = bool(weights["output"]) and coded.entries != "codebook"

        def embedding_bytes(run: range) -> int:
            """If they are tied, the head is the embedding."""
            first, last = run.start == 0, run.stop == spec.layers
            return weights["token_embd"] * (first or (last and (spec.mtp or not weights["output"])))

        def end_bytes(run: range) -> int:
            head = (weights["output"] + weights["last"]) * (run.stop == spec.layers)
            return head + embedding_bytes(run) * (not embeds_from_host)

        experts = Counter({layer: places[layer] * packed[layer].nbytes for layer in packed})
        each = (weights[at] + pools[at] + slots[at] + experts[at] for at in range(spec.layers))
        before, fixed = [0, *accumulate(each)], empty.used_bytes

        def used_bytes(run: range) -> int:
            beside = on_first * (run.start == choice.cpu_layers)
            return fixed + beside + end_bytes(run) + before[run.stop] - before[run.start]

        runs = divide(
            self._gpu_bytes, [at for at in cuts(spec) if at >= choice.cpu_layers], used_bytes
        )
        return tuple(
            replace(
                empty,
                layers=run,
                gpu_bytes=size,
                weight_bytes=end_bytes(run) + sum(weights[layer] for layer in run),
                host_embedding_bytes=embedding_bytes(run) * embeds_from_host,
                pool_bytes=sum(pools[layer] for layer in run),
                slot_bytes=sum(slots[layer] for layer in run),
                packed={layer: packed[layer] for layer in run if layer in packed},
                places={layer: places[layer] for layer in run if places.get(layer)},
                draft=draft if run.start == choice.cpu_layers else None,
                tower_bytes=tower * (run.start == choice.cpu_layers),
            )
            for run, size in zip(runs, self._gpu_bytes, strict=True)
        )

    def as_draft(self, target: Choice) -> CardPlan:
        pinned = len(self._spec.expert_layers)
        whole = replace(target, gpu_layers=pinned, hot=0, cpu_layers=0, tower=None)
        return self.cards(replace(whole, step=DRAFT_STEP_TOKENS, long_step=0))[0]

    def _empty(self, choice: Choice, largest_expert: int) -> CardPlan:
        """What a card takes whatever its layers."""
        spec = self._spec
        capacity = Capacity(0, spec.max_context, choice.step, kv_dtype=choice.kv_dtype)
        # A schedule for each graph and one for other steps. MTP has graphs of its own.
        shapes = len({mixer for mixer in spec.mixers if mixer.planned_on_gpu()})
        schedules = shapes * (GRAPH_TOKENS + 1) + bool(shapes) * spec.mtp * GRAPH_TOKENS
        group = min(max(RING_SLOT_BYTES, largest_expert), largest_expert * spec.routing.experts)
        routed = (6 * spec.hidden + 8 * spec.routing.active) * bool(spec.routing.experts)
        scratch = scratch_bytes(spec.vision) if spec.vision and choice.tower == "card" else 0
        kept = 0 if choice.keeps_on_host else kept_bytes(spec)
        return CardPlan(
            layers=range(0),
            gpu_bytes=0,
            weight_bytes=0,
            pool_bytes=0,
            slot_bytes=0,
            buffer_bytes=workspace_bytes(spec, capacity)
            + mtp_bytes(spec, capacity)
            + choice.step * routed,
            scratch_bytes=max(self._scratch_bytes(choice.step), scratch),
            attention_bytes=ATTENTION_BYTES + schedules * WRAPPER_BYTES,
            ring_slot_bytes=RING_HEADER_BYTES + group if group and self._streams else 0,
            long_step_bytes=choice.long_step * (routed + kept),
            keeps_on_host=choice.keeps_on_host,
            host_embedding_bytes=0,
            packed={},
            places={},
        )

    def _weights_by_layer(self, quantize: Quantize) -> Counter[int | str]:
        """Tensors outside the layers go by name, but for those that the head reads through."""
        sizes: Counter[int | str] = Counter()
        for name, size in weight_sizes(self._checkpoint, quantize).items():
            layer, _ = split_name(name)
            outer = name if name in ("token_embd", "output") else "last"
            sizes[outer if layer is None else layer] += size
        return sizes

    def _packed_by_layer(self, quantize: Quantize) -> dict[int, PackedExpert]:
        layers = self._spec.expert_layers
        return {layer: PackedExpert.of(self._checkpoint, layer, quantize) for layer in layers}

    def _most_scratch(self, step: int) -> int:
        """That one operation takes from `Scratch`. Most of it is bfloat16."""
        spec, tensors = self._spec, self._checkpoint.tensors
        mlp = max((t.columns for name, t in tensors.items() if name.endswith("down")), default=0)
        expert = max((t.columns for name, t in tensors.items() if "down_exps" in name), default=0)
        feeding = spec.hidden + max(mlp, spec.routing.active * (expert + spec.hidden))
        widest = max(t.columns for t in tensors.values() if t.rows > 1)  # a product's input
        mixing = max(mixer.gpu_scratch_bytes(step, spec.max_context) for mixer in spec.mixers)
        return max(2 * (step + 1) * max(feeding, widest), mixing)


def kept_bytes(spec: ModelSpec) -> int:
    """For each token of a long step."""
    return 4 * sum(buffer.width for buffer in kept_buffers(spec).values())


def cuts(spec: ModelSpec) -> list[int]:
    """Where a card's layers may begin or end. The MTP layer stays with the last of the others."""
    bound = {at for at, mixer in enumerate(spec.mixers) if mixer.reads_earlier_layer()}
    for at, mixer in enumerate(spec.mixers):
        if (source := mixer.source_layer()) is not None:
            bound.update(range(source + 1, at + 1))
    return [*(at for at in range(spec.main_layers) if at not in bound), spec.layers]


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
