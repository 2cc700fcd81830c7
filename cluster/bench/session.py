"""A server that lives for one run of a suite."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from moeray.cluster.api.http.listener import listen
from moeray.cluster.bench.client import Client
from moeray.cluster.bench.suite import HEADING, Ceilings, Suite
from moeray.cluster.embedded.hosting import host
from moeray.cluster.embedded.process import EmbeddedRay
from moeray.cluster.planning.config import ServerConfig, prepare
from moeray.cluster.settings import Settings
from moeray.kernels.ceilings import ceilings
from moeray.kernels.cpu import ThreadPool
from moeray.workers.engine.store.background import Background
from moeray.workers.errors import UserError
from moeray.workers.planning.demands import Demands


def run(settings: Settings, suite: Suite, json_path: Path | None) -> None:
    config = prepare(_private(settings))
    suite.require_context(config.card.context)
    report: dict[str, Any] = {"model": config.card.name, "machine": None, "results": []}
    limits = None
    if not settings.gpus:
        report["machine"] = machine = _measure_machine(config)
        memory, cpu = machine["read_bytes_per_second"], machine["int8_ops_per_second"]
        print(f"{machine['isa']}: reads {memory / 1e9:.1f} GB/s, computes {cpu / 1e9:.0f} GOP/s")
        limits = Ceilings(
            Demands(config.checkpoint, settings.quantize, settings.kv_dtype), memory, cpu
        )
    _write(report, json_path)

    def measure(url: str) -> None:
        print(f"\n{HEADING}", flush=True)
        for row in suite.run(Client(url, settings.api_key), config.card.vocab_size, limits):
            print(row, flush=True)
            report["results"].append(asdict(row))
            _write(report, json_path)

    with EmbeddedRay() as ray:
        if not host(config, ray, lambda url: Background("bench").submit(partial(measure, url))):
            sys.exit("The benchmark was interrupted.")


def _private(settings: Settings) -> Settings:
    """Random prompts must not push the user's prefixes out of the cache.

    Drafts would measure how often random text repeats, and the ceilings assume none.
    """
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    own = {"host": "127.0.0.1", "port": port, "cache_size": 0, "speculate": "off"}
    return settings.model_copy(update=own)


def _measure_machine(config: ServerConfig) -> dict[str, Any]:
    cpus = sorted({cpu for member in config.placement.members for cpu in member.cpus})
    threads = ThreadPool(cpus, config.settings.isa, config.settings.deterministic)
    memory, cpu = ceilings(threads)
    return {
        "isa": threads.isa,
        "threads": len(cpus),
        "read_bytes_per_second": memory,
        "int8_ops_per_second": cpu,
    }


def _write(report: dict[str, Any], path: Path | None) -> None:
    try:
        if path:
            path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write the results: {error}. Check --json.") from None
