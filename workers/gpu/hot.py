"""Keeping the most used experts on the GPU."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from moeray.workers.errors import UserError
from moeray.workers.gpu.popularity import Popularity, Swap
from moeray.workers.gpu.resident import ResidentExperts
from moeray.workers.gpu.ring import Ring
from moeray.workers.spec import ModelSpec

REVIEW_TOKENS = 64
SWAPS_PER_REVIEW = 16  # about a millisecond each for the largest experts

log = logging.getLogger(__name__)


class HotExperts:
    """Without a `ring`, the experts are on other hosts, and newcomers come from the checkpoint."""

    def __init__(
        self,
        spec: ModelSpec,
        residents: Mapping[int, ResidentExperts],
        ring: Ring | None,
        device: torch.device,
    ) -> None:
        self._spec, self._residents, self._ring = spec, residents, ring
        shape = spec.layers, spec.routing.experts
        self.counts = torch.zeros(shape, dtype=torch.int32, device=device)
        self._popularity = Popularity(*shape)
        self._tokens = 0
        self._readable, self._disk = True, ThreadPoolExecutor(1, "hot-experts")
        self.arriving: Future[list[tuple[Swap, torch.Tensor]]] | None = None
        self.choices = self.hits = self.swaps = 0

    def before_step(self, tokens: int) -> None:
        if self._tokens >= REVIEW_TOKENS:
            self._review()
        self._tokens += tokens

    def forget(self) -> None:
        self.counts.zero_()
        self._tokens = 0

    def _review(self) -> None:
        counts, tokens = self.counts.to("cpu", copy=True).numpy(), self._tokens
        self.forget()
        if self.arriving and self.arriving.done():
            for swap, row in self.arriving.result():
                self._residents[swap.layer].put([swap.place], [swap.expert], [row])
                self.swaps += 1
            self.arriving = None
        held = {layer: resident.held for layer, resident in self._residents.items()}
        self.choices += int(counts.sum())
        self.hits += sum(int(counts[layer, experts].sum()) for layer, experts in held.items())
        self._popularity.observe(counts, tokens)
        swaps = self._popularity.swaps(held, SWAPS_PER_REVIEW)
        if self._ring:
            self._fetch(self._ring, swaps)
        elif swaps and self._readable and not self.arriving:
            self.arriving = self._disk.submit(self._read, swaps)

    def _fetch(self, ring: Ring, swaps: Sequence[Swap]) -> None:
        for layer in {swap.layer for swap in swaps}:
            own = [swap for swap in swaps if swap.layer == layer]
            self._residents[layer].fetch(ring, [s.place for s in own], [s.expert for s in own])
            self.swaps += len(own)

    def _read(self, swaps: Sequence[Swap]) -> list[tuple[Swap, torch.Tensor]]:
        """Beside the steps, which must not wait for a disk."""
        layers = [self._residents[swap.layer].layer for swap in swaps]
        checkpoint = layers[0].weights.checkpoint
        try:
            checkpoint.require_unchanged()
            rows = [(s, layer.read(s.expert)) for s, layer in zip(swaps, layers, strict=True)]
            checkpoint.require_unchanged()
        except (UserError, OSError) as error:
            log.warning("The hot experts stay as they are from now on. %s", error)
            self._readable = False
            return []
        return rows
