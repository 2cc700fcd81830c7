"""Each layer's routed experts, between the GPUs and the expert workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moeray.kernels.gpu.experts import Parts, Routed, SortedPairs, divide
from moeray.kernels.gpu.limits import GRAPH_TOKENS
from moeray.kernels.gpu.stack import Choices
from moeray.workers.experts.mailbox import TIMEOUT_SECONDS
from moeray.workers.gpu.bridge import Bridge
from moeray.workers.gpu.hot import HotExperts
from moeray.workers.gpu.mailbox import GpuMailbox
from moeray.workers.gpu.pinned import select
from moeray.workers.gpu.resident import LayerExperts, ResidentExperts
from moeray.workers.gpu.streamer import Streamer
from moeray.workers.planning.division import Division, Ids, Work

PATIENCE = 4  # times as long as the expert workers should take
NONE = np.arange(0)


def relay_all(work: Work) -> Division:
    return Division(np.flatnonzero(work.counts), (), TIMEOUT_SECONDS / PATIENCE)


@dataclass
class Team:
    """What the cards of one attention worker share."""

    streamers: Sequence[Streamer]
    bridge: Bridge | None  # if there are several
    divide: Callable[[Work], Division] = relay_all


@dataclass(frozen=True)
class Call:
    """A large batch that the expert workers have begun on."""

    layer: LayerExperts
    batch: Routed
    held_pairs: int  # at the most
    counts: NDArray[np.int32]
    streamed: Sequence[Ids]  # by card
    relayed: tuple[Routed, Tensor, Tensor] | None = None  # as sent; which rows; their sums


class HybridExperts:
    """An `Experts`, on one card. Those that it holds run there.

    For up to GRAPH_TOKENS the expert workers compute the others, and the host reads nothing.
    In a larger batch they take the least chosen, while the cards stream the rest.
    """

    def __init__(
        self,
        team: Team,
        card: int,
        layers: Mapping[int, LayerExperts],
        residents: Mapping[int, ResidentExperts],
        hot: HotExperts,
        mailbox: GpuMailbox | None,
    ) -> None:
        self.team, self._card, self.streamer = team, card, team.streamers[card]
        self.layers, self.residents, self.hot, self.mailbox = layers, residents, hot, mailbox
        self._ops, self._experts = self.streamer.ops, hot.counts.shape[1]
        self._elsewhere = self._ops.zeros((GRAPH_TOKENS, self.streamer.rows.ids.shape[1]), "int32")
        self._nowhere = self._ops.zeros((self._experts,), "int32") - 1

    def submit(self, layer: int, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        if (tokens := len(ids)) > GRAPH_TOKENS:
            rows = self.streamer.claim(tokens)
            rows[:tokens].take(hidden, ids, weights)
            self._call = self.start(layer, rows[:tokens], rows.sums)
            return
        self._open = layer, hidden, ids, weights
        resident, elsewhere = self.residents.get(layer), self._elsewhere[:tokens]
        if self.residents:
            places = resident.places if resident else self._nowhere
            divide(ids, places, self.hot.counts[layer], elsewhere)
        if self.mailbox and not self.holds_all(layer):
            self.mailbox.submit(layer, hidden, elsewhere if resident else ids, weights)

    def wait(self, out: Tensor) -> None:
        if len(out) > GRAPH_TOKENS:
            return self.finish(self._call, out.zero_())
        layer, hidden, ids, weights = self._open
        parts, resident = None, self.residents.get(layer)
        if resident:
            stacks = self.layers[layer].stacks(resident.rows)
            parts = Parts(self._ops.scratch, hidden, stacks, Choices(ids, resident.places))
        if relayed := self.mailbox and not self.holds_all(layer):
            assert self.mailbox
            self.mailbox.wait(out)
        if parts:
            parts.combine(weights, out, self._elsewhere if relayed else None)

    def holds_all(self, layer: int) -> bool:
        return layer in self.residents and self.residents[layer].complete

    def start(self, layer: int, batch: Routed, spare: Tensor) -> Call:
        """Divide the experts, and set the expert workers going. Their sums go to `spare`."""
        own, ids = self.layers[layer], batch.ids.view(-1)
        chosen = self._ops.zeros((self._experts + 1,), "int32")
        chosen = chosen.index_add_(0, ids + 1, torch.ones_like(ids))[1:]
        if self.residents:
            self.hot.counts[layer] += chosen
        if self.holds_all(layer) or not self.mailbox:
            return Call(own, batch, len(ids), np.zeros(0, np.int32), ())
        counts = self._ops.read(chosen).copy()
        held = self.residents[layer].held if layer in self.residents else NONE
        held_pairs, counts[held] = int(counts[held].sum()), 0
        work = Work(counts, held_pairs, len(batch), own.packed.nbytes, self._card, len(spare))
        division = self.team.divide(work)
        call = Call(own, batch, held_pairs, counts, division.cards)
        if not len(division.cpu):
            return call
        theirs = self.streamer.among(division.cpu)[batch.ids]
        sent, rows = replace(batch, ids=batch.ids.where(theirs, -1)), theirs.any(1).nonzero()[:, 0]
        self.mailbox.relay(layer, sent, rows, spare[: len(rows)], PATIENCE * division.seconds)
        return replace(call, relayed=(sent, rows, spare[: len(rows)]))

    def finish(self, call: Call, sums: Tensor) -> None:
        """Add the experts' weighted results to `sums`."""
        team, batch = self.team, replace(call.batch, sums=sums)
        shares = {team.streamers[at]: ids for at, ids in enumerate(call.streamed) if len(ids)}
        batches = {each: self._lend(batch, each) for each in shares}
        select(self._ops.device)
        if call.held_pairs and (resident := self.residents.get(call.layer.index)):
            pairs = SortedPairs(batch, self.streamer.among(resident.held.astype(np.intp)))
            stacks, each = call.layer.stacks(resident.rows), call.held_pairs // len(resident.held)
            ranks = range(call.held_pairs)
            pairs.add(self._ops.scratch, stacks, resident.members, ranks, each + 1)
        streams = (s.stream(call.layer, batches[s], shares[s], call.counts) for s in shares)
        try:
            for _ in zip_longest(*streams):
                pass
        finally:
            select(self._ops.device)
        for lent in batches.values():
            if team.bridge and lent is not batch:
                team.bridge.copy(lent.sums, sums, adding=self._ops.scratch)
        if call.relayed and self.mailbox:
            self.mailbox.join()
            sums.index_add_(0, *call.relayed[1:])

    def _lend(self, batch: Routed, streamer: Streamer) -> Routed:
        """The batch on that one's card."""
        if streamer is self.streamer:
            return batch
        assert self.team.bridge
        lent = streamer.claim(len(batch))[: len(batch)]
        for source, target in zip(batch.inputs, lent.inputs, strict=True):
            self.team.bridge.copy(source, target)
        lent.sums.zero_()
        return lent
