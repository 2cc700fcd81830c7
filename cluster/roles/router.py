"""The router: the HTTP API, in front of the workers."""

import asyncio
import gc
import logging
import os
from typing import Any

import ray
from fastapi import FastAPI

from moeray.cluster.api.app import create_app
from moeray.cluster.api.http.access import Access
from moeray.cluster.api.http.drain import Door
from moeray.cluster.api.http.listener import listen
from moeray.cluster.api.http.request_log import log_requests_to
from moeray.cluster.api.http.server import HttpServer
from moeray.cluster.api.model import ModelCard
from moeray.cluster.hosts.coordinator import Coordinator
from moeray.cluster.logs import WorkerLog
from moeray.cluster.placement import Placement
from moeray.cluster.roles.worker import confine_replica_port, until
from moeray.cluster.routing.fleet import Fleet
from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.cluster.terminal import REQUESTS, pipe_handler

LAST_BYTES_SECONDS = 0.2  # for Serve's proxy to pass them on


class Router:
    """With a port in its settings it listens itself: Serve's proxy costs a Ray call per chunk."""

    def __init__(
        self,
        settings: Settings,
        card: ModelCard,
        notices: tuple[str, ...],
        coordinator: Coordinator | None,
        *_workers: Any,  # bound only to make them part of the application
    ) -> None:
        host = ray.util.get_node_ip_address()
        confine_replica_port(host)
        log_requests_to(pipe_handler(REQUESTS) or logging.StreamHandler())
        self._settings = settings
        own = Status("ready", os.getpid(), host, progress=1.0, notices=notices)
        self._fleet = Fleet(own, settings.recovery_timeout, coordinator)
        self._door = Door()
        self._app = create_app(
            card, self._fleet, Access.of(settings), settings.seed, door=self._door
        )
        self._serving: asyncio.Task[None] | None = None
        gc.freeze()  # or each full collection stalls every stream while it walks the imports

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def reconfigure(self, table: dict[str, Any]) -> None:
        self._loop = asyncio.get_running_loop()
        placement = Placement.model_validate(table)
        self._fleet.log = self._fleet.log or WorkerLog(placement.member("router").build)
        self._fleet.follow(placement)
        if self._settings.port is not None and self._serving is None:
            listener = listen(self._settings.host, self._settings.port)
            self._server = HttpServer(self._app)
            self._serving = asyncio.create_task(self._server.serve([listener]))

    async def check_health(self) -> None:
        if self._serving and self._serving.done():
            raise RuntimeError("The HTTP server has stopped") from self._serving.exception()

    def status(self) -> Status:
        return self._fleet.own

    def refuse(self) -> None:
        """Admit no more requests, and wait for no worker's replacement."""
        self._door.closed = True
        self._fleet.drain()

    def drain(self) -> None:
        asyncio.run_coroutine_threadsafe(self._drain(), self._loop).result()

    async def __del__(self) -> None:
        """Serve calls this before it stops a replica, whose replacement needs the port."""
        if self._fleet.log:
            self._fleet.log.exit.clear()
        for listener in self._server.servers if self._serving else ():
            listener.close()
        await self._drain()

    async def _drain(self) -> None:
        """Refuse new requests, until the open ones have ended or had their time."""
        self.refuse()
        await until(self._owes_nothing, self._settings.drain_timeout)
        await asyncio.sleep(LAST_BYTES_SECONDS)

    def _owes_nothing(self) -> bool:
        return not (self._door.inside or (self._serving and self._server.has_unsent_bytes))
