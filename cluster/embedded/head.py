"""The process that owns the embedded Ray. A first line on its standard input starts it, a later
one makes the server drain, and the end of that input stops it.

It is apart from the launcher because Ray reads its settings from the environment on import,
takes over signals, and leaves the terminal's process group, where Ctrl-C would not reach it.
"""

import contextlib
import gc
import pickle
import select
import shutil
import socket
import sys
import threading
import time
from pathlib import Path

import ray
from ray import serve
from ray.cluster_utils import Cluster
from ray.serve._private import controller
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE

from moeray.cluster.application import assemble
from moeray.cluster.channels.peer import Unreachable, call_replica
from moeray.cluster.embedded import fork_server
from moeray.cluster.embedded.dashboard import leave_out_dashboard
from moeray.cluster.embedded.process import ending

APPLICATION = "moeray"
REFUSE_SECONDS = 2
CLOSE_SECONDS = 6
WATCH_SECONDS = 2
STARTING_PACE_SECONDS = 0.05
FAREWELL_SECONDS = 0.2  # for the router to tell clients why their replies end


def start_ray(object_store_bytes: int) -> Cluster:
    """Only in a `private_environment`, and before any thread has started."""
    fork_server.start(str(Path.home() / "forks"))
    leave_out_dashboard()
    # Told the port, the raylet does not wait for its runtime agent. This keeps it free meanwhile.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    # Unlike `ray.init`, this can do without the autoscaler, the log monitor and a fixed port.
    cluster = Cluster(
        initialize_head=True,
        head_node_args={
            "num_cpus": 0,
            "num_gpus": 0,
            "resources": {"TPU": 0},  # on finding one, Ray would ask a metadata server about it
            "object_store_memory": object_store_bytes,
            "include_dashboard": False,
            "include_log_monitor": False,
            "no_monitor": True,
            "runtime_env_agent_port": reserved.getsockname()[1],
            "setup_worker_path": fork_server.__file__,
        },
    )
    reserved.detach()  # the agent may not have bound it yet
    ray.init(address=cluster.address, log_to_driver=False)
    return cluster


def _pace(_: object, seconds: float) -> None:
    """Of this process's Serve controller. A start waits for four of its rounds."""
    controller.CONTROL_LOOP_INTERVAL_S = seconds


def _next_line(cluster: Cluster) -> str:
    assert cluster.head_node
    while not select.select([sys.stdin], [], [], WATCH_SECONDS)[0]:
        for name, process in cluster.head_node.dead_processes():
            raise ChildProcessError(f"its {name} process {ending(process.returncode)}")
    return sys.stdin.readline()


def host(folder: Path) -> None:
    if not sys.stdin.readline():  # the launcher is gone
        return shutil.rmtree(folder, ignore_errors=True)
    config = pickle.loads((folder / "config").read_bytes())
    attention_workers = [member.name for member in config.placement.of("attention")]
    drain_seconds = config.settings.drain_timeout + CLOSE_SECONDS
    usual_pace = controller.CONTROL_LOOP_INTERVAL_S
    _pace(None, STARTING_PACE_SECONDS)  # which the controller inherits
    cluster = start_ray(config.plan.object_store_bytes)
    serve.start(proxy_location="Disabled")
    target = serve.RunTarget(
        assemble(config, config.placement.built()), name=APPLICATION, route_prefix=None
    )
    try:
        serve.run_many([target])  # this does not wait for the weights
    except RuntimeError as error:  # which names the deployments, and not the cause
        deployments = serve.status().applications[APPLICATION].deployments.values()
        causes = [d.message for d in deployments if d.status == "DEPLOY_FAILED"]
        raise RuntimeError("\n".join([str(error), *causes])) from None
    del config, target
    ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE).__ray_call__.remote(_pace, usual_pace)

    def drain() -> None:
        with contextlib.suppress(Unreachable):
            call_replica(APPLICATION, "router", "drain", timeout=drain_seconds)
        (folder / "drained").touch()

    while _next_line(cluster):
        threading.Thread(target=drain, daemon=True).start()
    with contextlib.suppress(Unreachable):  # or it would move the streams that are ended next
        call_replica(APPLICATION, "router", "refuse", timeout=REFUSE_SECONDS)
    for name in attention_workers:
        with contextlib.suppress(Unreachable):
            call_replica(APPLICATION, name, "close", timeout=CLOSE_SECONDS)
    time.sleep(FAREWELL_SECONDS)
    # The launcher kills everything on seeing this. If it is gone, the rest is up to us.
    with contextlib.suppress(OSError):
        (folder / "closed").touch()
    ray.shutdown()
    cluster.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    gc.enable()
    try:
        host(Path(sys.argv[1]))
    except Exception as error:  # Ray's own last words will bury it in the log
        Path(sys.argv[1], "failure").write_text(str(error) or repr(error), errors="replace")
        raise
