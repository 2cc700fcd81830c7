"""What a model is, layer by layer, as data."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

from moeray.kernels.activation import SWIGLU, Activation
from moeray.kernels.gpu.backend import AttentionKind, only_in_triton

Precision: TypeAlias = Literal["any", "q8", "exact"]  # the coarsest that --quantize may choose
Scoring: TypeAlias = Literal["softmax", "sigmoid", "sqrtsoftplus"]
Facts: TypeAlias = dict[str, Any]  # JSON that goes into cache keys, and so is a stored format


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    amplitude: float = 1.0  # multiplies cos and sin
    truncate: bool = True  # the ramp between plain and stretched pairs ends at whole pairs


@dataclass(frozen=True)
class Rope:
    dims: int
    theta: float
    adjacent_pairs: bool  # rotate (0, 1), (2, 3)...; otherwise (0, dims / 2), (1, dims / 2 + 1)...
    yarn: Yarn | None = None
    stretches: tuple[float, ...] = ()  # if any, each pair turns this many times more slowly
    lag: int = 0  # it turns a token as if that stood this many positions earlier
    backwards: bool = False  # it undoes that turn
    # M-RoPE: how many pairs turn by time, by row and by column. They take the pairs in turn.
    sections: tuple[int, ...] = ()


@dataclass(frozen=True)
class Weight:
    """A tensor that a checkpoint must have. A vector is one row."""

    rows: int
    columns: int
    precision: Precision = "any"


@dataclass(frozen=True)
class Buffer:
    """Working memory, with a row for each token of a step."""

    width: int
    dtype: Literal["float32", "int32"] = "float32"
    carried: bool = False  # a later layer reads what an earlier one left in it


@dataclass(frozen=True)
class RotatedKeys:
    """Columns of a cached row that hold heads, whose first values `rope` has turned."""

    start: int
    stop: int
    head_dims: int
    rope: Rope


@dataclass(frozen=True)
class PagedArray:
    """State that grows with the tokens. Its rows have the type that --kv-dtype gives."""

    dims: int
    keys: tuple[RotatedKeys, ...] = ()
    tokens_per_row: int = 1


@dataclass(frozen=True)
class SequenceArray:
    """State of a fixed size, in float32. `Batch`, in kernels/ops.py, says how a step treats it."""

    rows: int
    dims: int
    saved_rows: int  # the last ones, which are all that counts after a whole page


class MixerSpec(ABC):
    """The part of a layer that looks at other tokens, such as attention.

    Each kind is a frozen dataclass in models/mixers/. No other code knows the kinds: it asks them.
    """

    # Tensors that a file may hold as one, row after row.
    joined_tensors: ClassVar[Mapping[str, Sequence[str]]] = {}
    # Tensors that a file may hold although `tensors` does not ask for them.
    spare_tensors: ClassVar[Sequence[str]] = ()

    @abstractmethod
    def tensors(self, hidden: int, found: Container[str]) -> dict[str, Weight]:
        """By GGUF's names. Where files have several forms, `found` decides."""

    @abstractmethod
    def buffers(self) -> dict[str, Buffer]:
        """All layers share those of one name."""

    @abstractmethod
    def facts(self, mixers: Sequence["MixerSpec"]) -> Facts:
        """All that decides its values, among the model's `mixers`. A change orphans caches."""

    @abstractmethod
    def operations(self, depth: int, expanded: bool = False) -> int:
        """For a token with `depth` before it, besides its matrices."""

    def paged_arrays(self) -> dict[str, PagedArray]:
        return {}

    def sequence_arrays(self) -> dict[str, SequenceArray]:
        return {}

    def ropes(self) -> Sequence[Rope]:
        return ()

    def unsupported(self) -> str | None:
        """What about it the kernels cannot run."""
        return None

    def values_read(self, depth: int) -> int:
        """From the pages, by a token with `depth` before it."""
        return sum(depth // a.tokens_per_row * a.dims for a in self.paged_arrays().values())

    def expanding_operations(self) -> int:
        """For each earlier token, by a long step that then has `expanded` keys."""
        return 0

    def matrix_bytes(self, name: str, stored: str, packed: str) -> int | None:
        """Of a matrix that it rearranges while loading, given its formats."""
        return None

    def cpu_only_bytes(self) -> int:
        """Of weights that it derives for the CPU's kernels."""
        return 0

    def gpu_attention(self) -> AttentionKind | None:
        """What decides its kernels there, if it is attention."""
        return None

    def planned_on_gpu(self) -> bool:
        """Whether FlashInfer keeps a schedule for it."""
        kind = self.gpu_attention()
        return kind is not None and not only_in_triton(kind)

    def gpu_scratch_bytes(self, step_tokens: int, context: int) -> int:
        return 0

    def reads_earlier_layer(self) -> bool:
        """Whether it takes a buffer as the layer before left it, and so needs the same device."""
        return False

    def source_layer(self) -> int | None:
        """An earlier layer whose paged arrays it reads, on the same device."""
        return None


@dataclass(frozen=True)
class PageStack:
    """One array of a page: that of every layer that declares it alike, in order."""

    name: str  # as those layers know it
    array: PagedArray
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Routing:
    experts: int
    active: int
    scoring: Scoring
    normalize: bool  # make the chosen weights sum to one, before `scale`
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1  # a group scores the sum of this many of its best experts
    deferred: int = 0  # of the active ones, this many lightest join the next layer's output
    token_layers: int = 0  # the leading layers, whose experts a table gives for each token id


NO_ROUTING = Routing(0, 0, "softmax", normalize=False)  # where every layer is dense


@dataclass(frozen=True)
class Streams:
    """Several residual streams. Sublayers read and write them through gates, in place of norms."""

    count: int
    rank: int  # of the projection that makes the gates for reading


@dataclass(frozen=True)
class HyperConnections:
    """Several residual streams, which each sublayer reads through a norm, mixes and adds to."""

    count: int
    rounds: int  # Sinkhorn's, which make the mix
    eps: float
    # How the head reads them. With "lagging", all read by the weights of the sublayer before.
    head: Literal["learned", "mean", "lagging"]
    in_mtp: bool = True  # or the MTP layer has an ordinary residual

    @property
    def lags(self) -> bool:
        return self.head == "lagging"

    @property
    def weights(self) -> int:
        """Of a sublayer, for each token: to read, to write and to mix."""
        return self.count * (2 + self.count)

    def parts(self, hidden: int) -> int:
        """Into which the projection that makes those weights is cut."""
        return self.count * hidden // math.gcd(self.count * hidden, 1024)


@dataclass(frozen=True)
class NgramTable:
    """Embeddings of the latest tokens' n-grams, which are added to the streams before one layer.

    There are as many heads for each length of n-gram, from 2 on. Each has its own rows.
    """

    layer: int
    multipliers: tuple[int, ...]  # of each id in the longest n-gram, the newest first
    head_starts: tuple[int, ...]
    head_rows: tuple[int, ...]
    head_dims: int
    taps: int  # of its convolution; 0 if it has none
    end_token: int  # it stands for the tokens before the first
    restarts: bool = True  # n-grams start again after `end_token`
    token_map: bytes = field(default=b"", repr=False)  # int32: the id that each is hashed as

    @property
    def longest(self) -> int:
        """It is also the convolution's dilation."""
        return len(self.multipliers)

    @property
    def dims(self) -> int:
        return len(self.head_rows) * self.head_dims

    @property
    def reach(self) -> int:
        return max(self.taps - 1, 0) * self.longest


@dataclass(frozen=True)
class Rounded:
    """A picture is stretched to whole tokens, and scaled if its area is out of bounds."""

    least_pixels: int
    most_pixels: int


@dataclass(frozen=True)
class Padded:
    """A picture is shrunk if it has too many patches, and padded with black to whole tokens."""

    most_patches: int
    most_along_side: int


@dataclass(frozen=True)
class Cut:
    """A picture is scaled to a longest side, and cut into square tiles. An overview follows."""

    longest_side: int
    tile_side: int


@dataclass(frozen=True)
class PatchRope:
    """Half of a head's pairs turn by a patch's row, and half by its column."""

    theta: float
    adjacent_pairs: bool
    order: Literal["rows first", "columns first", "alternating"]  # the last starts with a column


@dataclass(frozen=True)
class VisionSpec:
    """A vision transformer, the *tower*, and how pictures are prepared for it.

    The fields' names and values go into the cache keys of images.
    """

    placeholder: str  # the token that a template writes for a picture, and that embeddings replace
    sizing: Rounded | Padded | Cut
    mean: tuple[float, ...]  # of each colour, from 0 to 1
    deviation: tuple[float, ...]
    patch: int  # pixels along a side
    merge: int  # patches along a token's side
    layers: int
    hidden: int
    heads: int
    inner: int  # the width of a layer's feed-forward
    norm_eps: float
    grid: int  # learned positions along a side
    interpolation: Literal["bilinear", "bicubic"]  # of those
    rope: PatchRope | None
    out_dims: int
    most_tokens: int | None = None  # for a picture, if the user allows fewer than `sizing` does

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * self.merge


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden: int
    mixers: tuple[MixerSpec, ...]  # one for each layer
    dense_layers: int  # the leading layers, which have no routed experts
    max_context: int
    norm_eps: float
    routing: Routing
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    activation: Activation = SWIGLU
    streams: Streams | HyperConnections | None = None
    tables: tuple[NgramTable, ...] = ()  # before different layers
    mtp: bool = False  # the last of `layers` only drafts: it is the multi-token prediction layer
    vision: VisionSpec | None = None
    # Without `vision`: what to tell someone who sends an image.
    why_no_vision: str = field(default="This model has no vision tower.", compare=False)

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @property
    def stream_dims(self) -> int:
        """Of all the streams."""
        return self.hidden * (self.streams.count if self.streams else 1)

    @property
    def residual_dims(self) -> int:
        """Weights that lag follow the streams, on a cache line of their own."""
        lags = isinstance(self.streams, HyperConnections) and self.streams.lags
        return self.stream_dims + 16 * lags

    @property
    def mtp_streams(self) -> Streams | HyperConnections | None:
        plain = isinstance(self.streams, HyperConnections) and not self.streams.in_mtp
        return None if plain else self.streams

    @property
    def mtp_dims(self) -> int:
        """Of the hidden state that the MTP layer takes."""
        return self.residual_dims if self.mtp_streams else self.hidden

    def table_before(self, layer: int) -> NgramTable | None:
        return next((table for table in self.tables if table.layer == layer), None)

    @property
    def main_layers(self) -> int:
        return self.layers - self.mtp

    @property
    def expert_layers(self) -> range:
        return range(self.dense_layers, self.layers)

    def defers(self, layer: int) -> bool:
        """The last layer has none after it for late experts to join."""
        return bool(self.routing.deferred) and self.dense_layers <= layer < self.main_layers - 1

    @property
    def attention_kinds(self) -> list[AttentionKind]:
        return list(dict.fromkeys(filter(None, (mixer.gpu_attention() for mixer in self.mixers))))

    @cached_property
    def has_sequence_state(self) -> bool:
        return any(table.taps for table in self.tables) or any(
            mixer.sequence_arrays() for mixer in self.mixers
        )

    @cached_property
    def page_stacks(self) -> dict[str, PageStack]:
        """By their names in stored blocks. Further shapes of "kv" are "kv.1", "kv.2" and so on."""
        layers: dict[tuple[str, PagedArray], list[int]] = {}
        for layer, mixer in enumerate(self.mixers):
            for declared in mixer.paged_arrays().items():
                layers.setdefault(declared, []).append(layer)
        stacks, seen = {}, Counter[str]()
        for (name, array), own in layers.items():
            stored = f"{name}.{seen[name]}" if seen[name] else name
            stacks[stored] = PageStack(name, array, tuple(own))
            seen[name] += 1
        return stacks


def unless_default(**values: tuple[Any, Any]) -> Facts:
    """From (value, default) pairs. Facts leave out defaults, so a new setting orphans no cache."""
    return {name: value for name, (value, default) in values.items() if value != default}
