"""Context shift: moving cached tokens to earlier positions."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeray.kernels import kv
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.job import Job
from moeray.workers.engine.scheduler import Scheduler
from moeray.workers.models.rope import frequencies
from moeray.workers.models.step import Model
from moeray.workers.spec import LatentAttention, ModelSpec, Rope


def shift_context(model: Model, scheduler: Scheduler, job: Job) -> int:
    """Returns how many tokens were dropped."""
    assert job.context_shift
    dropped = job.context_shift.stride * PAGE_TOKENS
    for source, target in scheduler.shift(job, job.context_shift):
        arrays = model.read_page(source)
        turn_back(model.spec, arrays["kv"], dropped)
        model.write_page(target, arrays)
    return dropped


def turn_back(spec: ModelSpec, rows: NDArray[Any], tokens: int) -> None:
    """Rotate the keys in cached rows, in place, to `tokens` positions earlier."""
    attention, rope = spec.attention, spec.rope
    if not isinstance(attention, LatentAttention):
        _turn(kv.columns(rows, 0, attention.cached_dims // 2), attention.query_dims, rope, tokens)
        return
    end = attention.latent_dims
    _turn(kv.columns(rows, attention.kv_rank, end), rope.dims, rope, tokens)
    if attention.indexer:
        rope = replace(rope, adjacent_pairs=attention.indexer.adjacent_pairs)
        _turn(kv.columns(rows, end, end + rope.dims), rope.dims, rope, tokens)


def _turn(stored: NDArray[Any], head: int, rope: Rope, tokens: int) -> None:
    keys, dims = kv.read_values(stored), rope.dims
    heads = keys.reshape(-1, head)
    if rope.adjacent_pairs:
        first, second = heads[:, 0:dims:2], heads[:, 1:dims:2]
    else:
        first, second = heads[:, : dims // 2], heads[:, dims // 2 : dims]
    # Without YaRN's amplitude, which the keys have already.
    angles = -tokens * frequencies(rope).astype(np.float64)
    cosines, sines = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first[:], second[:] = first * cosines - second * sines, first * sines + second * cosines
    kv.write_values(keys, stored)
