"""Builds a decoder that runs on the CPU."""

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.matrix import Arena
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.weights import Progress, Quantize, WeightLoader
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.experts import Experts
from moeray.workers.models.step import Capacity


def load_model(
    checkpoint: Checkpoint,
    capacity: Capacity,
    threads: ThreadPool,
    quantize: Quantize = None,
    experts: Experts | None = None,
    progress: Progress | None = None,
    overlap: bool = False,
) -> Decoder:
    """Without `experts`, the routed experts are loaded into this process.

    `overlap` pays where the experts have cores of their own.
    """
    experts = experts or InProcessExperts(
        ExpertShard(checkpoint, threads, 0, 1, quantize, progress)
    )
    weights = WeightLoader(checkpoint, CpuOps(threads), threads, quantize, progress, Arena().take)
    return Decoder(weights, experts, capacity, overlap)
