"""The environment that makes Ray private, silent and light."""

import importlib.util
import os
import site
from collections.abc import Mapping
from pathlib import Path

from moeray.cluster.terminal import FOLDER_VARIABLE

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # or Ray reports that reporting is off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
    "RAY_AUTH_MODE": "token",
    "DASHBOARD_METRIC_PORT": "0",  # not the fixed port that another Ray would want
    "HF_HUB_OFFLINE": "1",  # the model is on disk by now
}

UNDISTURBED = {
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # weights are meant to fill the memory
    # The kernels have the only thread pool.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

# Whatever Ray does while idle, it does on the kernels' cores.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # agents wait on their input
    "RAY_enable_timeline": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_metrics_report_interval_ms": "600000",
    "RAY_raylet_report_resources_period_milliseconds": "2000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_kill_idle_workers_interval_ms": "5000",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_core_worker_internal_heartbeat_ms": "5000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_get_check_signal_interval_milliseconds": "2000",
    "RAY_io_context_monitor_probe_interval_ms": "30000",
    "RAY_ray_events_report_interval_ms": "60000",
    "RAY_health_check_period_ms": "30000",  # of the node, which the head watches itself
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_STATUS_GAUGE_REPORT_INTERVAL_S": "600",
    "RAY_SERVE_REPLICA_UTILIZATION_REPORT_INTERVAL_S": "600",
    "RAY_SERVE_REPLICA_MAX_PROCESSING_LATENCY_REPORT_INTERVAL_S": "600",
    "RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "600000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "600",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}


def private_environment(folder: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """Makes `folder` Ray's home, so that no token, address or setting is shared with another."""
    # Without this file Ray asks cloud metadata addresses where it is, even with usage stats off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = Path.home()
    kept_at_home = {
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "TRITON_HOME": str(home),
        "FLASHINFER_WORKSPACE_BASE": str(home),
        "CUDA_CACHE_PATH": str(home / ".nv/ComputeCache"),
    }
    kept = {
        name: value
        for name, value in inherited.items()
        if not (name.startswith("RAY_") or name.lower().endswith("_proxy"))
    }
    moved = dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR", FOLDER_VARIABLE], str(folder))
    if not _ray_keeps_bytecode(inherited):  # compiling it is most of every worker's start
        kept |= {"PYTHONDONTWRITEBYTECODE": ""}
        kept.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    return kept_at_home | kept | moved | PRIVATE | UNDISTURBED | QUIET


def _ray_keeps_bytecode(inherited: Mapping[str, str]) -> bool:
    """It has some, or this start will leave some for the next."""
    spec = importlib.util.find_spec("ray")
    assert spec and spec.origin and spec.cached
    writable = os.access(Path(spec.origin).parent, os.W_OK)
    return Path(spec.cached).exists() or (writable and not inherited.get("PYTHONDONTWRITEBYTECODE"))
