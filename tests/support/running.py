"""Running a checkpoint on our decoder, with the tokens given."""

import os
from collections.abc import Sequence

import numpy as np

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from tests.support.callback import pipelined

CONTEXT = 512
CAPACITY = Capacity(CONTEXT // PAGE_TOKENS, CONTEXT, step_tokens=CONTEXT, step_logits=CONTEXT)


def make_threads(isa: str | None = None) -> ThreadPool:
    return ThreadPool(sorted(os.sched_getaffinity(0))[:4], isa)


def make_shard(checkpoint, threads, *share, layers=None, experts=None, **loading) -> ExpertShard:
    return ExpertShard(Loader(ShardSlice(checkpoint, *share), threads, **loading), layers, experts)


def load(checkpoint, threads, capacity=CAPACITY, quantize=None, experts=None, overlap=False):
    plan = Plan(capacity, quantize)
    if overlap and not experts:
        experts = InProcessExperts(make_shard(checkpoint, threads))
    if overlap:
        experts = pipelined(experts)
    return load_model(
        checkpoint, plan, threads, ExpertWorkers(experts, overlap) if experts else None
    )


def logits(model, tokens: Sequence[int], chunk: int = CONTEXT, first: int = 0) -> np.ndarray:
    """[tokens, vocabulary], in steps of `chunk` tokens, on pages that are out of order.

    Positions before `first` are those that an earlier call left in the cache.
    """
    pages = list(reversed(range(model.capacity.pages)))
    rows = []
    for start in range(first, len(tokens), chunk):
        piece = tokens[start : start + chunk]
        used = pages[: -(-(start + len(piece)) // PAGE_TOKENS)]
        rows.append(model.forward([Span(piece, start, used, len(piece), text=tokens)]).copy())
    return np.concatenate(rows)
