"""The Ray Serve application. For `serve deploy`: `moeray.cluster.application:build`."""

from typing import Any

import ray
from ray import serve

from moeray.cluster.blueprint import Blueprint, prepare
from moeray.cluster.placement import Placement, Seat
from moeray.cluster.roles.attention import AttentionWorker
from moeray.cluster.roles.cache import CacheService
from moeray.cluster.roles.expert import ExpertWorker
from moeray.cluster.roles.router import Router
from moeray.cluster.settings import Settings

OPEN_REQUESTS = 1024  # through Serve's proxy; its default of 5 would cap the batch


def build(settings: Settings) -> serve.Application:
    if "port" not in settings.model_fields_set:  # Serve's proxy has the default one
        settings = settings.model_copy(update={"port": None})
    return assemble(prepare(settings))


def assemble(blueprint: Blueprint) -> serve.Application:
    """One deployment per seat, on the host whose cores and memory the blueprint describes."""
    settings, checkpoint, plan = blueprint.settings, blueprint.checkpoint, blueprint.plan
    placement = blueprint.placement.on_host(ray.util.get_node_ip_address())
    reads = blueprint.bytes_to_load()

    def deploy(seat: Seat, role: Any, *args: Any) -> serve.Application:
        return _deployment(role, seat, placement).bind(settings, *args)

    workers = [deploy(seat, CacheService) for seat in placement.of("cache")]
    for seat in placement.of("expert"):
        layers = blueprint.host_layers
        workers.append(deploy(seat, ExpertWorker, checkpoint, layers, reads[seat.name]))
    for seat in placement.of("attention"):
        args = checkpoint, blueprint.card.vocabulary, plan, reads[seat.name]
        workers.append(deploy(seat, AttentionWorker, *args))
    return deploy(
        placement.seat("router"),
        serve.ingress()(Router),
        blueprint.card,
        *workers,
    )


def _deployment(role: Any, seat: Seat, placement: Placement) -> Any:
    return serve.deployment(
        role,
        name=seat.name,
        num_replicas=1,
        # Changing `user_config` restarts nothing, unlike changing a constructor's arguments.
        user_config=placement.model_dump(mode="json"),
        # Cores come from the table: Ray's own count of them is only bookkeeping.
        ray_actor_options={"num_cpus": 0, "resources": {f"node:{seat.host}": 0.001}},
        max_ongoing_requests=OPEN_REQUESTS,
        health_check_period_s=3,
        health_check_timeout_s=20,
    )
