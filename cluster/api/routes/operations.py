"""The routes for operators: /health, /cluster and /metrics."""

import time
from typing import Any

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import JSONResponse, Response

from moeray.cluster.api.backend import Backend
from moeray.cluster.api.metrics import Metrics
from moeray.cluster.status import LoadWatch, Report, by_name, can_serve

ADVANCING_SECONDS = 60


def operations_routes(backend: Backend, metrics: Metrics) -> APIRouter:
    routes, loads = APIRouter(), LoadWatch()

    @routes.get("/health")
    @routes.head("/health", include_in_schema=False)
    async def health(allow_loading: bool = False) -> Response:
        """Needs no key, so it names no process, path or error."""
        reports = backend.reports()
        loads.look(by_name(reports))
        degraded = [
            {"name": r.member.name, "state": r.status.state, "progress": r.status.progress}
            for r in reports
            if not r.status.ready or r.status.error or r.status.stalled
        ]
        if can_serve(reports):
            return JSONResponse({"status": "degraded" if degraded else "ok", "degraded": degraded})
        if allow_loading and time.monotonic() - loads.advanced_at < ADVANCING_SECONDS:
            return JSONResponse({"status": "loading", "degraded": degraded})
        return JSONResponse({"status": "unavailable", "degraded": degraded}, 503)

    @routes.get("/cluster")
    async def cluster() -> Response:
        workers = [_describe(report) for report in backend.reports()]
        return JSONResponse({"placement_version": backend.placement_version, "workers": workers})

    @routes.get("/metrics")
    async def scrape() -> Response:
        return Response(
            metrics.render(await backend.measure()), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    return routes


def _describe(report: Report) -> dict[str, Any]:
    member, status = report.member, report.status
    error = status.error or (None if status.ready else status.last_exit)
    return {
        "name": member.name,
        "role": member.role,
        "pid": status.pid,
        "host": status.host,
        "state": status.state,
        "progress": status.progress,
        "restarts": status.restarts,
        "error": error and _text(error),
        "last_exit": status.last_exit,
        "warnings": status.warnings,
        "cpus": status.cpus or member.cpus,
        "numa_node": status.numa_node if status.cpus else member.numa_node,
        "numa_bound": status.numa_bound,
        "isa": status.isa,
        "attention": [
            {"kernels": each.kernels, "reason": _text(each.reason), "remedy": each.remedy}
            for each in status.attention
        ],
        "resident_bytes": status.resident_bytes,
        "experts": sorted(status.share.held) if status.share else None,
        "notices": [_text(notice) for notice in status.notices],
    }


def _text(message: str) -> str:
    """A path in it may hold bytes that are no text."""
    return message.encode(errors="replace").decode()
