"""Measure the router alone: HTTP, the dispatcher and the link, in front of a scripted engine.

    stream   tokens per second over 64 connections, each token in a write of its own
    delay    how much later than usual those streams' tokens come while a 1 MB prompt is taken in

The router is a process on one CPU. The engine and the clients share another. Only MODEL's
tokenizer and chat template are used. The machine should be otherwise idle.
"""

import argparse
import asyncio
import gc
import inspect
import json
import multiprocessing
import os
import socket
import time
import uuid
from typing import Any

import psutil

from moeray.cluster.api.app import create_app
from moeray.cluster.api.drain import Door
from moeray.cluster.api.listener import listen
from moeray.cluster.api.model import ModelCard
from moeray.cluster.api.server import HttpServer
from moeray.cluster.channels.link import LinkAddress
from moeray.cluster.channels.link_server import LinkServer
from moeray.cluster.placement import Member
from moeray.cluster.routing.dispatcher import Dispatcher
from moeray.cluster.status import Report, Status
from moeray.cluster.text import Tokenizer
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.messages import Event, Request

CONNECTIONS = 64
SECONDS = 4
PROMPT_CHARACTERS = 1 << 20
TURNS = 500
REPEATS = 5
RATE_BESIDE_PROMPT = 3200
WORD = " river"

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "read", "parameters": {"type": "object"}}
BODIES = {  # with a tool, so that every token passes through the parser of calls
    "/v1/chat/completions": {"messages": HI, "tools": [{"function": FUNCTION}]},
    "/v1/responses": {"input": HI, "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {"messages": HI, "tools": [{"name": "read", "input_schema": {}}]},
}


def route(card: ModelCard, address: LinkAddress, listener: socket.socket, cpu: int) -> None:
    os.sched_setaffinity(0, [cpu])
    # With a second worker, though it never starts, each prompt is hashed and its place remembered.
    statuses = Status("ready", address=address), Status()
    reports = [Report(Member(role="attention", index=i), s) for i, s in enumerate(statuses)]
    dispatcher = Dispatcher(lambda: reports, recovery=0)  # as much of a `Backend` as this needs
    app = create_app(card, dispatcher, door=Door())
    # Both as under `moeray serve`.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()
    HttpServer(app).run([listener])


class Engine:
    """Each step gives every open request one token."""

    def __init__(self, link: LinkServer, token: int) -> None:
        self.rate = RATE_BESIDE_PROMPT
        self.open: set[str] = set()
        self._link, self._token = link, token

    def submit(self, request: Request) -> None:
        if request.max_tokens == 1:
            self._link.emit([Event(request.id, self._token, "length")])
        else:
            self.open.add(request.id)

    def cancel(self, request_id: str) -> None:
        self.open.discard(request_id)

    async def run(self) -> None:
        due = time.monotonic()
        while True:
            self._link.emit([Event(id, self._token) for id in list(self.open)])
            due += CONNECTIONS / self.rate
            await asyncio.sleep(due - time.monotonic())


class Client(asyncio.Protocol):
    """Counts tokens without parsing events, so that it is never the slow end."""

    def __init__(self) -> None:
        self.answer = asyncio.get_running_loop().create_future()
        self.tokens, self.longest_gap, self._last = 0, 0.0, time.monotonic()

    def data_received(self, data: bytes) -> None:
        if not self.answer.done():
            self.answer.set_result(data)
        self.tokens += data.count(WORD.encode())
        self.longest_gap = max(self.longest_gap, (now := time.monotonic()) - self._last)
        self._last = now


async def post(port: int, path: str, body: bytes) -> tuple[Any, Client]:
    transport, client = await asyncio.get_running_loop().create_connection(
        Client, "127.0.0.1", port
    )
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    transport.write(head.encode() + body)
    if not (answer := await client.answer).startswith(b"HTTP/1.1 200"):
        raise RuntimeError(answer)
    return transport, client


def long_prompts() -> dict[str, list[dict[str, Any]]]:
    """Source code, as one message and as an agent's history."""
    source = inspect.getsource(argparse) + inspect.getsource(inspect)
    text = (source * (PROMPT_CHARACTERS // len(source) + 1))[:PROMPT_CHARACTERS]
    turns, size = list(HI), len(text) // TURNS
    for at in range(TURNS):
        call = {"id": str(at), "function": {"name": "read", "arguments": f'{{"part":{at}}}'}}
        result = {"role": "tool", "tool_call_id": str(at), "content": text[at * size :][:size]}
        turns += [{"role": "assistant", "tool_calls": [call]}, result]
    return {"one message": [{"role": "user", "content": text}], f"{TURNS} tool calls": turns}


async def stream(clients: list[Client], router: psutil.Process, label: str) -> None:
    def sample() -> tuple[float, ...]:
        return time.monotonic(), sum(c.tokens for c in clients), sum(router.cpu_times()[:2])

    before = sample()
    await asyncio.sleep(SECONDS)
    seconds, tokens, busy = (new - old for new, old in zip(sample(), before, strict=True))
    print(f"stream, {label}: {tokens / seconds:,.0f} tokens/s, on {busy / seconds:.0%} of the CPU")


async def delay(clients: list[Client], port: int) -> None:
    for label, messages in long_prompts().items():
        delays, waits = [], []
        for _ in range(REPEATS):  # a new salt keeps the router from remembering any turn
            body = {"messages": messages, "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
            data = json.dumps(body).encode()
            await asyncio.sleep(0.2)
            for client in clients:
                client.longest_gap = 0
            started = time.monotonic()
            (await post(port, "/v1/chat/completions", data))[0].close()
            waits.append(time.monotonic() - started)
            await asyncio.sleep(0.2)
            delays.append(max(c.longest_gap for c in clients) - CONNECTIONS / RATE_BESIDE_PROMPT)
        print(
            f"delay, {label}: at most {max(delays) * 1000:.0f} ms in {REPEATS} runs; "
            f"the prompt itself took at most {max(waits):.2f} s"
        )


async def measure(engine: Engine, port: int, router: psutil.Process, rate: int) -> None:
    stepping = asyncio.create_task(engine.run())
    for path, fields in BODIES.items():
        body = json.dumps(fields | {"stream": True}).encode()
        connections = [await post(port, path, body) for _ in range(CONNECTIONS)]
        clients = [client for _, client in connections]
        if path == "/v1/chat/completions":
            await delay(clients, port)
        engine.rate = rate
        await stream(clients, router, f"{path}, {rate:,} offered")
        engine.rate = RATE_BESIDE_PROMPT
        for transport, _ in connections:
            transport.close()
        while engine.open:
            await asyncio.sleep(0.1)
    stepping.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rate", type=int, default=6400, help="the tokens per second to offer")
    args = parser.parse_args()
    checkpoint, vocabulary = open_checkpoint(resolve(args.model))
    card = ModelCard("scripted", PROMPT_CHARACTERS, checkpoint.spec.vocab_size, vocabulary)
    [token] = Tokenizer(vocabulary).encode(WORD, add_bos=False)

    *_, own_cpu, router_cpu = sorted(os.sched_getaffinity(0))
    link, listener = LinkServer("127.0.0.1", coalesce=0), listen("127.0.0.1", 0)
    router = multiprocessing.get_context("spawn").Process(
        target=route, args=(card, link.address, listener, router_cpu)
    )
    router.start()
    try:
        os.sched_setaffinity(0, [own_cpu])
        gc.freeze()  # a pause of the clients would count against the router
        link.start(engine := Engine(link, token))
        port = listener.getsockname()[1]
        asyncio.run(measure(engine, port, psutil.Process(router.pid), args.rate))
    finally:
        router.kill()


if __name__ == "__main__":
    main()
