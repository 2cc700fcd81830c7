"""The sizes that are measured, and tiny ones for trying the benchmark itself without a GPU."""

from dataclasses import dataclass, replace

from benchmarks.make_model import SHAPES, Shape


@dataclass(frozen=True)
class Scale:
    device: str
    shape: Shape
    context: int
    runs: int  # of whatever is timed
    batches: tuple[int, ...]  # the tokens of a product that is timed alone
    spans: dict[str, list[int]]  # of the tokens that are compared, by the way that they take

    @property
    def real(self) -> bool:
        return self.device != "cpu"


V3 = SHAPES["v3-slice"]
FULL = Scale(
    "cuda:0",
    V3,
    context=131_072,
    runs=100,
    batches=(2, 4, 8, 16, 128, 2048),
    spans={"streamed": [384], "relayed": [48], "graphs": [1] * 48},
)
TINY = replace(V3, layers=1, hidden=256, heads=2, q_rank=256, vocab=320)
DRY = Scale(
    "cpu",
    replace(TINY, expert_width=64, experts=16, experts_used=2),
    context=64,
    runs=1,
    batches=(2, 8),
    spans={"streamed": [18], "relayed": [17], "graphs": [1]},
)
