"""The launcher's work once it has a plan: it starts Ray, shows the load, and stops it again."""

import signal
import sys
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

import httpx
from rich.console import Console

from moeray.cluster.api.http.listener import port_in_use, url_of
from moeray.cluster.embedded.kept_logs import keep_logs
from moeray.cluster.embedded.loading import Loading
from moeray.cluster.embedded.process import EmbeddedRay
from moeray.cluster.planning.config import ServerConfig
from moeray.cluster.planning.summary import summarize
from moeray.cluster.settings import Settings
from moeray.cluster.terminal import REQUESTS, WARNINGS, show_log
from moeray.workers.errors import UserError

LOADING_SECONDS = 0.1  # between looks at the workers
SERVING_SECONDS = 1.0  # between looks at Ray
DRAINING_SECONDS = 0.05


class Stop:
    """Signals only raise a flag, so that none can interrupt the clean-up."""

    def __init__(self) -> None:
        self._signals: SimpleQueue[int] = SimpleQueue()  # unlike an Event, safe in a handler
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: self._signals.put(number))

    def within(self, seconds: float) -> int | None:
        try:
            return self._signals.get(timeout=seconds)
        except Empty:
            return None


def host(
    config: ServerConfig,
    ray: EmbeddedRay,
    ready: Callable[[str], Future[Any]],
    public: bool = False,
) -> bool:
    """Give `ready` the URL once loaded. Serve until its future is done (True), or a signal."""
    assert config.settings.port is not None
    url = url_of(config.settings.host, config.settings.port)
    print(summarize(config), flush=True)
    for notice in config.notices:
        print(f"Note: {notice}", file=sys.stderr)

    stop = Stop()
    try:
        show_log(ray.folder / WARNINGS)
        if public:
            print(f"Chat, and watch the cluster, at {url}/", flush=True)
            show_log(ray.folder / REQUESTS)
        ray.start(config)
        if not _show_loading(config, url, ray, stop):
            return False
        work = ready(url)
        number = None
        while not (done := work.done()) and not (number := stop.within(SERVING_SECONDS)):
            ray.check()
        if number == signal.SIGTERM:  # a second signal cuts this short
            ray.drain()
            while not ray.drained and not stop.within(DRAINING_SECONDS):
                ray.check()
        ray.close()
    except UserError as error:
        ray.kill()
        raise UserError(f"{str(error).rstrip('.')}. {_where_logs_are(ray)}") from None
    if done:
        work.result()  # raises what the work raised
    return done


def _where_logs_are(ray: EmbeddedRay) -> str:
    try:
        return f"The logs are in {keep_logs(ray.folder)}"
    except OSError as error:
        return f"The logs could not be kept ({error}). Set XDG_STATE_HOME to a writable folder."


def _show_loading(config: ServerConfig, url: str, ray: EmbeddedRay, stop: Stop) -> bool:
    """Until every worker is ready. False if the user gave up first."""
    key, sizes = config.settings.api_key, config.bytes_to_load()
    headers = {"x-api-key": key} if key else {}
    with (
        Loading(sum(sizes.values()), Console(stderr=True)) as bar,
        httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=1) as client,
    ):
        while not stop.within(LOADING_SECONDS):
            ray.check()
            workers = _workers(client)
            _check(workers, ray, config.settings)
            loaded = sum(sizes.get(w["name"], 0) * w["progress"] for w in workers)
            bar.show(loaded if workers else None)
            if workers and all(worker["state"] == "ready" for worker in workers):
                return True
    return False


def _workers(client: httpx.Client) -> list[dict[str, Any]]:
    try:
        return client.get("/cluster").json()["workers"]
    except (httpx.HTTPError, ValueError, LookupError):
        return []  # the router is not up yet


def _check(workers: list[dict[str, Any]], ray: EmbeddedRay, settings: Settings) -> None:
    for worker in workers:
        if worker["role"] == "router" and not ray.owns(worker["pid"]):
            raise port_in_use(settings.port)  # another server started at the same time
        if worker["state"] == "failed":
            raise UserError(f"{worker['name']} could not start: {worker['error']}")
        if cause := worker["last_exit"]:
            advice = " Free some memory, or choose a smaller file or --quantize."
            summary = cause.partition("\n")[0] + advice * ("out of memory" in cause)
            raise UserError(f"{worker['name']} died while loading. {summary}")
