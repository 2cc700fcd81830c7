"""The Ray Serve applications. For `serve deploy`: `build`, and `build_host` for an expert host."""

import ipaddress
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray import serve
from ray.serve.context import _get_global_client

from moeray.cluster.hosts.coordinator import Coordinator
from moeray.cluster.hosts.identity import experts_identity
from moeray.cluster.placement import Member, Placement
from moeray.cluster.planning.api_key import UNSEEN_SHELL, with_key
from moeray.cluster.planning.config import ServerConfig, prepare
from moeray.cluster.planning.survey import Survey, survey
from moeray.cluster.redeploy import (
    Application,
    application_of,
    running_here,
    succeeding,
    with_version,
)
from moeray.cluster.roles.attention import AttentionWorker
from moeray.cluster.roles.cache import CacheService
from moeray.cluster.roles.expert import ExpertSettings, ExpertWorker
from moeray.cluster.roles.host_expert import HostExpertWorker
from moeray.cluster.roles.router import Router
from moeray.cluster.roles.worker import FLUSH_SECONDS
from moeray.cluster.settings import NODE_LABEL, DeploySettings, HostSettings
from moeray.kernels.isa import INVARIANT_ISAS

OPEN_REQUESTS = 1024  # through Serve's proxy; its default of 5 would cap the batch
HANDOVER_SECONDS = 3600  # for a leaving host's experts to load elsewhere

T = TypeVar("T")

log = logging.getLogger("ray.serve")


def build(settings: DeploySettings) -> serve.Application:
    application, proxy_host = application_of(settings), _proxy_host()
    if "port" not in settings.model_fields_set or settings.port is None:  # the proxy has it
        settings = settings.model_copy(update={"port": None, "host": proxy_host or settings.host})
    node = settings.node or ray.util.get_node_ip_address()
    return assemble(*_run_on(node, _prepare, settings, application, proxy_host), node)


def build_host(settings: HostSettings) -> serve.Application:
    found, placement = _run_on(settings.node, _survey, settings, application_of(settings))

    def deployment(member: Member) -> Any:
        return _deployment(HostExpertWorker, member, placement, settings.node, HANDOVER_SECONDS)

    first, *others = placement.members
    siblings = [deployment(member).bind(settings, found) for member in others]
    return deployment(first).bind(settings, found, *siblings)


def assemble(
    config: ServerConfig,
    placement: Placement,
    coordinator: Coordinator | None = None,
    node: str | None = None,
) -> serve.Application:
    """One deployment per member, on the node whose cores and memory the config describes.

    `placement` is the config's, with builds.
    """
    settings, reads = config.settings, config.bytes_to_load()
    node = node or ray.util.get_node_ip_address()

    def deploy(member: Member, role: Any, *args: Any) -> serve.Application:
        farewell = settings.drain_timeout + 2 * FLUSH_SECONDS
        return _deployment(role, member, placement, node, farewell).bind(*args)

    workers = [deploy(member, CacheService, settings) for member in placement.of("cache")]
    for member in placement.of("expert"):
        workers.append(deploy(member, ExpertWorker, _for_experts(config), reads[member.name]))
    for member in placement.of("attention"):
        args = config.checkpoint, config.draft, config.card.vocabulary, config.plan
        workers.append(deploy(member, AttentionWorker, settings, *args, reads[member.name]))
    known = settings, config.card, config.notices, coordinator
    return deploy(placement.member("router"), serve.ingress()(Router), *known, *workers)


def _for_experts(config: ServerConfig) -> ExpertSettings:
    settings, clients = config.settings, len(config.placement.of("attention"))
    numerics = settings.quantize, settings.isa, settings.deterministic
    paging = config.plan.paging(settings.cache_dir if config.placement.of("cache") else None)
    return ExpertSettings(config.checkpoint, config.host_layers, *numerics, clients, paging)


def _proxy_host() -> str | None:
    """It counts beside a port too: an application can get a route without being built again."""
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None or ray.get(client._controller.get_proxy_location.remote()) == "Disabled":
        return None
    return client.http_config.host


def _prepare(
    settings: DeploySettings, application: Application | None, proxy_host: str | None
) -> tuple[ServerConfig, Placement, Coordinator | None]:
    running = running_here(application, ray.util.get_node_ip_address())
    config = prepare(with_key(settings, proxy_host), running=running)
    notices = [*config.notices, *_store_notices(config.plan.object_store_bytes)]
    if not (config.settings.api_key or settings.no_api_key):
        notices.append(f"There is no API key, so only this host is served. {UNSEEN_SHELL}")
    config = replace(config, notices=tuple(notices))
    experts, options = _for_experts(config), application.actor_options if application else None
    identities = {m.name: experts.identity(m, options) for m in config.placement.of("expert")}
    # Again, since a download may have taken hours.
    running = running_here(application, ray.util.get_node_ip_address())
    placement = succeeding(config.placement, running, identities)
    return config, placement, _coordinator(config, settings) if settings.expert_hosts else None


def _store_notices(needed: int) -> Iterator[str]:
    own = ray.get_runtime_context().get_node_id()
    [size] = [
        n["Resources"].get("object_store_memory", 0) for n in ray.nodes() if n["NodeID"] == own
    ]
    if size < needed:
        yield (
            f"Ray's object store has {int(size) >> 20} MiB on this node, so long prompts may pass "
            f"through the disk. Start Ray with --object-store-memory {needed}."
        )


def _survey(settings: HostSettings, application: Application | None) -> tuple[Survey, Placement]:
    found = survey(settings)
    running = running_here(application, ray.util.get_node_ip_address())
    return found, succeeding(found.placement, running, {})


def _coordinator(config: ServerConfig, settings: DeploySettings) -> Coordinator:
    checkpoint = config.checkpoint
    arithmetic = settings.isa or INVARIANT_ISAS[0], settings.expert_workers or 1
    return Coordinator(
        checkpoint.spec.routing.experts,
        settings.expert_replicas,
        experts_identity(checkpoint, settings.quantize),
        arithmetic if settings.deterministic else None,
    )


def _run_on(node: str, work: Callable[..., T], *args: Any) -> T:
    """Waits for as long as the node takes to join."""
    call = ray.remote(max_calls=1, **_pinned_to(node))(work).remote(*args)
    while not ray.wait([call], timeout=30)[0]:
        log.warning("Still waiting for the node %r. `ray list nodes` shows those there are.", node)
    return ray.get(call)


def _pinned_to(node: str) -> dict[str, Any]:
    """Cores come from the placement: Ray's own count of them is only bookkeeping."""
    try:
        return {"num_cpus": 0, "resources": {f"node:{ipaddress.ip_address(node)}": 0.001}}
    except ValueError:
        return {"num_cpus": 0, "label_selector": {NODE_LABEL: node}}


def _deployment(role: Any, member: Member, placement: Placement, node: str, farewell: float) -> Any:
    deployment = serve.deployment(
        role,
        name=member.deployment,
        num_replicas=1,
        # Changing `user_config` restarts nothing, unlike changing a constructor's arguments.
        user_config=placement.model_dump(mode="json"),
        ray_actor_options=_pinned_to(node),
        max_ongoing_requests=OPEN_REQUESTS,
        health_check_period_s=2,
        health_check_timeout_s=10,  # three in a row, and a frozen worker is replaced
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=farewell,
    )
    return with_version(deployment, member.build)
