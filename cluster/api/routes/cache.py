"""/cache: named prefixes. A name goes in the query, where any text is safe."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Discriminator, RootModel, Tag
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from moeray.cluster.api.anthropic.request import MessagesRequest
from moeray.cluster.api.backend import Backend
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.http.disconnect import while_connected
from moeray.cluster.api.http.download import Download
from moeray.cluster.api.images.store import Lease
from moeray.cluster.api.openai.chat_request import ChatRequest
from moeray.cluster.api.openai.requests import CompletionRequest
from moeray.cluster.api.order import Order
from moeray.cluster.api.responses.request import ResponsesRequest
from moeray.cluster.api.routes.endpoints import Endpoints
from moeray.cluster.api.routes.openapi import takes
from moeray.cluster.cache import blockfile, export
from moeray.cluster.cache.catalog import Catalog, NoSuchPrefix
from moeray.cluster.cache.prefix import NamedImages, NamedSnapshot, Prefix, checked_name
from moeray.cluster.channels.stream import Unavailable
from moeray.cluster.fields import Json
from moeray.cluster.offload import offload
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.keys import root_key
from moeray.workers.engine.messages import Image, QueueFull
from moeray.workers.engine.snapshot_places import FEWEST_TOKENS, prompt_place
from moeray.workers.engine.store.blocks import CALL_BYTES
from moeray.workers.errors import UserError

POLL_SECONDS = 0.1
SAVE_SECONDS = 30.0  # for each further block of a warmed prompt to reach the disk
CALL_SECONDS = 20.0  # for each answer of the cache service
MOST_TRANSFERS = 4  # imports and exports at once; each holds one call's blocks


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
        self._transfers = 0

    async def listing(self, request: Request) -> Response:
        return await _answer(request, self._catalog(Catalog.listing))

    def on_name(self, operation: Callable[[Catalog, str], Any]) -> Callable[..., Any]:
        async def handler(request: Request, name: str = "") -> Response:
            return await _answer(request, self._catalog(operation, checked_name(name)))

        return handler

    async def warm(self, request: Request, name: str = "") -> Response:
        checked_name(name)
        order, tokens, lease = await self._endpoints.process(request, WarmRequest, self._encoded)
        with closing(lease):
            if not PAGE_TOKENS <= len(tokens) < self._card.context:
                raise UserError(
                    f"The prompt has {len(tokens)} tokens. A named prefix needs from "
                    f"{PAGE_TOKENS} to {self._card.context - 1}."
                )
            return await _answer(request, self._warm(name, tokens, lease.images, order.cache_salt))

    async def download(self, request: Request, name: str = "") -> Response:
        found = self._catalog(Catalog.whole, checked_name(name))
        prefix: Prefix = await while_connected(request.receive, found)
        head = await offload(export.encode_head, prefix)
        length = len(head) + sum((await offload(prefix.sizes)).values())
        return Download(self._exported(prefix, head), length)

    async def upload(self, request: Request, name: str | None = None) -> Response:
        with self._transfer():
            reader = export.Reader(request.stream())
            prefix, form = await reader.head(self._card.context), await self._page_form()
            if (prefix.seed, prefix.block_bytes) != (form.seed, form.block_bytes):
                raise UserError(
                    f"This prefix was made by {prefix.model[:200]!r} with other weights, settings "
                    "or numerics. Serve the same files with the same --quantize, --kv-dtype, "
                    "--deterministic and kind of device, or warm it again."
                )
            if prefix.images and prefix.images.tower != await self._tower():
                raise UserError(
                    "This prefix holds images that another vision tower has encoded. Serve the "
                    "same mmproj, without --no-images, or warm it again."
                )
            if prefix.snapshot != _snapshot_of(len(prefix.tokens), form):
                raise export.DamagedExport("its record has the wrong snapshot")
            name = prefix.name if name is None else checked_name(name)
            prefix = prefix.model_copy(update={"name": name, "model": self._card.name})
            await self._catalog(Catalog.admit, prefix, False)
            await self._store(reader, prefix, form)
            return await _answer(request, self._add(prefix, replace=False, patience=0))

    async def _warm(self, name: str, tokens: list[int], images: list[Image], salt: str) -> Json:
        form, digests = await self._page_form(), [(i.start, i.digest.hex()) for i in images]
        prefix = Prefix(
            name=name,
            model=self._card.name,
            seed=form.seed,
            root=root_key(salt).hex(),
            tokens=tokens,
            block_bytes=form.block_bytes,
            snapshot=_snapshot_of(len(tokens), form),
            images=NamedImages(tower=await self._tower(), digests=digests) if images else None,
        )
        await self._catalog(Catalog.admit, prefix, True)
        order = Order(tokens, max_tokens=0, cache_salt=salt, images=images)
        await self._endpoints.generator.run(order)
        return await self._add(prefix, replace=True, patience=SAVE_SECONDS)

    async def _exported(self, prefix: Prefix, head: bytes) -> AsyncGenerator[bytes, None]:
        with self._transfer():
            keys = list(await offload(prefix.sizes))
            for places in _calls(prefix):
                blocks = await self._ask("load", keys[places.start : places.stop])
                if not places.start:
                    yield head
                if len(blocks) < len(places):
                    raise Unavailable(f"A block of {prefix.name!r} was damaged or evicted.")
                for block in blocks:
                    yield b"".join(blockfile.encode(block))

    async def _store(self, reader: export.Reader, prefix: Prefix, form: export.PageForm) -> None:
        keys = list(await offload(prefix.sizes))
        parents, forms = [None, *keys[:-1]], [form] * len(keys)
        if prefix.snapshot and form.snapshot:
            parents[-1], forms[-1] = keys[prefix.snapshot.pages - 1], form.snapshot
        for places in _calls(prefix):
            blocks = []
            for at in places:
                data = await reader.take(forms[at].block_bytes)
                blocks.append(await offload(forms[at].check, data, keys[at], parents[at]))
            await self._ask("save", blocks)
        await reader.end()

    @contextmanager
    def _transfer(self) -> Iterator[None]:
        if self._transfers >= MOST_TRANSFERS:
            raise QueueFull(f"{MOST_TRANSFERS} imports and exports are open. Try again shortly.")
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1

    def _encoded(self, body: WarmRequest) -> tuple[Order, list[int], Lease]:
        order, *others = body.root.orders()
        if others:
            raise UserError("A name stands for one prefix. Send one prompt.")
        model = self._endpoints.model
        prompt = model.render(order.prompt, add_bos=order.add_bos)
        return order, list(model.fitting(prompt.tokens)), model.images(prompt)

    async def _add(self, prefix: Prefix, replace: bool, patience: float) -> Json:
        """Name a prefix once all of its blocks are stored."""
        keys, most, grew_at = list(await offload(prefix.sizes)), 0, time.monotonic()
        while (stored := await self._catalog(Catalog.stored, keys)) < len(keys):
            if stored > most:
                most, grew_at = stored, time.monotonic()
            if time.monotonic() - grew_at >= patience:
                raise Unavailable(
                    f"Only {stored} of the prefix's {len(keys)} blocks were stored. Check the "
                    "cache's disk and /cluster, then try again."
                )
            await asyncio.sleep(POLL_SECONDS)
        return await self._catalog(Catalog.add, prefix, replace)

    async def _page_form(self) -> export.PageForm:
        await self._catalog(Catalog.stored, [])  # without a cache, that is the cause to name
        return await self._backend.call("attention", "page_form")

    async def _tower(self) -> str:
        identity = self._card.vision and await self._backend.call("attention", "tower_identity")
        return identity.hex() if identity else ""

    async def _catalog(self, operation: Callable[..., Any], *args: Any) -> Any:
        if not any(report.member.role == "cache" for report in self._backend.reports()):
            raise UserError("This server keeps no prefixes on disk. Raise its --cache-size from 0.")
        try:
            return await self._ask("manage", operation, *args)
        except NoSuchPrefix as error:
            raise ApiError(404, str(error), param="name") from None

    async def _ask(self, method: str, *args: Any) -> Any:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await self._backend.call("cache", method, *args)
        except TimeoutError:
            raise Unavailable(
                f"The cache service has not answered in {CALL_SECONDS:g} seconds. Check /cluster, "
                "then try again."
            ) from None


async def _answer(request: Request, work: Coroutine[Any, Any, Json]) -> Response:
    return JSONResponse(await while_connected(request.receive, work))


def _calls(prefix: Prefix) -> list[range]:
    """The places of its blocks, in batches that suit one call."""
    places, size = range(len(prefix.tokens) // PAGE_TOKENS), CALL_BYTES // prefix.block_bytes or 1
    calls = [places[start : start + size] for start in places[::size]]
    return calls + [range(len(places), len(places) + 1)] * bool(prefix.snapshot)


def _snapshot_of(tokens: int, form: export.PageForm) -> NamedSnapshot | None:
    if not form.snapshot:
        return None
    if not (place := prompt_place(tokens)):
        raise UserError(
            f"The prompt has {tokens} tokens. On this model a named prefix needs {FEWEST_TOKENS}."
        )
    return NamedSnapshot(pages=place, block_bytes=form.snapshot.block_bytes)
