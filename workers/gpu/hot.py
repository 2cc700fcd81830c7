"""Keeping the most used experts on the GPU."""

from collections.abc import Mapping

import torch

from moeray.workers.gpu.popularity import Popularity
from moeray.workers.gpu.resident import ResidentExperts
from moeray.workers.gpu.ring import Ring
from moeray.workers.spec import ModelSpec

REVIEW_TOKENS = 64
SWAPS_PER_REVIEW = 16  # about a millisecond each for the largest experts


class HotExperts:
    def __init__(
        self,
        spec: ModelSpec,
        residents: Mapping[int, ResidentExperts],
        ring: Ring,
        device: torch.device,
    ) -> None:
        self._spec, self._residents, self._ring = spec, residents, ring
        shape = spec.layers, spec.routing.experts
        self.counts = torch.zeros(shape, dtype=torch.int32, device=device)
        self._popularity = Popularity(*shape)
        self._tokens = 0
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
        held = {layer: resident.held for layer, resident in self._residents.items()}
        self.choices += int(counts.sum())
        self.hits += sum(int(counts[layer, experts].sum()) for layer, experts in held.items())
        self._popularity.observe(counts, tokens)
        swaps = self._popularity.swaps(held, SWAPS_PER_REVIEW)
        for layer in {swap.layer for swap in swaps}:
            own = [swap for swap in swaps if swap.layer == layer]
            self._residents[layer].fetch(
                self._ring, [s.place for s in own], [s.expert for s in own]
            )
            self.swaps += len(own)
