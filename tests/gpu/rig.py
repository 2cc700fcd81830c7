"""A model on the device, with expert workers that are in this process and can fail."""

import copy
import os
from dataclasses import replace

import numpy as np
import torch

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.checkpoints.weights import WeightLoader
from moeray.workers.experts.in_process import InProcessExperts
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.mailbox import MailboxExperts, MailboxServer, mailbox_for_gpu
from moeray.workers.experts.paged import open_shard
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.residency import Paging
from moeray.workers.experts.staging import Stager
from moeray.workers.experts.workers import ExpertWorkers
from moeray.workers.gpu.hybrid import relay_all
from moeray.workers.gpu.load import load_on_gpus
from moeray.workers.gpu.timing import stream_all
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.step import Span
from moeray.workers.planning.division import Division
from moeray.workers.planning.planner import make_plan
from tests.support.families import FAMILIES, HYBRIDS, random_model
from tests.support.running import make_shard
from tests.support.text import save_tokenizer

NEVER = 10**9
CPUS = sorted(os.sched_getaffinity(0))
TINY = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
WHERE_SET = {
    **{"intermediate_size": 32, "moe_intermediate_size": 96, "num_key_value_heads": 2},
    **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32},
    **{"v_head_dim": 32, "n_routed_experts": 8, "num_experts_per_tok": 2},
}


def save_tiny(family, folder, **changes):
    """A model that is small enough for the interpreter: its folder, and the model itself."""
    own = {name: size for name, size in WHERE_SET.items() if name in (FAMILIES | HYBRIDS)[family]}
    model = random_model(family, **TINY | own | changes)
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder, model


def halve(work):
    """The expert workers get every other expert, and the cards take turns at the rest."""
    chosen = np.flatnonzero(work.counts)
    return Division(chosen[::2], (chosen[1::2],), 60)


def streaming_from(tokens):
    return lambda work: stream_all(work.card, work) if work.tokens >= tokens else relay_all(work)


class Watched(Stager):
    def __init__(self, shard):
        super().__init__(shard)
        self.orders, self.stages_left, self.before = [], NEVER, lambda: None

    def stage(self, ring, order):
        if not self.stages_left:
            raise BrokenPipeError  # its pipes close, as when it dies
        self.stages_left -= 1
        self.before()
        self.orders.append(order)
        super().stage(ring, order)


class Hosts(ExpertWorkers):
    version = 7

    def __init__(self, checkpoint, layers, count, resident=None):
        self.shards, paging = [], None if resident is None else Paging(resident)
        for index in range(count):
            threads = ThreadPool([CPUS[index % len(CPUS)]])
            loader = Loader(ShardSlice(checkpoint, index, count), threads)
            self.shards.append(open_shard(loader, layers, paging))
            self.shards[-1].load()
        self.stagers = [Watched(shard) for shard in self.shards]
        self.orders, self.remote, self.lines = self.stagers[0].orders, False, 0
        self.threads = ThreadPool(CPUS[:1])
        self._for_cpu = [MailboxServer(shard, 1, self.version) for shard in self.shards]
        addresses = [server.address for server in self._for_cpu]
        self.experts = MailboxExperts(addresses, 0, self.version, self.threads, True)
        self.restart()

    def restart(self, version=version):
        self.servers = [mailbox_for_gpu(shard, version) for shard in self.shards]

    @property
    def addresses(self):
        return [server.address for server in self.servers]

    @property
    def calls(self):
        return self.shards[0].counters()["expert_calls"]

    def open_line(self, worker, line):
        self.lines += 1
        self.stagers[worker].open(line)


def load(
    path, device, *, gpu_bytes=(2 << 30,), stream_from=NEVER, edit=lambda card: card,
    deferred=0, mtp=False, division=None, capacity=None, hosts=None, **settings,
):  # fmt: skip
    """Every card is `device`, unless there are more GPUs. With no `stream_from`, it is measured."""
    opened = path if isinstance(path, Checkpoint) else open_checkpoint(path, mtp)[0]
    checkpoint = Trades(deferred_experts=deferred).apply(opened)
    settings = {"max_context": 512, "hot_experts": 0} | settings
    plan = make_plan(checkpoint, gpu_bytes, available=1 << 40, **settings)
    plan = replace(plan, cards=tuple(map(edit, plan.cards)))
    plan = replace(plan, capacity=replace(plan.capacity, **capacity or {}))
    hosts = hosts or Hosts(checkpoint, plan.host_layers(checkpoint.spec), 2, plan.resident)
    devices = [device] * len(gpu_bytes)
    if device.type == "cuda":
        devices = [f"cuda:{at % torch.cuda.device_count()}" for at in range(len(gpu_bytes))]
    weights = WeightLoader(checkpoint, CpuOps(hosts.threads), hosts.threads)
    division = division or (stream_from and streaming_from(stream_from))
    model = load_on_gpus(weights, plan, hosts, devices, division=division)
    return model, hosts


def on_cpu(path, capacity):
    checkpoint, threads = open_checkpoint(path)[0], ThreadPool(CPUS[:1])
    experts = InProcessExperts(make_shard(checkpoint, threads))
    return Decoder(WeightLoader(checkpoint, CpuOps(threads), threads), experts, capacity)


def load_as_served_on(device, monkeypatch, edit=lambda model: None):
    """From now on, `load_model` takes `device` for cuda:0, and never streams."""

    def load_here(weights, plan, workers, devices):
        assert devices == ["cuda:0"]
        model = load_on_gpus(weights, plan, workers, [device], division=relay_all)
        edit(model)
        return model

    monkeypatch.setattr("moeray.workers.gpu.load.load_on_gpus", load_here)
    monkeypatch.setattr("moeray.workers.gpu.load.reserve", lambda *_: None)


def skip_warm_up(model):
    model.warm_up = lambda: None


def logits_in_chunks(model, tokens, chunks):
    """Those of every token."""
    pages, rows, start = list(range(-(-len(tokens) // PAGE_TOKENS)))[::-1], [], 0
    for count in chunks:
        span = Span(tokens[start : start + count], start, pages, logits=count, text=tokens)
        rows.append(model.forward([span]).copy())
        start += count
    return np.concatenate(rows)
