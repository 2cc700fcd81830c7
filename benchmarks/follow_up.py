"""Measure what a follow-up turn costs outside the model, on a long conversation that is cached.

Requests cross HTTP, the router, the link and the engine, whose model computes nothing. So the time
to a reply of one token is that of parsing, templating, tokenizing, hashing and scheduling. The
conversation is an agent's, with 20 tools, that reads Python's library 2,000 characters a turn.
Only MODEL's tokenizer and template are used.
"""

import argparse
import json
import multiprocessing
import socket
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import numpy as np

from moeray.cluster.api.app import create_app
from moeray.cluster.api.listener import listen
from moeray.cluster.api.model import ModelCard
from moeray.cluster.api.server import HttpServer
from moeray.cluster.channels.link_client import LinkClient
from moeray.cluster.channels.link_server import LinkServer
from moeray.cluster.channels.stream import Stream
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.messages import Request
from moeray.workers.models.step import Capacity, Span

FOLLOW_UPS = 20
PIECE = 2000
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"read{n}", "description": "Reads a file. " * 40, "parameters": _PATH},
    }
    for n in range(20)
]


class IdleWorker:
    """An attention worker's engine and link, and the router's way to them."""

    def __init__(self, card: ModelCard) -> None:
        def forward(spans: Sequence[Span]) -> np.ndarray:
            return np.zeros((sum(span.logits for span in spans), card.vocab_size), np.float32)

        model: Any = SimpleNamespace(
            capacity=Capacity(card.context // PAGE_TOKENS, card.context),
            spec=SimpleNamespace(
                vocab_size=card.vocab_size, main_layers=1, has_sequence_state=False
            ),
            advance=lambda progress, _: forward(progress.spans),
            forward=forward,
        )
        self._server = LinkServer("127.0.0.1")
        self._server.start(Engine(model, self._server.emit))
        self._link: LinkClient | None = None

    async def open(self, request: Request, live: bool) -> Stream:
        self._link = self._link or await LinkClient.connect(self._server.address)
        return await self._link.open(request, live)


def serve(card: ModelCard, listener: socket.socket) -> None:
    worker: Any = IdleWorker(card)
    HttpServer(create_app(card, worker)).run([listener])


def turns() -> Iterator[list[dict[str, Any]]]:
    for path in sorted(Path(argparse.__file__).parent.glob("*.py")):
        text = path.read_text()
        for start in range(0, len(text), PIECE):
            function = {"name": "read0", "arguments": json.dumps({"path": path.name})}
            call = {"id": f"{path.name}:{start}", "type": "function", "function": function}
            yield [
                {"role": "assistant", "content": "I will read on.", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": text[start:][:PIECE]},
            ]


def ask(client: httpx.Client, messages: list[Any], salt: str = "") -> tuple[float, int, int]:
    """Milliseconds, prompt tokens and cached tokens."""
    body = json.dumps({"messages": messages, "tools": TOOLS, "max_tokens": 1, "cache_salt": salt})
    started = time.perf_counter()
    reply = client.post("/v1/chat/completions", content=body)
    milliseconds = (time.perf_counter() - started) * 1e3
    usage = reply.raise_for_status().json()["usage"]
    return milliseconds, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def measure(client: httpx.Client, tokens: int) -> None:
    messages, more = [{"role": "user", "content": "Review the library."}], turns()
    while ask(client, messages)[1] < tokens:
        messages += next(more)
    results = []
    for _ in range(FOLLOW_UPS):
        messages += next(more)
        results.append(ask(client, messages))
    times, sizes, cached = zip(*results, strict=True)
    print(f"{sizes[0]:,} to {sizes[-1]:,} tokens, in up to {len(messages)} messages")
    print(f"cached: {sum(cached) / sum(sizes):.1%}")
    print(f"follow-up: median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms")
    print(f"with nothing cached or remembered: {ask(client, messages, 'new')[0]:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=100_000)
    args = parser.parse_args()
    checkpoint, vocabulary = open_checkpoint(args.model)
    card = ModelCard("idle", args.tokens + 65_536, checkpoint.spec.vocab_size, vocabulary)
    listener = listen("127.0.0.1", 0)
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=serve, args=(card, listener), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    headers = {"content-type": "application/json"}
    with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
        measure(client, args.tokens)


if __name__ == "__main__":
    main()
