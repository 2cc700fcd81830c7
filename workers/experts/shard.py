"""One worker's slice of the routed experts that its host holds."""

import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import TYPES, Matrix, allocate, pack, packed_bytes
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.convoy import advise, drop_cached
from moeray.workers.checkpoints.quantize import Quantize, packed_format
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.weights import Progress
from moeray.workers.errors import ExpertsUnavailable, UserError
from moeray.workers.experts.packed import BIAS_NAMES, PART_NAMES
from moeray.workers.experts.slices import expert_slice

READ_AHEAD = 8  # matrices that the disk fetches while earlier ones are packed
Held: TypeAlias = dict[tuple[int, int], list[Any]]  # by layer and expert: gate, up, down and biases


@dataclass(frozen=True, slots=True)
class Part:
    """What a worker holds of a stored matrix: some rows, or some columns."""

    stored: StoredTensor
    first_column: int
    columns: int
    format: str

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.format, self.stored.rows, self.columns)

    def raw(self) -> NDArray[np.uint8]:
        """Its whole rows."""
        if not self.stored.rows:
            return np.empty((0, TYPES[self.stored.format].row_bytes(self.columns)), np.uint8)
        return self.stored.raw()


def _parts(
    checkpoint: Checkpoint, layer: int, expert: int, index: int, count: int, quantize: Quantize
) -> Iterator[Part]:
    """Its gate, up and down."""
    names = [f"blk.{layer}.{name}.{expert}" for name in PART_NAMES]
    share = expert_slice(checkpoint.tensors[names[2]], expert, index, count)
    for name in names:
        stored = checkpoint.tensors[name]
        format = packed_format(stored, quantize)
        if name == names[2]:
            yield Part(stored, share.start, len(share), format)
        else:
            yield Part(stored.row_range(share.start, share.stop), 0, stored.columns, format)


def shard_bytes(
    checkpoint: Checkpoint,
    index: int,
    count: int,
    quantize: Quantize = None,
    layers: Iterable[int] | None = None,
    experts: Collection[int] | None = None,
) -> int:
    spec = checkpoint.spec
    total = 0
    for layer in spec.expert_layers if layers is None else layers:
        sizes: dict[object, int] = {}  # the slices repeat
        for expert in range(spec.routing.experts) if experts is None else experts:
            tensors = (checkpoint.tensors[f"blk.{layer}.{name}.{expert}"] for name in PART_NAMES)
            if (kind := (expert % count, *(tensor.format for tensor in tensors))) not in sizes:
                parts = _parts(checkpoint, layer, expert, index, count, quantize)
                sizes[kind] = sum(part.nbytes for part in parts)
            total += sizes[kind]
    return total


def require_experts(checkpoint: Checkpoint) -> None:
    if not checkpoint.spec.expert_layers:
        raise UserError(
            f"{checkpoint.files[0]} has no routed experts for an expert host to hold. "
            "Serve it without expert hosts."
        )


def expert_bytes(
    checkpoint: Checkpoint, quantize: Quantize, layers: Iterable[int] | None = None
) -> int:
    """The RAM that one expert id takes on a host, in all its layers and slices."""
    require_experts(checkpoint)
    return shard_bytes(checkpoint, 0, 1, quantize, layers, experts=[0])


class ExpertShard:
    """Slice `index` of `count`. The results of all the slices add up to the experts' sum.

    It starts out holding `experts`, or all. An id stands for that expert in every layer.
    It reads in the files' order, and tells `passed` of each tensor that it is done with.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        threads: ThreadPool,
        index: int = 0,
        count: int = 1,
        quantize: Quantize = None,
        progress: Progress | None = None,
        layers: Iterable[int] | None = None,
        experts: Collection[int] | None = None,
        passed: Callable[[StoredTensor], None] = drop_cached,
    ) -> None:
        self.spec = spec = checkpoint.spec
        self.threads, self.count = threads, count
        self.layers = tuple(spec.expert_layers if layers is None else layers)
        self.held: frozenset[int] = frozenset()
        self.native = _native.Shard(spec.hidden, {}, spec.activation)
        self._checkpoint, self._index, self._quantize = checkpoint, index, quantize
        self._progress, self._passed = progress, passed
        self._matrices: Held = {}
        self._loaded_bytes = 0
        self._changing = threading.Lock()
        self.hold(range(spec.routing.experts) if experts is None else experts)

    def hold(self, experts: Collection[int]) -> None:
        """Load those that are missing, then release the others. Calls are served all the while.

        If loading fails, it holds what it held before.
        """
        wanted, ids = frozenset(experts), range(self.spec.routing.experts)
        if not wanted.issubset(ids):
            raise ValueError(f"The model's experts are 0 to {ids[-1]}.")
        with self._changing:
            matrices = {key: own for key, own in self._matrices.items() if key[1] in wanted}
            matrices |= self._load(sorted(wanted - self.held))
            self.native.hold(
                {layer: [matrices.get((layer, id)) for id in ids] for layer in self.layers}
            )
            self._matrices, self.held = matrices, wanted

    def slice(self, layer: int, expert: int) -> tuple[int, Matrix, Matrix, Matrix]:
        """Where this worker's share of the intermediate dimension starts; gate, up and down."""
        gate, up, down, *_ = self._matrices[layer, expert]
        stored = self._checkpoint.tensors[f"blk.{layer}.ffn_down_exps.{expert}"]
        return expert_slice(stored, expert, self._index, self.count).start, gate, up, down

    def compute(
        self,
        layer: int,
        hidden: NDArray[np.float32],
        ids: NDArray[np.int32],
        weights: NDArray[np.float32],
        out: NDArray[np.float32],
    ) -> None:
        """Raises ExpertsUnavailable if `ids` names an expert that is not held."""
        self.native.compute(self.threads, layer, hidden, ids, weights, out)

    def drop_cached(self, expert: int) -> None:
        """From the page cache, once every slice of it has been loaded."""
        for layer in self.layers:
            for part in _parts(self._checkpoint, layer, expert, 0, 1, None):
                drop_cached(part.stored)

    def counters(self) -> dict[str, float]:
        """Since it started, whichever transport brought the calls."""
        names = "expert_calls", "expert_tokens", "expert_seconds", "expert_bytes"
        counted = dict(zip(names, self.native.counters(), strict=True))
        return {**counted, "expert_loaded_bytes": self._loaded_bytes}

    def _load(self, experts: list[int]) -> Held:
        share = self._index, self.count, self._quantize
        files = {path: at for at, path in enumerate(self._checkpoint.files)}
        parts = [
            (layer, expert, at, part)
            for layer in self.layers
            for expert in experts
            for at, part in enumerate(_parts(self._checkpoint, layer, expert, *share))
        ]
        parts.sort(key=lambda each: (files[each[3].stored.path], each[3].stored.offset))
        # Each id has a mapping of its own, which goes back to the system with its last matrix.
        sizes = dict.fromkeys(experts, 0)
        for _, expert, _, part in parts:
            sizes[expert] += part.nbytes
        free = {expert: allocate(size) for expert, size in sizes.items()}

        matrices: Held = {(layer, id): [None] * 3 for layer in self.layers for id in experts}
        raws = _read_ahead([part for *_, part in parts])
        for layer, expert, at, part in parts:
            memory, free[expert] = free[expert][: part.nbytes], free[expert][part.nbytes :]
            matrices[layer, expert][at] = self._pack(part, next(raws), memory)
            self._passed(part.stored)  # which is unmapped by now
            size = part.stored.nbytes * part.columns // part.stored.columns
            self._loaded_bytes += size
            if self._progress:
                self._progress(size)
        for layer in self.layers:
            for expert, biases in self._biases(layer, experts):
                matrices[layer, expert].append(biases)
        return matrices

    def _biases(self, layer: int, experts: list[int]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Its slice of gate's and up's, if the model has them."""
        tensors, prefix = self._checkpoint.tensors, f"blk.{layer}."
        if prefix + BIAS_NAMES[0] not in tensors:
            return
        both = np.stack([tensors[prefix + name].floats() for name in BIAS_NAMES])
        both = both.reshape(2, self.spec.routing.experts, -1)
        for expert in experts:
            down = tensors[f"{prefix}ffn_down_exps.{expert}"]
            share = expert_slice(down, expert, self._index, self.count)
            yield expert, both[:, expert, share.start : share.stop].copy()

    def _pack(self, part: Part, raw: NDArray[np.uint8], memory: NDArray[np.uint8]) -> Matrix:
        """While calls come in, packing takes at most half of the threads' time."""
        calls, began = self.native.counters()[0], time.perf_counter()
        matrix = pack(
            part.stored.format,
            raw,
            part.columns,
            self.threads,
            first_column=part.first_column,
            to=part.format,
            memory=memory,
        )
        if self.native.counters()[0] != calls:
            time.sleep(time.perf_counter() - began)
        return matrix


def _read_ahead(parts: list[Part]) -> Iterator[NDArray[np.uint8]]:
    """Readers wait for the disk and join scales to codes, so the pinned threads only pack."""

    def read(part: Part) -> NDArray[np.uint8]:
        advise(part.stored.path, part.stored.offset, part.stored.extent, os.POSIX_FADV_WILLNEED)
        raw = part.raw()
        raw[:, :: mmap.PAGESIZE].max(initial=0)
        return raw

    with ThreadPoolExecutor(READ_AHEAD, "load") as readers:
        later = (readers.submit(read, part) for part in parts)
        started = deque(islice(later, READ_AHEAD))
        while started:
            started.extend(islice(later, 1))
            yield started.popleft().result()


_native.raise_when_unavailable(ExpertsUnavailable)
