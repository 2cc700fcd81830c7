"""A greedy, streamed chat reply, with its times."""

import json
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from tests.e2e.server import Service


@dataclass
class Reply:
    text: str = ""
    tokens: int = 0
    arrivals: list[float] = field(
        default_factory=list
    )  # of its pieces, in seconds from the request


def chat(server: Service, content: Any, max_tokens: int) -> Reply:
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    reply, began = Reply(), time.perf_counter()
    with server.http.stream("POST", "/v1/chat/completions", json=body, timeout=None) as response:
        if response.is_error:
            sys.exit(response.read().decode())
        for line in response.iter_lines():
            chunk = json.loads(line[5:]) if line.startswith("data: {") else {}
            for choice in chunk.get("choices", ()):
                if piece := choice["delta"].get("content"):
                    reply.text += piece
                    reply.arrivals.append(time.perf_counter() - began)
            if chunk.get("usage"):
                reply.tokens = chunk["usage"]["completion_tokens"]
    return reply
