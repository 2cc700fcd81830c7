"""Expert workers in processes of their own, for timing the ways to reach them."""

import multiprocessing
import os
import socket
import threading
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import numpy as np

from benchmarks.turns import timed
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.experts.loader import Loader
from moeray.workers.experts.mailbox import MailboxServer
from moeray.workers.experts.parts import ShardSlice
from moeray.workers.experts.shard import ExpertShard
from moeray.workers.experts.tcp.server import HostServer
from moeray.workers.models.experts import Experts

LOOPBACK = "127.0.0.1"
STEP_TOKENS = 1024

Call: TypeAlias = tuple[int, Any, Any, Any]  # what `Experts.submit` takes


class Served:
    """What runs in the worker's process. It holds some experts of the first layer that has any."""

    def __init__(self, checkpoint: Checkpoint, cpus: list[int], experts: Collection[int]) -> None:
        layers = checkpoint.spec.expert_layers[:1]
        self._shard = ExpertShard(Loader(ShardSlice(checkpoint), ThreadPool(cpus)), layers, experts)

    def mailbox(self) -> Any:
        self._server: Any = MailboxServer(self._shard, 1, 0, STEP_TOKENS)
        return self._server.address

    def host(self) -> Any:
        self._server = HostServer(self._shard, LOOPBACK, shares_cores=False)
        return self._server.address

    def computing_seconds(self) -> float:
        return self._shard.counters()["expert_seconds"]

    def echo(self, size: int) -> int:
        """The port of a bare socket, which sends back messages of that size."""
        listener = socket.create_server((LOOPBACK, 0))

        def serve() -> None:
            with listener, listener.accept()[0] as peer:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while message := peer.recv(size, socket.MSG_WAITALL):
                    peer.sendall(message)

        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()[1]


def _serve(pipe: Connection, checkpoint: Checkpoint, cpus: list[int], experts: range) -> None:
    os.sched_setaffinity(0, cpus)
    served = Served(checkpoint, cpus, experts)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(served, method)(*arguments))


class Worker:
    def __init__(self, checkpoint: Checkpoint, cpus: list[int], experts: range) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, checkpoint, cpus, experts
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Served`."""
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def __del__(self) -> None:
        self._process.kill()


def replayed(threads: ThreadPool, experts: Experts, calls: Sequence[Call]) -> Callable[[], float]:
    """Gives the seconds per call, when they are replayed as the decoder replays them."""
    out = np.empty_like(calls[0][1])
    program = threads.record(lambda: [(experts.submit(*call), experts.wait(out)) for call in calls])
    return lambda: timed(threads.run, program) / len(calls)
