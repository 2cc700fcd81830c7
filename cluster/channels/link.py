"""Requests and tokens between the router and an attention worker.

A Ray call costs over a millisecond of CPU, which the kernels would lose, so these cross one TCP
connection. Both ends first prove that they hold a secret handed out through Ray; then each side
sends msgpack arrays:

    router:  ["submit", request, live]  ["cancel", id]  ["pixels", id, digest, pixels]
    worker:  ["accepted", id]  ["refused", id, kind, message]  ["events", [event, ...]]
             ["wanted", id, digest]

A request goes without its images' pixels. An agent sends every screenshot again on each turn,
hundreds of megabytes of them, and the worker asks only for those that it has to encode.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import msgpack

from moeray.workers.engine.messages import Guidance, Image, QueueFull, Request, Sampling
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


def without_pixels(request: Request) -> Request:
    images = [dataclasses.replace(image, pixels=b"") for image in request.images]
    return dataclasses.replace(request, images=images)


def unpack_request(fields: list[Any]) -> Request:
    request: Any = Request(*fields)  # whose own dataclasses are still arrays
    guidance = request.guidance and Guidance(*request.guidance)
    sampling: Any = Sampling(*request.sampling)
    sampling = dataclasses.replace(sampling, logit_bias=tuple(map(tuple, sampling.logit_bias)))
    images = tuple(Image(*image) for image in request.images)
    return dataclasses.replace(request, sampling=sampling, guidance=guidance, images=images)
