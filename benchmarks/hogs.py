"""Clients that take more than their share, and what another client notices meanwhile.

Each hog is set going. For some seconds, and while it leaves, the other client asks for one token
and for /health in turn. A row has its longest waits, and how far the router's memory rose.
"""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from tests.cluster.scripted import eventually
from tests.e2e.server import KEY, Server

SECONDS = 8
USUAL_TOKENS = 10_000  # of an agent's first request
TEXT = "/v1/completions"
HI = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "Once", "max_tokens": -1, "ignore_eos": True, "stream": True}


class Hog(ExitStack):
    """Its connections, which it never reads, close with it."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.server = server
        self._connections: list[socket.socket] = []

    def send(self, data: bytes, times: int = 1) -> None:
        def write(connection: socket.socket) -> None:
            with suppress(OSError):
                connection.sendall(data)

        for _ in range(times):
            connection = self.enter_context(
                socket.create_connection(("127.0.0.1", self.server.port))
            )
            self._connections.append(connection)
            threading.Thread(target=write, args=[connection], daemon=True).start()

    def ask(self, line: str, body: Any = None, times: int = 1, missing: int = 0) -> None:
        data = b"" if body is None else json.dumps(body).encode()
        line = line if " " in line else f"POST {line}"
        head = f"Host: localhost\r\nX-Api-Key: {KEY}\r\nContent-Length: {len(data) + missing}"
        self.send(f"{line} HTTP/1.1\r\n{head}\r\n\r\n".encode() + data, times)

    def statuses(self) -> str:
        found = set()
        for connection in self._connections:
            with suppress(OSError):
                found.add(connection.recv(12, socket.MSG_DONTWAIT | socket.MSG_PEEK)[9:].decode())
        return " ".join(sorted(found - {""})) or "none yet"


def frozen_cache(hog: Hog) -> None:
    os.kill(pid := hog.server.workers()["cache"]["pid"], signal.SIGSTOP)
    hog.callback(os.kill, pid, signal.SIGCONT)
    hog.ask("GET /cache", times=6)


def many_calls(hog: Hog) -> None:
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    calls = [call | {"call_id": str(n)} for n in range(20_000)]
    hog.ask("/v1/responses", {"input": [*HI, *calls]}, times=6)


def waiting_for_pages(hog: Hog) -> None:
    hog.ask(TEXT, ENDLESS | {"prompt": [5] * 1000})
    eventually(lambda: hog.server.metric("prompt_tokens_total") >= 1000)
    hog.server.complete([5] * 1000)
    hog.ask(TEXT, {"prompt": [6] * 7500, "max_tokens": 1})


def with_schema(schema: Any) -> Callable[[Hog], None]:
    body = {"prompt": "Once", "guided_json": schema, "n": 4, "max_tokens": -1, "stream": True}
    return lambda hog: hog.ask(TEXT, body)


SCORED = {"prompt": list(range(100, 1100)), "echo": True, "logprobs": 20, "n": 16, "max_tokens": 1}
LARGE_CONTEXT: dict[str, Callable[[Hog], None]] = {
    "no hog": lambda hog: None,
    "no hog, but a prompt of 1,000 tokens": lambda hog: hog.ask(TEXT, {"prompt": [9] * 1000}),
    "a frozen cache service, and 6 listings": frozen_cache,
    "6 bodies of 20,000 calls": many_calls,
    "100 unfinished bodies of 5 MB": lambda hog: hog.ask(TEXT, "a" * 5_000_000, 100, missing=1),
    "2,000 halves of a header": lambda hog: hog.send(b"POST / HTTP/1.1\r\nHo", 2000),
    "an unread stream with n=128": lambda hog: hog.ask(TEXT, ENDLESS | {"n": 128}),
    "a stalled reader of logprobs": lambda hog: hog.ask(TEXT, ENDLESS | {"n": 8, "logprobs": 20}),
    "echo, logprobs=20, n=16": lambda hog: hog.ask(TEXT, SCORED),
    "the pattern a{1000000}": with_schema({"type": "string", "pattern": "^a{1000000}$"}),
    "800 optional keys": with_schema(
        {"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(800)}}
    ),
}
SMALL_POOL = {"a prompt that waits for pages": waiting_for_pages}


class Watch:
    """The router's peak memory, above what it held before."""

    def __init__(self, server: Server) -> None:
        pid = server.workers()["router"]["pid"]
        self._status = Path(f"/proc/{pid}/status")
        self._status.with_name("clear_refs").write_text("5")  # resets the peak
        self._before = psutil.Process(pid).memory_info().rss

    def megabytes(self) -> float:
        peak = int(self._status.read_text().partition("VmHWM:")[2].split()[0])
        return max(0, 1024 * peak - self._before) / 1e6


def waits(server: Server, seconds: float) -> Iterator[tuple[float, float]]:
    end = time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        server.complete([7, 8])
        middle = time.monotonic()
        server.http.get("/health")
        yield middle - start, time.monotonic() - middle


def endure(server: Server, hogs: dict[str, Callable[[Hog], None]]) -> None:
    server.complete([7, 8])
    for name, start in hogs.items():
        watch = Watch(server)
        with Hog(server) as hog:
            start(hog)
            seen, statuses = list(waits(server, SECONDS)), hog.statuses()
        token, health = map(max, zip(*seen, *waits(server, SECONDS / 4), strict=True))
        print(
            f"{name:40} token {token:5.2f} s  health {health:5.2f} s  "
            f"router +{watch.megabytes():3.0f} MB  the hog's status: {statuses}",
            flush=True,
        )


def grow(server: Server) -> None:
    """A history of tool calls, from its body to its tokens, with nothing remembered."""
    for factor in (1, 10):
        messages = list(HI)
        for n in range(factor * USUAL_TOKENS // 250):
            call = {"id": str(n), "function": {"name": "read", "arguments": f'{{"line": {n}}}'}}
            result = " ".join(f"word{factor * n + k}" for k in range(45))
            messages.append({"role": "assistant", "tool_calls": [call]})  # type: ignore[dict-item]
            messages.append({"role": "tool", "tool_call_id": str(n), "content": result})
        watch, start = Watch(server), time.monotonic()
        count = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
        seconds = time.monotonic() - start
        print(f"{count:,} tokens of history: {seconds:.2f} s, router +{watch.megabytes():.0f} MB")


def run(model: str, folder: Path) -> None:
    with Server(model, folder, "--quantize", "q8", "--max-context", "128k") as server:
        grow(server.ready())
        endure(server, LARGE_CONTEXT)
    with Server(model, folder, "--quantize", "q8", "-c", 8192, "--kv-tokens", 8192) as server:
        endure(server.ready(), SMALL_POOL)
