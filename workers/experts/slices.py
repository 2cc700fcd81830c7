"""How the workers of one host divide each expert's intermediate dimension."""

import numpy as np

from moeray.kernels.matrix import TYPES
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.stored import StoredTensor

MOST_IMBALANCE = 1.2  # beyond it, fewer workers that each span several nodes are faster
SAMPLED_TOKENS = 1000


def expert_slice(down: StoredTensor, expert: int, index: int, count: int) -> range:
    """A worker's share, in whole blocks. Remainders rotate."""
    block = TYPES[down.format].block
    each, left_over = divmod(down.columns // block, count)
    sizes = [each + ((worker - expert * left_over) % count < left_over) for worker in range(count)]
    first = sum(sizes[:index])
    return range(first * block, (first + sizes[index]) * block)


def imbalance(checkpoint: Checkpoint, count: int) -> float:
    """The busiest worker's share of one token over the mean share, with even routing."""
    spec = checkpoint.spec
    draws = np.random.default_rng(0).random((SAMPLED_TOKENS, spec.routing.experts))
    chosen = draws.argsort()[:, : spec.routing.active] % count  # the slices repeat from there on
    busiest, mean = 0.0, 0.0
    for layer in spec.expert_layers:
        down = checkpoint.tensors[f"blk.{layer}.ffn_down_exps.0"]
        widths = [
            [len(expert_slice(down, e, at, count)) for at in range(count)] for e in range(count)
        ]
        shares = np.array(widths)[chosen].sum(axis=1)
        busiest, mean = busiest + shares.max(axis=1).mean(), mean + shares.mean()
    return busiest / mean if mean else 1.0


def is_even(checkpoint: Checkpoint, count: int) -> bool:
    return imbalance(checkpoint, count) <= MOST_IMBALANCE
