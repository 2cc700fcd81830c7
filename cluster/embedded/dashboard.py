"""Ray has no setting that keeps its dashboard's two processes from starting."""

from typing import Any

from ray._private import services
from ray._private.node import Node
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    persist_port,
)

AGENT_PORTS = DASHBOARD_AGENT_LISTEN_PORT_NAME, METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME
UNUSED = -1
STAND_IN = "sh", "-c", "read _"  # the raylet needs an agent's process, and holds its input open


def leave_out_dashboard() -> None:
    """Its head would only gather usage statistics, and its agent would delay the start."""
    start_raylet = Node.start_raylet
    python = services._build_python_executable_command_memory_profileable

    def start_without_agent(node: Node, *arguments: Any, **options: Any) -> None:
        for name in AGENT_PORTS:  # which the raylet waits for
            persist_port(node.get_session_dir_path(), node.node_id, name, UNUSED)
        start_raylet(node, *arguments, **options)

    def command(component: str, *others: Any) -> list[str]:
        return [*STAND_IN] if component == "dashboard_agent" else python(component, *others)

    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    Node.start_raylet = start_without_agent  # type: ignore[assignment]
    services._build_python_executable_command_memory_profileable = command  # type: ignore[assignment]
