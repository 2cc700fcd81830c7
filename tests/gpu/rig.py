"""A model on the device, with expert workers that are in this process and can fail."""

import os

import numpy as np

from moeray.kernels.cpu import Pool
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.expert_shard import ExpertShard
from moeray.workers.gpu.model import load_gpu_model
from moeray.workers.gpu.plan import plan_gpu
from moeray.workers.gpu.staging import Stager
from moeray.workers.models.step import Span
from moeray.workers.transports.mailbox import MailboxExperts, MailboxServer

NEVER = 10**9
CPUS = sorted(os.sched_getaffinity(0))


class Hosts:
    client, version = 1, 7

    def __init__(self, checkpoint, layers, count):
        self.shards = [
            ExpertShard(checkpoint, Pool([CPUS[index % len(CPUS)]]), index, count, layers=layers)
            for index in range(count)
        ]
        self.stagers = [Stager(shard) for shard in self.shards]
        self.orders = []
        self.stages_left = NEVER
        self.restart()

    def restart(self, version=version):
        self.servers = [MailboxServer(shard, 2, version) for shard in self.shards]
        self.addresses = [server.address for server in self.servers]
        self.experts = MailboxExperts(self.addresses, self.client, version, Pool(CPUS[:1]), True)

    def stage(self, order):
        if not self.stages_left:
            raise ExpertsUnavailable("down")
        self.stages_left -= 1
        self.orders.append(order)
        for stager in self.stagers:
            stager.stage(order)


def load(path, device, *, gpu_bytes=2 << 30, stream_from=NEVER, edit=lambda plan: plan, **settings):
    checkpoint, _ = open_checkpoint(path)
    settings = {"max_context": 512, "hot_experts": 0} | settings
    plan = edit(plan_gpu(checkpoint, gpu_bytes, available=1 << 40, **settings))
    hosts = Hosts(checkpoint, plan.host_layers, 2)
    model = load_gpu_model(
        checkpoint, plan, device, Pool(CPUS[:1]), hosts,
        stream_from=stream_from, flashinfer=device.type == "cuda",
    )  # fmt: skip
    return model, hosts


def logits_in_chunks(model, tokens, chunks):
    """Those of every token."""
    pages, rows, start = list(range(-(-len(tokens) // PAGE_TOKENS)))[::-1], [], 0
    for count in chunks:
        span = Span(tokens[start : start + count], start, pages, logits=count)
        rows.append(model.forward([span]).copy())
        start += count
    return np.concatenate(rows)
