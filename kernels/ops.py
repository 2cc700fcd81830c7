"""The operations that the decoder is written in. Each device implements them once.

A `Tensor` is a NumPy array on the CPU and a torch tensor on a GPU. Activations are float32,
[tokens, dims] or [tokens, heads, dims]; any axis but the last may be strided. An operation
writes to its `out` argument and never reads a result back to the host.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from moeray.kernels.activation import Activation
from moeray.kernels.matrix import Matrix

PAGE_TOKENS = 64
REWIND_TOKENS = 16
RING_ROWS = 2 * REWIND_TOKENS  # of a slot's recent tokens, each in row position % RING_ROWS

Tensor: TypeAlias = Any
Weights: TypeAlias = Any  # whatever the device's `place` methods return


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens belong. A sequence's tokens are adjacent and in order.

    State of a fixed size is in slots. An operation goes on from what a sequence's slot holds, or
    from nothing at position 0. After a step that gave a slot up to REWIND_TOKENS, the next may
    start at any of them. More tokens advance it for good.
    """

    positions: Tensor  # [tokens] int32
    owners: Tensor  # [tokens] int32, rows of `page_table`, counting up from 0
    page_table: Tensor  # [sequences, pages] int32
    slots: Tensor = None  # [tokens] int32
    # [tokens] int32: a slot that gets the state after the token, which must end a page; or -1
    snapshots: Tensor = None


@dataclass(frozen=True)
class LatentMatrices:
    """MLA's up-projections, head after head."""

    heads: int
    absorb: Matrix  # [heads * kv rank, nope]: a query to the latent's space
    value: Matrix  # [heads * value dims, kv rank]
    expand: Matrix  # [heads * (nope + value dims), kv rank] BF16: a latent to its keys and values


@dataclass(frozen=True)
class DeltaInputs:
    queries: Tensor  # [tokens, key heads, dims]
    keys: Tensor
    values: Tensor  # [tokens, value heads, dims]
    rates: Tensor  # [tokens, value heads]
    decays: Tensor  # the same, or by channel [tokens, value heads * dims]
    decay_scales: Tensor  # [value heads], negative
    decay_biases: Tensor  # one for each of a token's decays
    tiled: bool  # value head j reads key head j % key heads, and not j // (values to a key)
    decay_floor: float = 0.0  # if not 0, each channel of a key has a decay of its own


@dataclass(frozen=True)
class DeltaState:
    """Each is [slots, value heads, values]. csrc/recurrent/delta_rule.h describes them."""

    matrices: Tensor
    folded: Tensor
    log: Tensor

    @staticmethod
    def widths(dims: int, by_channel: bool = False) -> dict[str, int]:
        log = RING_ROWS * ((2 + by_channel) * dims + 16)
        return {"matrices": dims * dims, "folded": dims // 32, "log": log}


@dataclass(frozen=True)
class SlidingWindow:
    """A row is every key head and then every value head, or one head that is both."""

    rows: Tensor  # [tokens, dims], of this step
    ring: Tensor  # as `remember` fills it
    size: int  # tokens, with the one that attends
    first: int = 0  # no later token sees those before this position


@dataclass(frozen=True)
class CompressedRows:
    """Like a window's rows, one for each finished group of tokens."""

    cache: Tensor  # a group that spans pages has its row in the last
    group: int
    chosen: Tensor = None  # from `choose_rows`; without it, a token sees them all


@dataclass(frozen=True)
class Blocks:
    chosen: Tensor  # [tokens, blocks] int32
    size: int  # rows


@dataclass(frozen=True)
class StreamWeighing:
    scales: Tensor  # one for each weight
    biases: Tensor
    rounds: int  # Sinkhorn's
    eps: float
    norm_eps: float


class Router(Protocol):
    """How experts are chosen; `Routing` in the model's spec explains the fields."""

    @property
    def scoring(self) -> str: ...
    @property
    def normalize(self) -> bool: ...
    @property
    def scale(self) -> float: ...
    @property
    def groups(self) -> int: ...
    @property
    def kept_groups(self) -> int: ...
    @property
    def group_best(self) -> int: ...


class Ops(Protocol):
    on_host: bool  # `run` returns when it is done, and `read` copies nothing

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        """`dtype` is float32, int32, uint8 or bfloat16 (which the host sees as uint16)."""

    def write(self, values: NDArray[Any], out: Tensor) -> None:
        """Copy from the host."""

    def read(self, tensor: Tensor) -> NDArray[Any]:
        """Wait for the device, and return the values. They may share the tensor's memory."""

    def shortlist(self, logits: Tensor, count: int, sharpness: NDArray[Any]) -> Tensor:
        """Unless `on_host`. For each row, as float32, one after the other:

        the ids of `count` largest logits, in order; those logits; their least, the floor; the
        row's least; and for each of the row's `sharpness`, [rows, sums] float32, the sum of
        exp(sharpness * (logit - floor)) over the other tokens.
        """

    def place(self, matrix: Matrix, groups: int = 1) -> Weights:
        """Several `groups` are for `project_groups`."""

    def place_latent(self, matrices: LatentMatrices) -> Weights: ...

    def run(
        self, key: Hashable, lengths: Sequence[tuple[int, int]], work: Callable[[], None]
    ) -> None:
        """Do one step's operations, or replay those recorded under the same `key`.

        Steps with equal keys differ only in what their tensors hold. `lengths` gives each
        sequence's new and total tokens, for a device that plans attention on the host.
        """

    def embed(self, table: Weights, tokens: Tensor, scale: float, out: Tensor) -> None: ...

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None: ...

    def copy(self, x: Tensor, out: Tensor) -> None: ...

    def add(self, x: Tensor, scale: float, out: Tensor) -> None:
        """out += scale * x"""

    def add_bias(self, bias: Tensor, out: Tensor) -> None:
        """Add `bias`, [dims], to every row."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """A row may be several runs as long as `weight`, each normed alone. `out` may be `x`."""

    def project(self, x: Tensor, *products: tuple[Weights, Tensor]) -> None:
        """out = x @ matrix.T for each (matrix, out)."""

    def project_groups(self, x: Tensor, matrix: Weights, out: Tensor) -> None:
        """Both are [tokens, groups, dims]. Each group has its own run of the matrix's rows."""

    def mlp(
        self,
        x: Tensor,
        gate: Weights,
        up: Weights,
        down: Weights,
        activation: Activation,
        out: Tensor,
    ) -> None:
        """out = down(activation(gate(x), up(x)))"""

    def route(
        self, logits: Tensor, bias: Tensor, router: Router, ids: Tensor, weights: Tensor
    ) -> None:
        """Fill `ids` and `weights`, [tokens, active], best first. `bias` only sways the choice."""

    def route_by_token(
        self,
        logits: Tensor,
        table: Tensor,
        tokens: Tensor,
        router: Router,
        ids: Tensor,
        weights: Tensor,
    ) -> None:
        """The same, with the ids in each token's row of `table`, [vocabulary, active] float32."""

    def add_rows(self, table: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        """Add each token's weighted sum of table[ids]. A negative id is skipped."""

    def defer(self, weights: Tensor, count: int, ids: Tensor, late: Tensor) -> None:
        """Move each token's `count` lightest experts from `ids` to the same places in `late`.

        Every other place gets -1. Of equal weights, the last is the lightest.
        """

    def rotate(self, x: Tensor, cos_sin: Tensor, adjacent_pairs: bool) -> None:
        """Apply rope to [tokens, heads, dims], in place.

        A row of `cos_sin` is cosines, then sines.
        """

    def store(self, x: Tensor, batch: Batch, cache: Tensor) -> None:
        """Put each token's row in its place in `cache`: [pages, rows] rows of kv.py.

        Where a row stands for a group of tokens, it is that of the group's last.
        """

    def copy_pages(self, cache: Tensor, pages: Tensor, out: Tensor) -> None:
        """out = cache[pages]. The two do not overlap."""

    def attend_grouped(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        out: Tensor,
        sinks: Tensor = None,
    ) -> None:
        """Causal attention. A cached row is every key head, then every value head.

        A head's sink is the score of a further key, whose value is zero.
        """

    def attend_all(
        self, queries: Tensor, cache: Tensor, length: int, scale: float, out: Tensor
    ) -> None:
        """Each query sees all the first `length` rows of a bfloat16 cache, in its pages' order.

        A row has a key head for each query head, and then as many value heads.
        """

    def attend_window(
        self,
        queries: Tensor,
        window: SlidingWindow,
        batch: Batch,
        sinks: Tensor,
        scale: float,
        out: Tensor,
        compressed: CompressedRows | None = None,
    ) -> None:
        """One softmax over both, with the window's rows in bfloat16. `out` may be `queries`."""

    def attend_latent(
        self, queries: Tensor, up: Weights, cache: Tensor, batch: Batch, scale: float, out: Tensor
    ) -> None:
        """Causal MLA, from [tokens, heads, nope + rope] to [tokens, heads, value dims].

        A cached row starts with the latent and the rope key, which may have no values.
        """

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
        """`out` may be `x`."""

    def choose(
        self, queries: Tensor, weights: Tensor | None, cache: Tensor, batch: Batch, chosen: Tensor
    ) -> None:
        """Fill `chosen`, [tokens, top] int32, with the best positions that each token can see.

        A position's key ends its cached row, and scores the sum over heads of
        weight * max(query . key, 0). Without `weights`, each is 1. Of equal scores the earlier
        wins. On the CPU the positions ascend, and -1 follows them if there are fewer than `top`.

        Where a key stands for a group of tokens, whole groups are chosen, and the positions of the
        token's unfinished group follow. `top` then has room for all but one of a further group.
        """

    def choose_rows(
        self,
        queries: Tensor,
        weights: Tensor,
        cache: Tensor,
        batch: Batch,
        chosen: Tensor,
        among: Blocks | None = None,
    ) -> None:
        """As `choose`, but it gives the numbers of finished groups. They may be kept to blocks."""

    def choose_blocks(
        self, queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, blocks: Blocks
    ) -> None:
        """As `choose_rows`. A block scores as its best row, and the newest is always chosen."""

    def attend_sparse(
        self,
        queries: Tensor,
        up: Weights,
        cache: Tensor,
        batch: Batch,
        chosen: Tensor,
        group: int,
        scale: float,
        out: Tensor,
    ) -> None:
        """`attend_latent` over the positions that `choose` gave, in this layer or an earlier."""

    def attend_groups(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        chosen: Tensor,
        group: int,
        scale: float,
        out: Tensor,
    ) -> None:
        """`attend_grouped` over the positions that `choose` gave, in groups of that many."""

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        dilation: int,
        silu: bool,
        history: Tensor,
        batch: Batch,
        out: Tensor,
    ) -> None:
        """A causal convolution of each channel. `taps` is [taps, channels], the oldest first.

        `history` is [slots, RING_ROWS, channels]. A snapshot gets the rows that the taps reach.
        """

    def remember(self, x: Tensor, reach: int, ring: Tensor, batch: Batch) -> None:
        """Keep what later tokens read of `x`, up to `reach` back, in row position % rows.

        `ring` is [slots, rows, dims], with REWIND_TOKENS more rows than `reach`, and at least
        RING_ROWS. A snapshot gets the rows within reach, and in a longer ring zeros for the others.
        """

    def compress(
        self, x: Tensor, biases: Tensor, history: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """The last token of each group gets its tokens' mean, and the others get zeros.

        A row of `x` is values, then their gates. In each channel, the mean is weighted by the
        softmax of gate + bias. `biases` is [group, values]. With twice as many values as `out`, a
        group's tokens give their second half, and those of the group before their first.
        `history` is a ring, which it fills as `remember` does.
        """

    def delta_rule(self, x: DeltaInputs, state: DeltaState, batch: Batch, out: Tensor) -> None:
        """For each value head and token, with a matrix S of keys by values:

        S *= exp(decay_scale * softplus(decay + decay_bias))
        S += outer(key, sigmoid(rate) * (value - key @ S))
        out = query @ S

        By channel, each row of S is instead multiplied by
        exp(decay_floor * sigmoid(-decay_scale * (decay + decay_bias))).

        A snapshot gets `matrices` and `folded`.
        """

    def gate(self, gates: Tensor, silu: bool, x: Tensor) -> None:
        """x *= sigmoid(gates), or silu(gates). They may be one tensor."""

    def gelu(self, x: Tensor, exact: bool) -> None:
        """In place. Unless `exact`, it is the approximation by tanh."""

    def gate_by_dot(self, hidden: Tensor, weight: Tensor, x: Tensor) -> None:
        """Multiply each row of `x` by sigmoid(hidden . weight)."""

    def gate_by_match(self, keys: Tensor, queries: Tensor, value: Tensor, out: Tensor) -> None:
        """For each stream, out = value * sigmoid(the signed root of key . query / sqrt(dims))."""

    def sum_streams(self, streams: Tensor, out: Tensor) -> None:
        """From [tokens, streams, dims] to [tokens, dims]."""

    def weigh_streams(
        self, streams: Tensor, products: Tensor, how: StreamWeighing, out: Tensor
    ) -> None:
        """From `products`, [tokens, parts, at least as many as out], to weights for n streams.

        logits = the parts' sum / the RMS of all the streams * scales + biases
        The first n become sigmoid + eps, for reading. If more follow, n stay as they are, for
        writing. The last n * n become a mix: the softmax of each row + eps, and then, for each
        round, rows (but for the first round) and columns divided by their sums + eps.
        """

    def read_streams(self, streams: Tensor, reads: Tensor, mixes: Tensor, out: Tensor) -> None:
        """out = the streams' weighted sum. Then streams = mix.T @ streams, if there is a mix."""

    def add_to_streams(self, x: Tensor, gates: Tensor, streams: Tensor) -> None:
        """Each stream += 2 * sigmoid(its gate) * x"""
