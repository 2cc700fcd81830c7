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
        cards = tuple(map(self._card, range(len(self._team.streamers))))
        staging = sum(each.ring.staging_seconds for each in self._team.streamers if each.ring)
        staged = sum(each.streamed_bytes for each in self._team.streamers)
        return ExpertCosts(expert / size, pair, token, staging / staged, cards)

    @property
    def _few(self) -> int:
        """Enough tokens to choose every expert."""
        return min(max(-(-len(self._cold) // self._active), GRAPH_TOKENS + 1), self._tokens)

    def _card(self, card: int) -> CardCosts:
        streamer, bridge = self._team.streamers[card], self._team.bridge
        assert streamer.ring
        streamer.ring.staging_seconds = streamer.streamed_bytes = 0
        self._team.divide = partial(stream_all, card)
        streaming = self._call(self._few, min(self._active, len(self._cold)))
        byte = streaming / (streamer.streamed_bytes / 2)
        pair = self._seconds(partial(streamer.rehearse, self._layer, self._tokens)) / self._tokens
        if not bridge:
            return CardCosts(byte, pair, 0)
        own, other = (self._team.streamers[at].claim(0)[: self._tokens] for at in (card, card - 1))

        def cross() -> None:
            bridge.copy(other.hidden, own.hidden)
            bridge.copy(own.sums, other.sums)

        return CardCosts(byte, pair, self._seconds(cross) / self._tokens)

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
        for _ in range(2):  # the first may compile
            began = time.perf_counter()
            work()
            for streamer in self._team.streamers:
                streamer.ops.wait()
            runs.append(time.perf_counter() - began)
            select(self._experts.streamer.ops.device)
        return min(runs)
