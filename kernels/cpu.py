"""The native CPU kernels, as the decoder's `Ops`."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import _native
from moeray.kernels.isa import INVARIANT_ISAS, trusted_isa
from moeray.kernels.matrix import Matrix, allocate
from moeray.kernels.ops import Batch, LatentMatrices, Tensor

KEPT_PROGRAMS = 32


class ThreadPool(_native.Device):
    """A thread on each of `cpus`, running the kernels of `isa`, or of the fastest there is.

    If `invariant`, a token's results do not depend on what else is in its step.
    """

    def __init__(
        self, cpus: Sequence[int], isa: str | None = None, invariant: bool = False
    ) -> None:
        self.isa = trusted_isa(isa or (INVARIANT_ISAS[0] if invariant else None))
        if invariant and self.isa not in INVARIANT_ISAS:
            raise ValueError(f"The {self.isa} kernels round by the size of a step.")
        self.cpus = list(cpus)
        super().__init__(self.cpus, self.isa)
        self.invariant = invariant


class CpuOps:
    on_host = True

    def __init__(self, threads: ThreadPool) -> None:
        self.threads = threads
        self._programs: dict[Hashable, _native.Program] = {}  # least recently used first
        self.embed = functools.partial(_native.embed, threads)
        self.gather = functools.partial(_native.gather, threads)
        self.add = functools.partial(_native.add, threads)
        self.add_bias = functools.partial(_native.add_bias, threads)
        self.rms_norm = functools.partial(_native.rms_norm, threads)
        self.project = functools.partial(_native.project, threads)
        self.mlp = functools.partial(_native.mlp, threads)
        self.route = functools.partial(_native.route, threads)
        self.defer = functools.partial(_native.defer, threads)
        self.rotate = functools.partial(_native.rotate, threads)
        self.store = functools.partial(_native.store, threads)
        self.attend_grouped = functools.partial(_native.attend_grouped, threads)
        self.attend_all = functools.partial(_native.attend_all, threads)
        self.attend_latent = functools.partial(_native.attend_latent, threads)
        self.layer_norm = functools.partial(_native.layer_norm, threads)
        self.attend_sparse = functools.partial(_native.attend_sparse, threads)
        self.copy = functools.partial(_native.copy, threads)
        self.attend_groups = functools.partial(_native.attend_groups, threads)
        self.convolve = functools.partial(_native.convolve, threads)
        self.delta_rule = functools.partial(_native.delta_rule, threads)
        self.gate = functools.partial(_native.gate, threads)
        self.gelu = functools.partial(_native.gelu, threads)
        self.gate_by_dot = functools.partial(_native.gate_by_dot, threads)
        self.gate_by_match = functools.partial(_native.gate_by_match, threads)
        self.sum_streams = functools.partial(_native.sum_streams, threads)
        self.add_to_streams = functools.partial(_native.add_to_streams, threads)
        self.project_groups = functools.partial(_native.project_groups, threads)
        self.route_by_token = functools.partial(_native.route_by_token, threads)
        self.add_rows = functools.partial(_native.add_rows, threads)
        self.attend_window = functools.partial(_native.attend_window, threads)
        self.choose_rows = functools.partial(_native.choose_rows, threads)
        self.choose_blocks = functools.partial(_native.choose_blocks, threads)
        self.remember = functools.partial(_native.remember, threads)
        self.compress = functools.partial(_native.compress, threads)
        self.weigh_streams = functools.partial(_native.weigh_streams, threads)
        self.read_streams = functools.partial(_native.read_streams, threads)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        kind = np.dtype(np.uint16 if dtype == "bfloat16" else dtype)
        return allocate(math.prod(shape) * kind.itemsize).view(kind).reshape(shape)

    def write(self, values: NDArray[Any], out: Tensor) -> None:
        np.copyto(out, values)

    def read(self, tensor: Tensor) -> NDArray[Any]:
        return tensor

    def shortlist(self, logits: Tensor, count: int, sharpness: NDArray[Any]) -> Tensor:
        raise NotImplementedError("The host samples from whole rows, where they lie.")

    def place(self, matrix: Matrix, groups: int = 1) -> Matrix:
        return matrix

    def place_latent(self, matrices: LatentMatrices) -> LatentMatrices:
        return matrices

    def choose(
        self, queries: Tensor, weights: Tensor | None, cache: Tensor, batch: Batch, chosen: Tensor
    ) -> None:
        if weights is None:
            weights = np.broadcast_to(np.ones(queries.shape[1], np.float32), queries.shape[:2])
        _native.choose(self.threads, queries, weights, cache, batch, chosen)

    def copy_pages(self, cache: Tensor, pages: Tensor, out: Tensor) -> None:
        source, target = (x.reshape(len(x), -1).view(np.float32) for x in (cache, out))
        self.gather(source, pages, target)

    def run(
        self, key: Hashable, lengths: Sequence[tuple[int, int]], work: Callable[[], None]
    ) -> None:
        self._programs[key] = program = self._programs.pop(key, None) or self.threads.record(work)
        if len(self._programs) > KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self.threads.run(program)
