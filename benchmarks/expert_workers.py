"""One-core expert workers in processes of their own, for measuring the ways to reach them."""

import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Collection, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.experts.mailbox import MailboxServer
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.tcp.client import Table, TcpExperts
from moeray.workers.experts.tcp.server import HostServer
from moeray.workers.models.experts import Experts

LOOPBACK = "127.0.0.1"
STEP_TOKENS = 1024


class Served:
    """What runs in the worker's process."""

    def __init__(
        self, checkpoint: Checkpoint, cpu: int, shares_cores: bool = True, **share: Any
    ) -> None:
        self._shard = ExpertShard(checkpoint, ThreadPool([cpu]), **share)
        self._mailbox = MailboxServer(self._shard, 1, 0, STEP_TOKENS)
        self._host = HostServer(self._shard, LOOPBACK, shares_cores)
        self.attach, self.hold = self._host.attach, self._shard.hold

    def addresses(self) -> tuple[Any, Any]:
        return self._mailbox.address, self._host.address

    def computing_seconds(self) -> float:
        return self._shard.counters()["expert_seconds"]

    def echo(self, asked: int, answered: int, work: tuple[Any, ...] | None) -> int:
        """A bare socket's port. A reply starts with the seconds that `work` took before it."""
        listener = socket.create_server((LOOPBACK, 0))

        def serve() -> None:
            with listener, listener.accept()[0] as peer:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                request, reply = bytearray(asked), np.zeros(answered // 8)
                out = np.empty_like(work[1]) if work else None
                while peer.recv_into(request, asked, socket.MSG_WAITALL):
                    if work:
                        began = time.perf_counter()
                        self._shard.compute(*work, out)
                        reply[0] = time.perf_counter() - began
                    peer.sendall(reply)

        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()[1]


def _serve(pipe: Connection, checkpoint: Checkpoint, cpu: int, share: dict[str, Any]) -> None:
    os.sched_setaffinity(0, [cpu])
    served = Served(checkpoint, cpu, **share)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(served, method)(*arguments))


class Worker:
    """`share` is ExpertShard's arguments, and `shares_cores`. It ends with this process."""

    def __init__(self, checkpoint: Checkpoint, cpu: int, **share: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, checkpoint, cpu, share
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.mailbox, self.host = self.call("addresses")

    def call(self, method: str, *arguments: Any) -> Any:
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def __del__(self) -> None:
        self._process.kill()


def by_tcp(
    checkpoint: Checkpoint, threads: ThreadPool, held: Mapping[Worker, Collection[int]]
) -> Experts:
    """As the CPU decoder reaches these hosts, each with its experts."""
    hosts = {str(index): worker for index, worker in enumerate(held)}
    holders = [
        [name for name, worker in hosts.items() if expert in held[worker]]
        for expert in range(checkpoint.spec.routing.experts)
    ]
    experts = TcpExperts(checkpoint.spec, invariant=False)
    experts.follow(Table(0, {name: worker.host for name, worker in hosts.items()}, holders))
    return experts.on(threads)
