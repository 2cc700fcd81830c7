"""The real planner and engine at full size, on a clock that only `moeray plan`'s costs advance.

It needs only a header, such as `make_model v3` writes. Every figure is simulated.
"""

import argparse
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeray.cluster.planning.config import prepare
from moeray.cluster.planning.described_hosts import topology_of
from moeray.cluster.settings import Settings
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Request, Sampling
from moeray.workers.engine.sampling import Sampler
from moeray.workers.engine.stepper import Stepper
from moeray.workers.models.step import Progress, Span
from moeray.workers.planning.growth import CORE_OPERATIONS
from moeray.workers.planning.rates import Rates, Speeds

PROMPT_TOKENS, DEEP_TOKENS, SHORT_TOKENS = 20_000, 120_000, 40


class SimulatedModel:
    """As much of a `Model` as an engine without a store needs. Its layers cost alike."""

    def __init__(
        self, model: Path, cores: int, nodes: int, speeds: Speeds, **flags: object
    ) -> None:
        settings = Settings.model_validate({"model": str(model), "max_context": "128k", **flags})
        config = prepare(settings, 768 * 10**9, topology=topology_of(cores, nodes), find_gpus=False)
        self.spec, self.capacity = config.checkpoint.spec, config.plan.capacity
        self.rates = Rates(config.checkpoint, config.plan, speeds)
        self.now = 0.0

    def forward(self, spans: Sequence[Span]) -> NDArray[np.float32] | None:
        return self.advance(Progress(spans), self.spec.main_layers)

    def advance(self, progress: Progress, layers: int) -> NDArray[np.float32] | None:
        total, spans = self.spec.main_layers, progress.spans
        layers = min(layers, total - progress.layer)
        seconds = self.rates.step([(len(span.tokens), span.start) for span in spans])
        self.now += sum(seconds.values()) * layers / total
        progress.layer += layers
        rows = sum(span.logits for span in spans)
        return np.zeros((rows, 2), np.float32) if progress.layer == total else None


class Simulation:
    def __init__(self, model: SimulatedModel) -> None:
        self._model, self._ids = model, count()
        self.stepper = Stepper(model, clock=lambda: model.now)
        self.arrivals: dict[str, list[float]] = {}

    def add(self, prompt: int, reply: int = 1) -> Job:
        id = next(self._ids)
        request = Request(
            str(id), [id] * prompt, sampling=Sampling(temperature=0), max_tokens=reply
        )
        job = Job(request, self._model.capacity.context)
        self.stepper.add(job, Sampler(request))
        self.arrivals[request.id] = []
        return job

    def until(self, done: Callable[[], object]) -> float:
        """The seconds that it took."""
        began = self._model.now
        while not done():
            for event in self.stepper.step():
                self.arrivals[event.request_id].append(self._model.now)
        return self._model.now - began

    def first_token(self, prompt: int) -> float:
        arrivals = self.arrivals[self.add(prompt).request.id]
        return self.until(lambda: arrivals)


def beside_a_stream(model: SimulatedModel) -> tuple[float, float, float, float]:
    """A prefill's seconds alone and beside a stream; that stream's rate, and its longest wait."""
    alone, shared = Simulation(model).first_token(PROMPT_TOKENS), Simulation(model)
    arrivals = shared.arrivals[shared.add(100, 100_000).request.id]
    shared.until(lambda: arrivals)
    beside = shared.first_token(PROMPT_TOKENS)
    return alone, beside, len(arrivals) / beside, max(b - a for a, b in pairwise(arrivals))


def deep_in_a_prompt(model: SimulatedModel) -> tuple[float, float, float]:
    """Seconds: of a step; that a cancel or a request waits at most; to a short request's token."""
    simulation = Simulation(model)
    tokens = max(model.capacity.usual_step, model.capacity.long_step_tokens)
    job = simulation.add(min(DEEP_TOKENS + 2 * tokens, model.capacity.context - 1))
    simulation.until(lambda: job.computed + tokens > DEEP_TOKENS)
    began = model.now
    turn = simulation.until(lambda: model.now > began)
    step = sum(model.rates.step([(tokens, job.computed)]).values())
    return step, turn, turn + simulation.first_token(SHORT_TOKENS)


def share_of(cause: str, seconds: dict[str, float]) -> float:
    return seconds.get(cause, 0) / sum(seconds.values())


def machine(
    path: Path, cores: int, nodes: int, bandwidth: float, **flags: object
) -> SimulatedModel:
    return SimulatedModel(
        path, cores, nodes, Speeds(bandwidth, CORE_OPERATIONS * cores, 900e9, 150e12, 25e9), **flags
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    path = parser.parse_args().model
    machines = {
        "64 cores, 2 nodes, 300 GB/s": machine(path, 64, 2, 300e9),
        "192 cores, 8 nodes, 900 GB/s": machine(path, 192, 8, 900e9),
        "The first, with a 24 GB GPU": machine(path, 64, 2, 300e9, gpu_memory="24GB"),
    }
    for name, model in machines.items():
        alone, beside, flow, wait = beside_a_stream(model)
        step, turn, short = deep_in_a_prompt(model)
        decode, prefill = model.rates.decode(0), model.rates.prefill(0)
        print(
            f"{name}\n"
            f"  {PROMPT_TOKENS} tokens: {alone:.0f} s alone, {beside:.0f} s beside a stream "
            f"({alone / beside:.0%} of the speed)\n"
            f"  the stream: {decode.tokens_per_second:.1f} tokens/s alone, {flow:.1f} meanwhile, "
            f"longest wait {wait:.2f} s\n"
            f"  at depth {DEEP_TOKENS}: a step {step:.0f} s, a cancel {turn:.1f} s, "
            f"the first token for {SHORT_TOKENS} new ones {short:.1f} s\n"
            f"  hand-overs {share_of('hand-overs', decode.seconds):.1%} of a token, "
            f"object refs {share_of('object refs', prefill.seconds):.1%} of a step"
        )


if __name__ == "__main__":
    main()
