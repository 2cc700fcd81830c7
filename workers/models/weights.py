"""What a model asks of its checkpoint."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.matrix import Matrix
from moeray.kernels.ops import Ops, Tensor, Weights
from moeray.workers.spec import ModelSpec, NgramTable

FLOAT_FORMATS = "F32", "F16", "BF16"


class Table(Protocol):
    """A matrix that stays on disk."""

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.float32]: ...

    def request(self, rows: NDArray[np.int64]) -> None:
        """They will be read soon."""


class WeightSource(Protocol):
    """Tensors go by GGUF's names, and their shapes have been checked against `spec`."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def ops(self) -> Ops:
        """Of the device that takes the weights."""

    @property
    def tied_head(self) -> bool: ...

    def layer(self, index: int) -> "WeightSource":
        """The same, with names that are within that layer."""

    def __contains__(self, name: str) -> bool: ...

    def vector(self, name: str) -> Tensor: ...

    def matrix(self, name: str) -> Weights: ...

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        """Numbers that the model has derived, on the device."""

    def table(self, spec: NgramTable) -> Table: ...

    # For a mixer that rearranges a matrix on the host, and places the result itself:

    def formats(self, name: str) -> tuple[str, str]:
        """As it is stored, and as it is packed."""

    def floats(self, name: str, also_packed: bool = False) -> NDArray[np.float32]: ...

    def packed(self, name: str, rows: NDArray[np.intp] | None = None) -> Matrix: ...

    def packed_in_parts(self, name: str, parts: int) -> Matrix:
        """Its columns in equal runs, one below the other. Each is padded to a panel's rows."""

    def pack(self, values: NDArray[np.float32], format: str) -> Matrix: ...
