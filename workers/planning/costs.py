"""What the parts of a step cost on a CPU that is only described."""

from dataclasses import dataclass
from typing import Protocol

from moeray.kernels.matrix import FORMATS
from moeray.workers.planning.demands import Demands, Matrices

# In 8-bit operations for each weight. docs/full-size.md says where they come from.
UNPACKING, LOOKING_UP = 3, 20  # once a pass; the latter for formats with a codebook or a trellis
INTEGER_PRODUCT, FLOAT_PRODUCT = 2, 6  # for each token
ATTENTION_OPERATION = 2  # which has 16 bits
LAYER_SECONDS = 1.5e-4  # of work that only one thread can do, and of waiting for the others


class Costs(Protocol):
    """In seconds, for all the layers of one step."""

    def experts(self, tokens: int) -> float: ...

    def dense(self, tokens: int) -> float:
        """All else that does not grow with depth, but for the output head."""

    def attention(self, tokens: int, depth: int) -> float:
        """Of one sequence."""


@dataclass(frozen=True)
class AssumedCosts:
    """Each part takes as long as its reading or its arithmetic, whichever is longer."""

    needs: Demands
    memory: float  # bytes per second
    cpu: float  # 8-bit operations per second

    def experts(self, tokens: int) -> float:
        needs = self.needs
        return self.products(needs.experts, tokens * needs.touched(1), needs.touched(tokens))

    def dense(self, tokens: int) -> float:
        return self.products(self.needs.others, tokens) + self.needs.layers * LAYER_SECONDS

    def attention(self, tokens: int, depth: int) -> float:
        operations = ATTENTION_OPERATION * self.needs.step_attention(tokens, depth)
        return max(self.needs.state_bytes(depth) / self.memory, operations / self.cpu)

    def products(self, matrices: Matrices, tokens: float, passes: float = 1) -> float:
        operations = 0.0
        for format, weights in matrices.weights.items():
            layout = FORMATS[format]
            product = INTEGER_PRODUCT if layout.kind == "integer" else FLOAT_PRODUCT
            unpacking = LOOKING_UP if layout.decodes_slowly else UNPACKING
            operations += weights * (tokens * product + passes * unpacking)
        return max(passes * matrices.nbytes / self.memory, operations / self.cpu)
