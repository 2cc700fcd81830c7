"""What goes into the memory of an attention worker's GPUs, and of their host."""

from dataclasses import dataclass, replace

from moeray.kernels.gpu.limits import ATTENTION_BYTES, GRAPH_TOKENS, WRAPPER_BYTES
from moeray.workers.experts.packed import PackedExpert
from moeray.workers.planning.plan import GB, Plan, draft_capacity
from moeray.workers.spec import ModelSpec

RELAY_TOKENS = 1024
RING_SLOTS = 4
RING_SLOT_BYTES = 200 << 20
RING_HEADER_BYTES = 4096  # a group's expert ids
CUDA_BYTES = 800 << 20  # on a GPU: the context, kernels, graphs and small temporaries
TORCH_BYTES = 2 * GB  # on the host


@dataclass(frozen=True)
class CardPlan:
    """One GPU, which runs a range of the layers and holds their KV."""

    layers: range
    gpu_bytes: int  # what may be used
    weight_bytes: int
    pool_bytes: int
    buffer_bytes: int
    scratch_bytes: int
    slot_bytes: int  # of the ring
    packed: dict[int, PackedExpert]  # by layer
    places: dict[int, int]  # how many experts of each layer are on the GPU, if any
    draft: "CardPlan | None" = None  # a draft model, whole, beside these layers

    @property
    def resident_expert_bytes(self) -> int:
        return sum(count * self.packed[layer].nbytes for layer, count in self.places.items())

    @property
    def tensor_bytes(self) -> int:
        working = self.buffer_bytes + self.scratch_bytes + RING_SLOTS * self.slot_bytes
        attention = ATTENTION_BYTES + (GRAPH_TOKENS + 1) * WRAPPER_BYTES
        return (
            self.weight_bytes + self.pool_bytes + self.resident_expert_bytes + working + attention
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
class GpuPlan(Plan):
    """The fields of `Plan` describe the host. Every attention worker has the same `cards`."""

    cards: tuple[CardPlan, ...]
    host_layers: tuple[int, ...]  # those that the expert workers hold

    @property
    def resident_expert_bytes(self) -> int:
        return sum(card.resident_expert_bytes for card in self.cards)

    def of_draft(self, spec: ModelSpec) -> "GpuPlan":
        """For loading the draft model onto the first card."""
        card = self.cards[0].draft
        assert card
        capacity = draft_capacity(spec, self.capacity)
        return replace(self, capacity=capacity, cards=(card,), host_layers=())
