"""The plan that some settings give, and how far it could grow."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize, weight_sizes
from moeray.workers.experts.mailbox import RELAY_TOKENS, largest_batch, token_bytes
from moeray.workers.experts.paged import paged_shard_bytes
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.models.buffers import carried_buffers, workspace_bytes
from moeray.workers.models.images import held_tokens
from moeray.workers.models.mtp import mtp_bytes
from moeray.workers.models.pages import mtp_hidden_bytes, page_bytes, paged_bytes
from moeray.workers.models.slots import slot_bytes
from moeray.workers.models.step import Capacity
from moeray.workers.planning.cards import CardSizes, kept_bytes
from moeray.workers.planning.choice import Choice
from moeray.workers.planning.plan import BRIDGE_BYTES, GB, RING_SLOTS, Plan
from moeray.workers.vision.sizes import weight_bytes, working_bytes
from moeray.workers.vision.tiles import most_tile_tokens, pixel_bytes

TORCH_BYTES = 2 * GB  # on the host
PIXEL_COPIES = 3  # one of an image's, and the link's buffer, which grows by doubling
DECODING_BYTES = 2 * GB  # in the router: 1.2 for the largest picture, and the larger bodies
ROUND_TOKENS = 1024
MOST_TOKENS = 1 << 40


class Sizes:
    """With no `expert_workers`, each attention worker holds the experts; with None, other hosts."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        draft: Checkpoint | None,
        gpu_bytes: Sequence[int],
        expert_workers: int | None,
        available: int,
    ) -> None:
        self.spec, self.available = checkpoint.spec, available
        self._checkpoint, self._draft, self._expert_workers = checkpoint, draft, expert_workers
        self._cards = CardSizes(checkpoint, gpu_bytes, draft, streams=expert_workers is not None)
        self._carried_bytes = 4 * sum(each.width for each in carried_buffers(self.spec).values())
        self._tower_bytes = weight_bytes(checkpoint).total()
        self._shards = cache(self._slices_of_layer)
        self._weights = cache(self._cpu_weights)

    def plan(self, choice: Choice) -> Plan:
        """With buffers for the model's longest context."""
        spec, cards = self.spec, self._cards.cards(choice)
        capacity = Capacity(
            choice.pages,
            spec.max_context,
            choice.step,
            kv_dtype=choice.kv_dtype,
            slots=choice.slots,
            long_step_tokens=choice.long_step,
            growth=choice.growth,
        )
        plan = Plan(capacity, choice.quantize, cards, choice.gpu_layers, choice.attention_workers)
        own, page = self._beside_cards(plan) if cards else self._on_cpu(plan, choice.drafts)
        images = self._image_bytes(choice, capacity)
        shards = tuple(self._shard(at, plan, choice.resident) for at in range(self._slices))
        slots = choice.attention_workers * (self._expert_workers or 0)
        return replace(
            plan,
            resident=choice.resident,
            crossing_bytes=slots * largest_batch(spec, slots) * token_bytes(spec),
            attention_bytes=own + images,
            image_bytes=images,
            router_bytes=self._router_bytes(choice),
            kv_bytes=choice.pages * page,
            expert_bytes=shards if self._expert_workers else shards * choice.attention_workers,
        )

    def fits(self, choice: Choice) -> bool:
        plan = self.plan(choice)
        return plan.total_bytes <= self.available and all(c.spare_bytes >= 0 for c in plan.cards)

    def fits_on_cards(self, choice: Choice) -> bool:
        return all(card.spare_bytes >= 0 for card in self._cards.cards(choice))

    def host_pages(self, choice: Choice) -> int:
        """The most that the host has room for, in each worker's pool."""
        plan = self.plan(choice)
        spare, pools = self.available - plan.total_bytes, plan.attention_workers * plan.kv_bytes
        return choice.pages + spare * choice.pages // pools if pools else MOST_TOKENS // PAGE_TOKENS

    def most_tokens(self, choice: Choice, limit: int) -> int:
        """`limit` if a pool of that size fits. Otherwise a round number that does, or 0."""
        if self.fits(replace(choice, tokens=limit)):
            return limit
        sizes = range(ROUND_TOKENS, min(limit, MOST_TOKENS), ROUND_TOKENS)
        return largest(sizes, lambda tokens: self.fits(replace(choice, tokens=tokens))) or 0

    def longest_context(self, choice: Choice, limit: int) -> int:
        """The same, with a tenth of the host's room unused, since other programs come and go."""
        roomy = self.host_pages(choice) * PAGE_TOKENS * 9 // 10 // ROUND_TOKENS * ROUND_TOKENS
        return self.most_tokens(choice, min(limit, roomy)) if roomy > 0 else 0

    @property
    def _slices(self) -> int:
        return 0 if self._expert_workers is None else self._expert_workers or 1

    def _shard(self, index: int, plan: Plan, resident: int | None) -> int:
        layers = [self._shards(index, plan.quantize, at) for at in plan.host_layers(self.spec)]
        if resident is None:
            return sum(total for total, _ in layers)
        return paged_shard_bytes([most for _, most in layers], resident, self.spec.hidden)

    def _slices_of_layer(self, index: int, quantize: Quantize, layer: int) -> tuple[int, int]:
        """The bytes of all, and of the largest."""
        sizes = ShardSlice(self._checkpoint, index, self._slices, quantize).sizes(layer)
        return sum(sizes), max(sizes)

    def _image_bytes(self, choice: Choice, capacity: Capacity) -> int:
        """The tower, the embeddings that are held, and the largest image on its way to them."""
        if not ((vision := self.spec.vision) and choice.tower):
            return 0
        most = most_tile_tokens(vision)
        held = 2 * vision.out_dims * held_tokens(most, capacity.longest_step, capacity.context)
        passing = most * (4 * vision.out_dims + PIXEL_COPIES * 3 * vision.token_side**2)
        return held + passing + self._tower_bytes + working_bytes(vision) * (choice.tower == "cpu")

    def _router_bytes(self, choice: Choice) -> int:
        if not ((vision := self.spec.vision) and choice.tower):
            return 0
        return pixel_bytes(vision, min(choice.tokens, self.spec.max_context)) + DECODING_BYTES

    def _beside_cards(self, plan: Plan) -> tuple[int, int]:
        """What an attention worker takes of the host: once, and for each page."""
        spec, capacity, cards = self.spec, plan.capacity, plan.cards
        own = TORCH_BYTES + BRIDGE_BYTES * (len(cards) > 1)
        own += max(self._slices, 1) * RELAY_TOKENS * token_bytes(spec)  # the GPUs' mailboxes
        for card in cards:
            own += RING_SLOTS * card.ring_slot_bytes + card.host_embedding_bytes
            own += capacity.long_step_tokens * kept_bytes(spec) * card.keeps_on_host
        # A step on its way to the next card or to MTP, and two long ones that have left a card.
        copies = 3 if spec.mtp else 2 * (len(cards) > 1 or bool(plan.cpu_layers))
        own += self._carried_bytes * (copies * capacity.step_tokens + 2 * capacity.long_step_tokens)
        if not (first := range(plan.cpu_layers)):
            return own, mtp_hidden_bytes(spec)
        weights, mixers = self._cards.weights(plan.quantize), spec.mixers[: len(first)]
        own += weights["token_embd"] + sum(weights[layer] for layer in first)
        own += sum(mixer.cpu_only_bytes() for mixer in mixers) + workspace_bytes(spec, capacity)
        own += capacity.slots * slot_bytes(spec, first)
        return own, mtp_hidden_bytes(spec) + paged_bytes(mixers, capacity.kv_dtype)

    def _on_cpu(self, plan: Plan, drafts: bool) -> tuple[int, int]:
        models = [(self.spec, plan.capacity)]
        if self._draft and drafts:
            models.append((self._draft.spec, plan.of_draft(self._draft.spec).capacity))
        own = self._weights(plan.quantize, drafts)
        if (step := plan.capacity.step_tokens) > plan.capacity.usual_step:
            own += 2 * step * self._carried_bytes  # two such steps may be paused
        for spec, capacity in models:
            own += workspace_bytes(spec, capacity) + mtp_bytes(spec, capacity)
            own += capacity.slots * slot_bytes(spec)
        return own, sum(page_bytes(spec, capacity.kv_dtype) for spec, capacity in models)

    def _cpu_weights(self, quantize: Quantize, drafts: bool) -> int:
        def size(checkpoint: Checkpoint) -> int:
            derived = sum(mixer.cpu_only_bytes() for mixer in checkpoint.spec.mixers)
            return sum(weight_sizes(checkpoint, quantize).values()) + derived

        draft = self._draft if drafts else None
        beside = size(draft) + ShardSlice(draft, quantize=quantize).nbytes() if draft else 0
        return size(self._checkpoint) + beside


def largest(values: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Of rising `values`, all of which fit up to some point."""
    count = bisect_left(values, True, key=lambda value: not fits(value))
    return values[count - 1] if count else None
