"""/cache: named prefixes. A name goes in the query, where any text is safe."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Discriminator, RootModel, Tag
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from moeray.cluster.api.anthropic.request import MessagesRequest
from moeray.cluster.api.backend import Backend
from moeray.cluster.api.disconnect import while_connected
from moeray.cluster.api.endpoints import Endpoints
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.openai.chat_request import ChatRequest
from moeray.cluster.api.openai.requests import CompletionRequest
from moeray.cluster.api.openapi import takes
from moeray.cluster.api.order import Order
from moeray.cluster.api.responses.request import ResponsesRequest
from moeray.cluster.cache import blockfile, export
from moeray.cluster.cache.catalog import Catalog, NoSuchPrefix
from moeray.cluster.cache.prefix import Prefix, checked_name
from moeray.cluster.channels.stream import Unavailable
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.blocks import CALL_BYTES
from moeray.workers.engine.keys import root_key
from moeray.workers.errors import UserError

POLL_SECONDS = 0.1
SAVE_SECONDS = 30.0  # for each further block of a warmed prompt to reach the disk


def _kind(body: Any) -> str:
    """By the first field that only one API has. Without `system`, Messages is a chat."""
    fields = body if isinstance(body, dict) else {}
    return next((field for field in ("system", "messages", "input") if field in fields), "prompt")


class WarmRequest(RootModel[Any]):
    root: Annotated[
        Annotated[MessagesRequest, Tag("system")]
        | Annotated[ChatRequest, Tag("messages")]
        | Annotated[ResponsesRequest, Tag("input")]
        | Annotated[CompletionRequest, Tag("prompt")],
        Discriminator(_kind),
    ]


def cache_routes(endpoints: Endpoints, backend: Backend) -> APIRouter:
    routes, handlers = APIRouter(prefix="/cache"), _Handlers(endpoints, backend)
    routes.get("")(handlers.listing)
    routes.delete("")(handlers.on_name(Catalog.remove))
    routes.post("/pin")(handlers.on_name(Catalog.pin))
    routes.post("/unpin")(handlers.on_name(Catalog.unpin))
    routes.post("/warm", openapi_extra=takes(WarmRequest))(handlers.warm)
    routes.get("/export")(handlers.download)
    routes.put("/import")(handlers.upload)  # a web page could POST to a server that has no key
    return routes


class _Handlers:
    def __init__(self, endpoints: Endpoints, backend: Backend) -> None:
        self._endpoints, self._backend = endpoints, backend
        self._card = endpoints.model.card

    async def listing(self) -> Response:
        return JSONResponse(await self._catalog(Catalog.listing))

    def on_name(self, operation: Callable[[Catalog, str], Any]) -> Callable[..., Any]:
        async def handler(name: str = "") -> Response:
            return JSONResponse(await self._catalog(operation, checked_name(name)))

        return handler

    async def warm(self, request: Request, name: str = "") -> Response:
        checked_name(name)
        order, tokens = await self._endpoints.process(request, WarmRequest, self._encoded)
        if not PAGE_TOKENS <= len(tokens) < self._card.context:
            raise UserError(
                f"The prompt has {len(tokens)} tokens. A named prefix needs from {PAGE_TOKENS} to "
                f"{self._card.context - 1}."
            )
        form = await self._page_form()
        prefix = Prefix(
            name=name,
            model=self._card.name,
            seed=form.seed,
            root=root_key(order.cache_salt).hex(),
            tokens=tokens,
            block_bytes=form.block_bytes,
        )
        await self._catalog(Catalog.admit, prefix, True)
        only_prompt = Order(tokens, max_tokens=0, cache_salt=order.cache_salt)
        await while_connected(request.receive, self._endpoints.generator.run(only_prompt))
        return await self._add(prefix, SAVE_SECONDS)

    async def download(self, name: str = "") -> Response:
        prefix: Prefix = await self._catalog(Catalog.whole, checked_name(name))
        head, keys = export.encode_head(prefix), prefix.block_keys()

        async def parts() -> AsyncIterator[bytes]:
            yield head
            for places in _calls(prefix):
                blocks = await self._backend.call("cache", "load", keys[places.start : places.stop])
                if len(blocks) < len(places):
                    return  # short of the stated length, which every client notices
                for block in blocks:
                    yield b"".join(blockfile.encode(block))

        length = {"content-length": str(len(head) + len(keys) * prefix.block_bytes)}
        return StreamingResponse(parts(), headers=length, media_type="application/octet-stream")

    async def upload(self, request: Request, name: str | None = None) -> Response:
        reader = export.Reader(request.stream())
        prefix, form = await reader.head(), await self._page_form()
        if (prefix.seed, prefix.block_bytes) != (form.seed, form.block_bytes):
            raise UserError(
                f"This prefix was made by {prefix.model[:200]!r} with other weights, settings or "
                "numerics. Serve the same files with the same --quantize, --kv-dtype, "
                "--deterministic and kind of device, or warm it again."
            )
        name = prefix.name if name is None else checked_name(name)
        prefix = prefix.model_copy(update={"name": name, "model": self._card.name})
        await self._catalog(Catalog.admit, prefix, False)
        keys = prefix.block_keys()
        parents = [None, *keys]
        for places in _calls(prefix):
            blocks = []
            for at in places:
                data = await reader.take(form.block_bytes)
                blocks.append(await asyncio.to_thread(form.check, data, keys[at], parents[at]))
            await self._backend.call("cache", "save", blocks)
        await reader.end()
        return await self._add(prefix, 0)

    def _encoded(self, body: WarmRequest) -> tuple[Order, list[int]]:
        order, *others = body.root.orders()
        if others:
            raise UserError("A name stands for one prefix. Send one prompt.")
        return order, list(self._endpoints.model.encode(order.prompt))

    async def _add(self, prefix: Prefix, patience: float) -> Response:
        """Name a prefix once all of its blocks are stored."""
        keys, most, grew_at = prefix.block_keys(), 0, time.monotonic()
        while (stored := await self._catalog(Catalog.stored, keys)) < len(keys):
            if stored > most:
                most, grew_at = stored, time.monotonic()
            if time.monotonic() - grew_at >= patience:
                raise Unavailable(
                    f"Only {stored} of the prefix's {len(keys)} blocks were stored. Check the "
                    "cache's disk and /cluster, then try again."
                )
            await asyncio.sleep(POLL_SECONDS)
        return JSONResponse(await self._catalog(Catalog.add, prefix))

    async def _page_form(self) -> export.PageForm:
        await self._catalog(Catalog.stored, [])  # without a cache, that is the cause to name
        return await self._backend.call("attention", "page_form")

    async def _catalog(self, operation: Callable[..., Any], *args: Any) -> Any:
        if not any(report.seat.role == "cache" for report in self._backend.reports()):
            raise UserError("This server keeps no prefixes on disk. Raise its --cache-size from 0.")
        try:
            return await self._backend.call("cache", "manage", operation, *args)
        except NoSuchPrefix as error:
            raise ApiError(404, str(error), param="name") from None


def _calls(prefix: Prefix) -> list[range]:
    """The places of its blocks, in batches that suit one call."""
    places, size = range(len(prefix.tokens) // PAGE_TOKENS), CALL_BYTES // prefix.block_bytes or 1
    return [places[start : start + size] for start in places[::size]]
