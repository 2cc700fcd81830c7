"""Measuring from how many tokens on streaming beats the expert workers."""

import time
from collections.abc import Callable

import torch

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.workers.gpu.model import GpuDecoder
from moeray.workers.planning.plan import RELAY_TOKENS


def crossing(relayed: Callable[[int], float], streamed: float, most: int) -> int:
    """The tokens at which `relayed` seconds reach `streamed`. No batch above `most` is tried."""
    fewer, faster, tokens = 0, 0.0, min(2 * GRAPH_TOKENS, most)
    while (seconds := relayed(tokens)) < streamed:
        if tokens == most:  # a larger batch goes in pieces of this size
            return round(tokens * streamed / seconds)
        fewer, faster, tokens = tokens, seconds, min(2 * tokens, most)
    between = fewer + (tokens - fewer) * (streamed - faster) / (seconds - faster)
    return max(round(between), GRAPH_TOKENS + 1)


def measure_threshold(decoder: GpuDecoder, layer: int) -> int:
    """Times both ways through one layer, with evenly spread routing."""
    ops, experts, routing = decoder.ops, decoder.experts, decoder.spec.routing
    most = min(decoder.capacity.step_tokens, RELAY_TOKENS)
    hidden, out = decoder.workspace.hidden(most).normal_(), decoder.workspace.update(most)
    weights, ids = torch.rand(most, routing.experts, device=ops.device).topk(routing.active)
    inputs = hidden, ids.int(), weights

    def seconds(tokens: int, stream_from: int) -> float:
        experts.stream_from, runs = stream_from, []
        for _ in range(2):  # the first may compile
            began = time.perf_counter()
            experts.submit(layer, *(x[:tokens] for x in inputs))
            experts.wait(out[:tokens])
            ops.wait()
            runs.append(time.perf_counter() - began)
        return min(runs)

    return crossing(lambda tokens: seconds(tokens, most + 1), seconds(most, 0), most)
