"""What every role does alike: bind to its cores, load in the background, and say how it is."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray import serve
from ray.serve._private import replica

from moeray.cluster.channels.loaders import OtherLoaders
from moeray.cluster.channels.peer import POLL_SECONDS, Peer
from moeray.cluster.logs import WorkerLog
from moeray.cluster.placement import Member, Placement, Role
from moeray.cluster.redeploy import await_end
from moeray.cluster.status import Status
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.convoy import END, Convoy, Reader
from moeray.workers.errors import UserError
from moeray.workers.machine.memory import resident_bytes
from moeray.workers.machine.topology import bind, discover

FLUSH_SECONDS = 5  # for an attention worker's last blocks
FIND_SECONDS = 2  # after which a worker that has not answered is taken to be gone

log = logging.getLogger(__name__)


class Worker:
    """Serve calls `reconfigure` and `check_health`; other workers call the rest directly."""

    placement: Placement
    member: Member

    def __init__(self, checkpoint_bytes: int = 0, notices: tuple[str, ...] = ()) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self._status = Status(pid=os.getpid(), host=self.host, notices=notices)
        self._updating = threading.Lock()
        self._expected_bytes = checkpoint_bytes
        self._loaded_bytes = 0
        self._log: WorkerLog | None = None
        self._convoy: Convoy | None = None
        confine_replica_port(self.host)

    def reconfigure(self, table: dict[str, Any]) -> None:
        """A worker that a change leaves running only learns who its new peers are."""
        self.placement = Placement.model_validate(table).on(discover())
        if self._status.state != "starting":
            return
        self.member = self.placement.member(serve.get_replica_context().deployment)
        self._log = WorkerLog(self.member.build)
        self.update(last_exit=self._log.exit.previous)
        member = self.member
        self.update(
            state="loading", build=member.build, cpus=member.cpus, numa_node=member.numa_node
        )
        threading.Thread(target=self._start, name="load", daemon=True).start()

    def check_health(self) -> None:
        if (status := self.status()).state == "failed":
            raise RuntimeError(status.error)

    def status(self) -> Status:
        return dataclasses.replace(
            self._status,
            warnings=self._log.warnings if self._log else (),
            read_to=self._convoy.position if self._convoy else 0,
        )

    def counters(self) -> dict[str, float]:
        return {"resident_bytes": resident_bytes()}

    def start(self) -> None:
        """Get ready to serve. Runs on a thread that is already bound to its cores."""
        raise NotImplementedError

    def join_convoy(self, checkpoint: Checkpoint, readers: int) -> list[Reader]:
        """Each reader must be closed. Until then, the host's other workers keep pace with it."""
        others = OtherLoaders(self.placement, self.member)
        self._convoy = convoy = Convoy(checkpoint, readers, others.slowest)

        def leave() -> None:
            with contextlib.suppress(OSError):  # which the load itself reports
                while convoy.drop_passed() < END:
                    time.sleep(POLL_SECONDS)
            others.close()

        threading.Thread(target=leave, name="convoy", daemon=True).start()
        return convoy.readers

    def keep_up(self) -> None:
        """What that thread goes on to do once the worker is ready."""

    async def __del__(self) -> None:
        """Serve calls this before it stops a replica, and limits its time."""
        self.update(stopping=True)
        if self._log and self._status.state != "failed":
            self._log.exit.clear()
        await self.finish()

    async def finish(self) -> None:
        await self.outlast("attention", math.inf)

    async def outlast(self, role: Role, seconds: float) -> None:
        """Serve stops all roles at once, and those that call this one have requests to finish."""
        if self.status().ready:
            peers = [Peer(member) for member in self.placement.of(role)]
            await until(lambda: all(peer.status.pid for peer in peers), FIND_SECONDS)
            await until(lambda: not any(peer.status.pid for peer in peers), seconds)

    def update(self, **changes: Any) -> None:
        with self._updating:
            if self._log and changes.get("state") == "failed" != self._status.state:
                self._log.exit.fail(changes["error"])
            self._status = dataclasses.replace(self._status, **changes)

    def count_loaded(self, more_bytes: int) -> None:
        self._loaded_bytes += more_bytes
        self.update(progress=min(round(self._loaded_bytes / self._expected_bytes, 4), 0.9999))

    def _bind(self) -> None:
        self.update(numa_bound=bind(self.member.cpus, self.member.memory_nodes))
        if self.member.memory_nodes and not self._status.numa_bound:
            log.warning("Its memory cannot be bound to NUMA nodes. A container needs SYS_NICE.")

    def _start(self) -> None:
        try:
            if self.member.cpus:
                await_end(self.placement.predecessors)
                self._bind()
            self.start()
            self.update(state="ready", progress=1.0)
            self.keep_up()
        except Exception as error:
            is_plain = isinstance(error, UserError)
            is_bug = not (is_plain or isinstance(error, OSError))
            log.error("It has failed: %s", error, exc_info=is_bug)
            why = str(error) if is_plain else f"{type(error).__name__}: {error}"
            self.update(state="failed", error=why)


async def until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def confine_replica_port(host: str) -> None:
    """Serve opens a gRPC port on every interface just after a constructor, and has no setting."""
    if host == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, f"{host}:0")
