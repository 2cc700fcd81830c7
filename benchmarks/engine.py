"""Measure the engine's own time per decode step, with a model that computes nothing.

It covers scheduling, checking the logits, sampling and handing out events. The logits are normal,
with a standard deviation of 3. "Cold" sweeps 64 MB through the CPU's caches in each step, as a
model's weights would, and "warm" does not. Each figure is a median over the steps.
"""

import statistics
import threading
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from moeray.workers.engine.engine import Engine
from moeray.workers.engine.messages import Event, Request, Sampling
from moeray.workers.models.step import Capacity, Progress, Span

STEPS = 200
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "temperature 1": Sampling(),
    "top_k 40": Sampling(top_k=40),
    "min_p 0.05": Sampling(min_p=0.05),
    "temperature 0.6, top_p 0.95": Sampling(temperature=0.6, top_p=0.95),
    "temperature 1, 5 logprobs": Sampling(logprobs=5),
}


class IdleModel:
    capacity = Capacity(pages=64, context=512)

    def __init__(self, vocab_size: int, sweep_bytes: int) -> None:
        self.spec = SimpleNamespace(vocab_size=vocab_size, main_layers=1, has_sequence_state=False)
        self.gaps: list[float] = []  # between the end of one step and the start of the next
        self._source = 3 * np.random.default_rng(0).standard_normal((8, vocab_size), np.float32)
        self._logits = self._source.copy()
        self._weights = np.ones(1 + sweep_bytes, np.uint8)
        self._ended = time.perf_counter()

    def advance(self, progress: Progress, layers: int) -> np.ndarray:
        return self.forward(progress.spans)

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        self.gaps.append(time.perf_counter() - self._ended)
        self._weights.max()
        self._logits[: len(spans)] = self._source[: len(spans)]
        self._ended = time.perf_counter()
        return self._logits[: len(spans)]


def microseconds(vocab_size: int, sampling: Sampling, streams: int, sweep_bytes: int) -> float:
    """Per step and stream."""
    model: Any = IdleModel(vocab_size, sweep_bytes)
    finished = threading.Event()

    def emit(events: list[Event]) -> None:
        if events[0].finish:
            finished.set()

    engine = Engine(model, emit)
    for stream in range(streams):
        engine.submit(Request(str(stream), [stream], sampling, max_tokens=STEPS))
    finished.wait()
    engine.close()
    return statistics.median(model.gaps) / streams * 1e6


def main() -> None:
    print("| Vocabulary | Sampling | 1 stream, warm | 1 stream, cold | each of 8, cold |")
    print("|---|---|---|---|---|")
    for vocab_size in (49_155, 129_280):
        for name, sampling in SAMPLINGS.items():
            cases = ((1, 0), (1, 64 << 20), (8, 64 << 20))
            cells = " | ".join(f"{microseconds(vocab_size, sampling, *c):.0f} µs" for c in cases)
            print(f"| {vocab_size:,} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
