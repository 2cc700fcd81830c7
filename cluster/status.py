"""What workers say about themselves, for /health, /cluster and /metrics."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from moeray.cluster.placement import Member
from moeray.kernels.gpu.backend import Backend

State = Literal["starting", "loading", "ready", "draining", "silent", "failed", "down"]


@dataclass(frozen=True)
class Share:
    """What a worker of an expert host offers, and holds."""

    serves: str  # an application's name
    identity: str  # of the weights
    room: int  # whole experts that the host's memory takes
    bandwidth: float
    wanted: frozenset[int] = frozenset()
    held: frozenset[int] = frozenset()


@dataclass(frozen=True)
class HeldGpu:
    index: int
    tensor_bytes: int  # what CUDA takes beside them is not known
    budget: int  # that it was planned with


@dataclass(frozen=True)
class Status:
    state: State = "starting"
    pid: int | None = None
    host: str | None = None
    build: str | None = None  # its member's
    progress: float = 0.0  # of loading, from 0 to 1
    read_to: int = 0  # its position in the convoy that reads the checkpoint
    stopping: bool = False  # Serve has asked it to
    error: str | None = None
    isa: str | None = None
    cpus: tuple[int, ...] = ()
    numa_node: int | None = None
    numa_bound: bool = False
    resident_bytes: int | None = None
    gpus: tuple[HeldGpu, ...] = ()
    attention: tuple[Backend, ...] = ()  # on its GPUs
    notices: tuple[str, ...] = ()  # what to change on its host
    warnings: tuple[str, ...] = ()  # the latest that it has logged
    last_exit: str | None = None  # why the process before this one ended, if nobody asked it to
    share: Share | None = None
    table_version: int = 0  # of the expert hosts' table that an attention worker follows
    stalled: bool = False  # an attention worker cannot reach every expert
    restarts: int = 0  # deaths seen by whoever watches it
    address: Any = field(default=None, repr=False)  # of its fast channel; may hold a secret

    @property
    def ready(self) -> bool:
        return self.state == "ready"


@dataclass(frozen=True)
class Report:
    member: Member
    status: Status
    counters: Mapping[str, Any] = field(default_factory=dict)


class LoadWatch:
    """Tells a load that advances from one that is stuck, or that dies and starts again."""

    def __init__(self) -> None:
        self._furthest: dict[str, float] = {}  # since each worker was last loaded
        self.advanced_at = -math.inf

    def look(self, statuses: Mapping[str, Status]) -> bool:
        """Whether one has got further than before."""
        advanced = False
        for name, status in statuses.items():
            if status.share and not status.share.wanted:
                continue  # an expert host that has yet to be told what to load
            if status.progress >= 1:
                self._furthest.pop(name, None)
            elif status.progress > self._furthest.get(name, 0):
                self._furthest[name], self.advanced_at = status.progress, time.monotonic()
                advanced = True
        return advanced


def by_name(reports: Sequence[Report]) -> dict[str, Status]:
    return {report.member.name: report.status for report in reports}


def can_serve(reports: Sequence[Report]) -> bool:
    """That takes the router, an attention worker and all that it calls, but not the cache."""
    needed = [r for r in reports if r.member.role in ("router", "expert") and not r.member.hosted]
    attention = [r.status for r in reports if r.member.role == "attention"]
    return all(r.status.ready for r in needed) and any(s.ready and not s.stalled for s in attention)
