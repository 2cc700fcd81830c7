"""What workers say about themselves, for /health, /cluster and /metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from moeray.cluster.placement import Seat

State = Literal["starting", "loading", "ready", "failed", "down"]


@dataclass(frozen=True)
class Status:
    state: State = "starting"
    pid: int | None = None
    host: str | None = None
    progress: float = 0.0  # of loading, from 0 to 1
    error: str | None = None
    isa: str | None = None
    memory_bound: bool = False
    restarts: int = 0  # deaths seen by whoever watches it
    address: Any = field(default=None, repr=False)  # of its fast channel; may hold a secret

    @property
    def ready(self) -> bool:
        return self.state == "ready"


@dataclass(frozen=True)
class Report:
    seat: Seat
    status: Status
    counters: Mapping[str, float] = field(default_factory=dict)


def can_serve(reports: Sequence[Report]) -> bool:
    """That takes every expert worker and one attention worker, but not the cache."""
    ready = [(report.seat.role, report.status.ready) for report in reports]
    return ("attention", True) in ready and ("expert", False) not in ready
