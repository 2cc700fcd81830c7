"""Measuring what the routed experts cost on the CPU, on the bus and on each card."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.workers.experts.mailbox import RELAY_TOKENS
from moeray.workers.gpu.hybrid import NONE, HybridExperts, relay_all
from moeray.workers.gpu.pinned import select
from moeray.workers.planning.division import CardCosts, Division, ExpertCosts, Work

RUNS = 2  # the first may compile
LEAST_SECONDS = 1e-15  # noise must not make anything free


def stream_all(card: int, work: Work) -> Division:
    return Division(NONE, (*[NONE] * card, np.flatnonzero(work.counts)))


class Timer:
    """On one layer of `experts`, inside a step. It leaves its team's `divide` changed."""

    def __init__(self, experts: HybridExperts, layer: int, step_tokens: int) -> None:
        self._experts, self._layer, self._team = experts, experts.layers[layer], experts.team
        self._tokens, self._active = (
            min(step_tokens, RELAY_TOKENS),
            experts.streamer.rows.ids.shape[1],
        )
        held = experts.residents[layer].held if layer in experts.residents else NONE
        self._cold = np.setdiff1d(np.arange(experts.hot.counts.shape[1]), held)

    def costs(self) -> ExpertCosts:
        size, sizes, seconds = self._layer.packed.nbytes, [], []
        self._team.divide = relay_all
        for tokens, lanes in (
            (self._few, self._active),
            (self._tokens, 1),
            (self._tokens, self._active),
        ):
            lanes = min(lanes, len(self._cold))
            sizes.append((min(len(self._cold), tokens * lanes), tokens * lanes, tokens))
            seconds.append(self._call(tokens, lanes))
        expert, pair, token = np.linalg.lstsq(sizes, seconds)[0].clip(LEAST_SECONDS).tolist()
        cards, staging = zip(*map(self._card, range(len(self._team.streamers))), strict=True)
        return ExpertCosts(expert / size, pair, token, min(staging), cards)

    @property
    def _few(self) -> int:
        """Enough tokens to choose every expert."""
        return min(max(-(-len(self._cold) // self._active), GRAPH_TOKENS + 1), self._tokens)

    def _card(self, card: int) -> tuple[CardCosts, float]:
        """Also the workers' seconds for each byte that they stage."""
        streamer, bridge = self._team.streamers[card], self._team.bridge
        assert streamer.ring
        self._team.divide = partial(stream_all, card)
        streaming = self._call(self._few, min(self._active, len(self._cold)))
        streamed, streamer.streamed_bytes = streamer.streamed_bytes / RUNS, 0
        byte, staging = streaming / streamed, streamer.ring.staging_seconds / streamed
        pair = self._seconds(partial(streamer.rehearse, self._layer, self._tokens)) / self._tokens
        if not bridge:
            return CardCosts(byte, pair, 0), staging
        own, other = (self._team.streamers[at].claim(0)[: self._tokens] for at in (card, card - 1))

        def cross() -> None:
            bridge.copy(other.hidden, own.hidden)
            bridge.copy(own.sums, other.sums)

        return CardCosts(byte, pair, self._seconds(cross) / self._tokens), staging

    def _call(self, tokens: int, lanes: int) -> float:
        """With evenly spread routing, and that many experts for each token."""
        experts, rows = self._experts, self._experts.streamer.claim(0)
        batch, ids = rows[:tokens], np.full((tokens, self._active), -1, np.int32)
        ids[:, :lanes] = np.resize(self._cold, (tokens, lanes))
        batch.take(torch.randn(batch.hidden.shape), torch.from_numpy(ids), torch.ones(ids.shape))
        sums = torch.zeros_like(batch.sums)
        return self._seconds(
            lambda: experts.finish(experts.start(self._layer.index, batch, rows.sums), sums)
        )

    def _seconds(self, work: Callable[[], object]) -> float:
        runs = []
        for _ in range(RUNS):
            began = time.perf_counter()
            work()
            for streamer in self._team.streamers:
                streamer.ops.wait()
            runs.append(time.perf_counter() - began)
            select(self._experts.streamer.ops.device)
        return min(runs)
