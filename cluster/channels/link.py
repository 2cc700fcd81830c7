"""Requests and tokens between the router and an attention worker.

A Ray call costs over a millisecond of CPU, which the kernels would lose, so these cross one TCP
connection. Both ends first prove that they hold a secret handed out through Ray; then each side
sends msgpack arrays:

    router:  ["submit", request, live]  ["cancel", id]
    worker:  ["accepted", id]  ["refused", id, kind, message]  ["events", [event, ...]]
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import msgpack

from moeray.workers.engine.messages import Guidance, QueueFull, Request, Sampling
from moeray.workers.errors import UserError
from moeray.workers.experts.tcp.handshake import HostAddress

PATIENCE_SECONDS = 10  # for the handshake, and for a router that has stopped reading
REFUSALS: dict[str, type[Exception]] = {
    "invalid": UserError,
    "full": QueueFull,
    "failed": Exception,
}


@dataclass(frozen=True)
class LinkAddress(HostAddress):
    worker: str = "attention"  # its name, for the log


def pack(message: Any) -> bytes:
    """A dataclass goes as the array of its fields."""
    return msgpack.packb(
        message, default=lambda item: [getattr(item, f.name) for f in dataclasses.fields(item)]
    )


def unpack_request(fields: list[Any]) -> Request:
    request: Any = Request(*fields)  # whose own dataclasses are still arrays
    guidance = request.guidance and Guidance(*request.guidance)
    sampling: Any = Sampling(*request.sampling)
    sampling = dataclasses.replace(sampling, logit_bias=tuple(map(tuple, sampling.logit_bias)))
    return dataclasses.replace(request, sampling=sampling, guidance=guidance)
