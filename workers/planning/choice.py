"""The settings that decide how much memory a model takes."""

from dataclasses import dataclass
from typing import Literal

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import pages_for
from moeray.workers.checkpoints.quantize import Quantize


@dataclass(frozen=True)
class Choice:
    quantize: Quantize
    kv_dtype: KvDtype
    tokens: int  # in the KV pool
    step: int
    gpu_layers: int  # the last ones, whose experts are all on a GPU
    hot: int  # experts of each other layer
    attention_workers: int
    drafts: bool  # with the draft model
    slots: int
    cpu_layers: int = 0  # the first ones, although there is a GPU
    long_step: int = 0
    growth: tuple[int, ...] = ()  # as `Capacity` has it
    keeps_on_host: bool = True  # as `CardPlan` has it
    resident: int | None = None  # as `Plan` has it

    tower: Literal["cpu", "card"] | None = "cpu"  # where it runs, if the model has one

    @property
    def pages(self) -> int:
        return pages_for(self.tokens)
