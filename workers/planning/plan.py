"""What goes into the memory of a host, and of its GPUs if it has any."""

from dataclasses import dataclass, replace
from pathlib import Path

from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.experts.residency import Paging
from moeray.workers.models.buffers import lasting_buffers
from moeray.workers.models.step import Capacity
from moeray.workers.spec import Buffer, ModelSpec

GB = 10**9
RUNTIME_BYTES = 5 * GB // 2  # Ray and the Python processes, with the next
BLOCK_STORE_BYTES = 512 << 20  # of the object store, for KV blocks on their way to the cache
DRAFT_STEP_TOKENS = 512
RING_SLOTS = 4
RING_HEADER_BYTES = 4096  # a group's expert ids
BRIDGE_BYTES = 32 << 20  # on the host, for copies between cards
CUDA_BYTES = 800 << 20  # on a GPU: the context, kernels, graphs and small temporaries


def kept_buffers(spec: ModelSpec) -> dict[str, Buffer]:
    """What a long step keeps of each token, beside its experts' input and sum.

    A plain residual is not among them: it lies in the sum's place, and the experts add to it.
    """
    plain = not (spec.streams or spec.routing.deferred)
    return {n: b for n, b in lasting_buffers(spec).items() if not (plain and n == "residual")}


@dataclass(frozen=True)
class CardPlan:
    """One GPU, which runs a range of the layers and holds their KV."""

    layers: range
    gpu_bytes: int  # what may be used
    weight_bytes: int
    pool_bytes: int
    slot_bytes: int
    buffer_bytes: int
    scratch_bytes: int
    attention_bytes: int  # its workspace and schedules
    ring_slot_bytes: int  # 0 if it streams nothing
    long_step_bytes: int
    keeps_on_host: bool  # a long step's `kept_buffers`
    host_embedding_bytes: int  # if it reads the embedding from the host's memory
    packed: dict[int, PackedExpert]  # by layer
    places: dict[int, int]  # how many experts of each layer are on the GPU, if any
    draft: "CardPlan | None" = None  # a draft model, whole, beside these layers
    tower_bytes: int = 0  # its buffers and one layer's weights, if it runs here

    @property
    def resident_expert_bytes(self) -> int:
        return sum(count * self.packed[layer].nbytes for layer, count in self.places.items())

    @property
    def tensor_bytes(self) -> int:
        working = (
            self.slot_bytes
            + self.buffer_bytes
            + self.scratch_bytes
            + self.long_step_bytes
            + RING_SLOTS * self.ring_slot_bytes
        )
        return (
            self.weight_bytes
            + self.pool_bytes
            + self.resident_expert_bytes
            + working
            + self.attention_bytes
            + self.tower_bytes
        )

    @property
    def draft_bytes(self) -> int:
        return self.draft.tensor_bytes if self.draft else 0

    @property
    def kv_bytes(self) -> int:
        return self.pool_bytes + (self.draft.pool_bytes if self.draft else 0)

    @property
    def used_bytes(self) -> int:
        return self.tensor_bytes + self.draft_bytes + CUDA_BYTES

    @property
    def spare_bytes(self) -> int:
        return self.gpu_bytes - self.used_bytes


@dataclass(frozen=True)
class Plan:
    """Every attention worker is alike. One that has no `cards` runs on the CPU."""

    capacity: Capacity
    quantize: Quantize = None
    cards: tuple[CardPlan, ...] = ()
    gpu_layers: int = 0  # the last ones, whose experts only a GPU holds
    attention_workers: int = 1
    resident: int | None = None  # each layer's experts in RAM, if the others stay on the disk
    disk_rate: float = 0  # in bytes per second, if so
    # In the host's memory, as the planner has counted them:
    attention_bytes: int = 0  # one worker's weights, buffers and slots
    image_bytes: int = 0  # of those, what is taken only once an image comes
    router_bytes: int = 0  # for pictures; the rest is in RUNTIME_BYTES
    kv_bytes: int = 0  # one worker's pool, whose pages take memory only once they are used
    expert_bytes: tuple[int, ...] = ()  # by expert worker; by attention worker if there are none
    crossing_bytes: int = 0  # in the object store: the inputs and sums of large batches

    @property
    def cpu_layers(self) -> int:
        """The first ones, for which no card has room."""
        return self.cards[0].layers.start if self.cards else 0

    @property
    def tower_on_card(self) -> bool:
        """On the first. Otherwise it runs on attention's cores."""
        return any(card.tower_bytes for card in self.cards)

    @property
    def object_store_bytes(self) -> int:
        return BLOCK_STORE_BYTES + self.crossing_bytes

    @property
    def total_bytes(self) -> int:
        attention = self.attention_workers * (self.attention_bytes + self.kv_bytes)
        others = self.crossing_bytes + self.router_bytes + RUNTIME_BYTES
        return attention + sum(self.expert_bytes) + others

    @property
    def resident_expert_bytes(self) -> int:
        return sum(card.resident_expert_bytes for card in self.cards)

    def paging(self, folder: Path | None = None) -> Paging | None:
        return None if self.resident is None else Paging(self.resident, folder)

    def disk_share(self, spec: ModelSpec) -> float:
        """Of the experts of the `host_layers`."""
        return 0 if self.resident is None else 1 - self.resident / spec.routing.experts

    def host_layers(self, spec: ModelSpec) -> range:
        """Those whose experts the CPU computes."""
        return range(spec.dense_layers, spec.layers - self.gpu_layers)

    def of_draft(self, draft: ModelSpec) -> "Plan":
        """A draft model is whole where attention runs: on its cores, or on its first GPU.

        It has a page for each of the target's.
        """
        context = min(self.capacity.context, draft.max_context)
        capacity = replace(
            self.capacity, context=context, step_tokens=DRAFT_STEP_TOKENS, long_step_tokens=0
        )
        cards = tuple(card.draft for card in self.cards if card.draft)
        return Plan(capacity, self.quantize, cards, len(draft.expert_layers) if cards else 0)
