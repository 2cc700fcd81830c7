"""Changing a live application: which workers stay, and which must end before others load."""

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil
from pydantic import BaseModel, ValidationError
from ray.serve._private.config import DeploymentConfig
from ray.serve.context import _get_global_client

from moeray.cluster.channels.peer import statuses_in
from moeray.cluster.placement import Placement, Process
from moeray.cluster.status import Status

WAIT_SECONDS = 0.1


@dataclass(frozen=True)
class Application:
    name: str
    actor_options: str  # if they change, Serve restarts the workers whatever their version


def application_of(settings: BaseModel) -> Application | None:
    """The one that is being built from these, which Serve does not tell its builder."""
    client = _get_global_client(raise_if_no_controller_running=False)
    for name, details in client.get_serve_details()["applications"].items() if client else ():
        config = details.get("deployed_app_config") or {}
        with contextlib.suppress(ValidationError):
            theirs = type(settings)(**config.get("args", {}))
            if details["status"] == "DEPLOYING" and theirs == settings:
                options = config.get("runtime_env"), config.get("deployments")
                return Application(name, json.dumps(options, sort_keys=True))
    return None


def running_here(application: Application | None, host: str) -> list[Status]:
    """Its workers on this host, with the memory that their end would free."""
    running = []
    for status in statuses_in(application.name) if application else ():
        if status.pid and status.host == host:
            with contextlib.suppress(psutil.Error):
                memory = psutil.Process(status.pid).memory_info()
                running.append(replace(status, resident_bytes=memory.rss - memory.shared))
    return running


def succeeding(
    placement: Placement, running: list[Status], identities: Mapping[str, str]
) -> Placement:
    """A member keeps the build, and so the process, of a worker with its identity."""
    builds = {status.build for status in running if status.build and not status.stopping}
    members = []
    for member in placement.built().members:
        if identity := identities.get(member.name):
            kept = (build for build in builds if build.startswith(identity))
            member = member.model_copy(update={"build": next(kept, f"{identity}-{member.build}")})
        members.append(member)
    staying, leaving = {member.build for member in members}, []
    for status in running:
        if status.cpus and status.pid and status.build not in staying:
            with contextlib.suppress(psutil.Error):
                leaving.append((status.pid, psutil.Process(status.pid).create_time()))
    return Placement(members=tuple(members), predecessors=tuple(leaving))


def await_end(predecessors: tuple[Process, ...]) -> None:
    """Serve starts a new worker while the old one still has its memory, its GPU and its mailbox."""
    for pid, created in predecessors:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while abs(process.create_time() - created) < 2 and _holds_memory(process):
                time.sleep(WAIT_SECONDS)


def _holds_memory(process: psutil.Process) -> bool:
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


class OwnVersion(DeploymentConfig):
    """Serve gives every deployment a hash of all the `args` as its version. This keeps its own."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def with_version(deployment: Any, version: str | None) -> Any:
    config = deployment._deployment_config
    fields = dict(config) | {"version": version}
    deployment._deployment_config = OwnVersion.model_construct(config.model_fields_set, **fields)
    return deployment
