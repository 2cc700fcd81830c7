"""The compiled core, from csrc/bindings. It checks the shape and type of every array."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from moeray.kernels.activation import Activation
from moeray.kernels.matrix import Matrix, Packing
from moeray.kernels.ops import (
    Batch,
    Blocks,
    CompressedRows,
    DeltaInputs,
    DeltaState,
    LatentMatrices,
    Router,
    SlidingWindow,
    StreamWeighing,
)

Array: TypeAlias = NDArray[Any]

FORMATS: dict[str, dict[str, Any]]
TYPES: dict[str, dict[str, Any]]

def usable_isas() -> list[str]: ...

class Program: ...

class Device:
    invariant: bool
    def __init__(self, cpus: Sequence[int], isa: str, /) -> None: ...
    def record(self, work: Callable[[], object], /) -> Program: ...
    def run(self, program: Program, /) -> None: ...
    def call(self, function: Callable[[], object], /) -> None: ...
    def simulate(
        self, program: Program, threads: int, /
    ) -> tuple[float, list[tuple[int, float]]]: ...
    def wake_ups(self) -> list[int]: ...
    def read_memory(self, memory: Array, /) -> None: ...
    def multiply_registers(self, tasks: int, /) -> float: ...

def set_codebook(format: str, entries: Array, /) -> None: ...
def pack(device: Device | None, packings: list[Packing], /) -> None: ...
def unpack(matrix: Matrix, out: Array, /) -> None: ...
def request_rows(device: Device, files: Array, offsets: Array, size: int, /) -> None: ...
def read_rows(device: Device, files: Array, offsets: Array, out: Array, /) -> None: ...

# The operations of ops.py.
def embed(d: Device, table: Matrix, tokens: Array, scale: float, out: Array, /) -> None: ...
def gather(d: Device, x: Array, rows: Array, out: Array, /) -> None: ...
def add(d: Device, x: Array, scale: float, out: Array, /) -> None: ...
def add_bias(d: Device, bias: Array, out: Array, /) -> None: ...
def rms_norm(d: Device, x: Array, weight: Array, eps: float, out: Array, /) -> None: ...
def project(d: Device, x: Array, /, *pairs: tuple[Matrix, Array]) -> None: ...
def mlp(
    d: Device,
    x: Array,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    activation: Activation,
    out: Array,
    /,
) -> None: ...
def project_groups(d: Device, x: Array, matrix: Matrix, out: Array, /) -> None: ...
def route_by_token(
    d: Device,
    logits: Array,
    table: Array,
    tokens: Array,
    router: Router,
    ids: Array,
    weights: Array,
    /,
) -> None: ...
def add_rows(d: Device, table: Array, ids: Array, weights: Array, out: Array, /) -> None: ...
def route(
    d: Device, logits: Array, bias: Array, router: Router, ids: Array, weights: Array, /
) -> None: ...
def defer(d: Device, weights: Array, count: int, ids: Array, late: Array, /) -> None: ...
def rotate(d: Device, x: Array, cos_sin: Array, adjacent_pairs: bool, /) -> None: ...
def store(d: Device, x: Array, batch: Batch, cache: Array, /) -> None: ...
def attend_grouped(
    d: Device,
    queries: Array,
    cache: Array,
    batch: Batch,
    scale: float,
    out: Array,
    /,
    sinks: Array | None = None,
) -> None: ...
def attend_window(
    d: Device,
    queries: Array,
    window: SlidingWindow,
    batch: Batch,
    sinks: Array,
    scale: float,
    out: Array,
    /,
    compressed: CompressedRows | None = None,
) -> None: ...
def attend_all(
    d: Device, queries: Array, cache: Array, length: int, scale: float, out: Array, /
) -> None: ...
def attend_latent(
    d: Device, q: Array, up: LatentMatrices, cache: Array, batch: Batch, scale: float, out: Array, /
) -> None: ...
def layer_norm(
    d: Device, x: Array, weight: Array, bias: Array, eps: float, out: Array, /
) -> None: ...
def choose(
    d: Device, queries: Array, weights: Array, cache: Array, batch: Batch, chosen: Array, /
) -> None: ...
def choose_rows(
    d: Device,
    queries: Array,
    weights: Array,
    cache: Array,
    batch: Batch,
    chosen: Array,
    /,
    among: Blocks | None = None,
) -> None: ...
def choose_blocks(
    d: Device, queries: Array, weights: Array, cache: Array, batch: Batch, blocks: Blocks, /
) -> None: ...
def attend_sparse(
    d: Device,
    q: Array,
    up: LatentMatrices,
    cache: Array,
    batch: Batch,
    chosen: Array,
    group: int,
    scale: float,
    out: Array,
    /,
) -> None: ...
def attend_groups(
    d: Device,
    q: Array,
    cache: Array,
    batch: Batch,
    chosen: Array,
    group: int,
    scale: float,
    out: Array,
    /,
) -> None: ...
def convolve(
    d: Device,
    x: Array,
    taps: Array,
    dilation: int,
    silu: bool,
    history: Array,
    batch: Batch,
    out: Array,
    /,
) -> None: ...
def remember(d: Device, x: Array, reach: int, ring: Array, batch: Batch, /) -> None: ...
def compress(
    d: Device, x: Array, biases: Array, history: Array, batch: Batch, out: Array, /
) -> None: ...
def delta_rule(
    d: Device, x: DeltaInputs, state: DeltaState, batch: Batch, out: Array, /
) -> None: ...
def copy(d: Device, x: Array, out: Array, /) -> None: ...
def gate(d: Device, gates: Array, silu: bool, x: Array, /) -> None: ...
def gelu(d: Device, x: Array, exact: bool, /) -> None: ...
def gate_by_dot(d: Device, hidden: Array, weight: Array, x: Array, /) -> None: ...
def gate_by_match(d: Device, keys: Array, queries: Array, value: Array, out: Array, /) -> None: ...
def sum_streams(d: Device, streams: Array, out: Array, /) -> None: ...
def weigh_streams(
    d: Device, streams: Array, products: Array, how: StreamWeighing, out: Array, /
) -> None: ...
def read_streams(d: Device, streams: Array, reads: Array, mixes: Array, out: Array, /) -> None: ...
def add_to_streams(d: Device, x: Array, gates: Array, streams: Array, /) -> None: ...

class Shard:
    def __init__(self, width: int, layers: dict[int, Any], activation: Activation, /) -> None: ...
    def hold(self, layers: dict[int, Any], /) -> None: ...
    def counters(self) -> tuple[int, int, float, int]: ...  # calls, pairs, seconds and bytes
    def compute(
        self, device: Device, layer: int, hidden: Array, ids: Array, weights: Array, out: Array, /
    ) -> None: ...

class File:
    def __init__(
        self, name: str, cached: int, direct: int, size: int, modified: int, /
    ) -> None: ...
    def read(self, offset: int, size: int, directly: bool, buffer: Array, /) -> int: ...

class Readers:
    def __init__(self, count: int, cpus: Sequence[int], buffers: Array, /) -> None: ...
    def pass_over(self, file: File, offsets: Sequence[int], size: int, /) -> None: ...

class Pager:
    def __init__(
        self,
        width: int,
        activation: Activation,
        half_life: float,
        wave_pairs: int,
        spare: Array,
        layers: dict[int, Any],
        readers: Readers,
        join: Callable[[int, int, int, int, Any], None],
        report: Callable[[str], None],
        /,
    ) -> None: ...
    def counters(self) -> tuple[int, int, float, int]: ...
    def open(self) -> None: ...
    def paging_counters(self) -> tuple[int, int, int]: ...  # hits, misses and bytes read
    def compute(
        self, device: Device, layer: int, hidden: Array, ids: Array, weights: Array, out: Array, /
    ) -> None: ...

class Fetch:
    missing: list[int]
    def __init__(self, pager: Pager, layer: int, ids: Sequence[int], /) -> None: ...
    def bring(self, device: Device, id: int, /) -> int: ...  # its address

def raise_when_unavailable(error: type[Exception], /) -> None: ...
def raise_when_unreadable(error: type[Exception], /) -> None: ...
def server_lives(file: int, /) -> bool: ...

class SlotShape:
    tokens: int
    width: int
    active: int
    ids_at: int
    weights_at: int
    hidden_at: int
    out_at: int
    bytes: int
    def __init__(self, tokens: int, width: int, active: int, /) -> None: ...

class Slot:
    def __init__(self, memory: Array, shape: SlotShape, /) -> None: ...
    def ring(self) -> None: ...
    def set_polled(self, polled: bool, /) -> None: ...

class SlotServer:
    def __init__(
        self,
        slot: Slot,
        placement: int,
        device: Device,
        experts: Shard | Pager | TcpClient,
        /,
    ) -> None: ...

class MailboxClient:
    calls: int
    wait_seconds: float
    transport_seconds: float
    def __init__(
        self, device: Device, placement: int, shares_cores: bool, timeout: float, /
    ) -> None: ...
    def attach(
        self, slots_files_and_owners: list[tuple[Slot, int, Any]], neighbours: list[bool], /
    ) -> None: ...
    def submit(self, layer: int, hidden: Array, ids: Array, weights: Array, /) -> None: ...
    def wait(self, out: Array, /) -> None: ...

HEADER_BYTES: int
MAX_REQUEST_TOKENS: int

class RequestShape:
    def __init__(self, width: int, active: int, /) -> None: ...

class Team:
    def __init__(self, device: Device, shard: Shard, workers: int, /) -> None: ...
    def attach(
        self, lanes: list[list[tuple[Slot, int, Any]]], share_cores: bool, timeout: float, /
    ) -> None: ...

class Session:
    ended: bool
    def __init__(
        self, socket: int, team: Team, shape: RequestShape, shares_cores: bool, beat: float, /
    ) -> None: ...
    def close(self) -> None: ...

class Link:
    failing: bool
    failure: str
    def __init__(self, name: str, silence_seconds: float, /) -> None: ...
    def connect(self, socket: int, shares_cores: bool, /) -> None: ...
    def fail(self, reason: str, /) -> None: ...

class TcpClient:
    def __init__(self, shape: RequestShape, apart: bool, /) -> None: ...
    def follow(self, links: list[Link], holders: list[list[int]], /) -> None: ...
    def counters(self) -> list[float]: ...
    def submit(
        self, d: Device | None, layer: int, x: Array, ids: Array, weights: Array, behind: bool, /
    ) -> None: ...
    def wait(self, d: Device | None, out: Array, /) -> None: ...
