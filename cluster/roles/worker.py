"""What every role does alike: take a seat, load in the background, and say how it is."""

import dataclasses
import logging
import os
import threading
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve._private import replica

from moeray.cluster.placement import Placement, Seat
from moeray.cluster.status import Status
from moeray.workers.errors import UserError
from moeray.workers.topology import bind

logger = logging.getLogger("ray.serve")


class Worker:
    """Serve calls `reconfigure` and `check_health`; other workers call the rest directly."""

    placement: Placement
    seat: Seat

    def __init__(self, checkpoint_bytes: int = 0) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self._status = Status(pid=os.getpid(), host=self.host)
        self._expected_bytes = checkpoint_bytes
        self._loaded_bytes = 0
        confine_replica_port(self.host)

    def reconfigure(self, table: dict[str, Any]) -> None:
        placement = Placement.model_validate(table)
        if self._status.state != "starting":
            if placement != self.placement:
                raise UserError("A live worker cannot change its placement. Redeploy the model.")
            return
        self.placement = placement
        self.seat = placement.seat(serve.get_replica_context().deployment)
        self.update(state="loading")
        threading.Thread(target=self._start, name="load", daemon=True).start()

    def check_health(self) -> None:
        if (status := self.status()).state == "failed":
            raise RuntimeError(status.error)

    def status(self) -> Status:
        return self._status

    def counters(self) -> dict[str, float]:
        return {"resident_bytes": psutil.Process().memory_info().rss}

    def start(self) -> None:
        """Get ready to serve. Runs on a thread that is already bound to the seat."""
        raise NotImplementedError

    def update(self, **changes: Any) -> None:
        self._status = dataclasses.replace(self._status, **changes)

    def count_loaded(self, more_bytes: int) -> None:
        self._loaded_bytes += more_bytes
        self.update(progress=min(round(self._loaded_bytes / self._expected_bytes, 2), 0.99))

    def _start(self) -> None:
        try:
            if self.seat.cpus:
                self.update(memory_bound=bind(self.seat.cpus, self.seat.numa_node))
            self.start()
        except Exception as error:
            logger.exception("%s could not start", self.seat.name)
            why = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            self.update(state="failed", error=why)
        else:
            self.update(state="ready", progress=1.0)


def confine_replica_port(host: str) -> None:
    """Serve opens a gRPC port on every interface just after a constructor, and has no setting."""
    if host == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, f"{host}:0")
