"""Noticing a lost client. Starlette does so only at its next write, which a prefill may put off."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Once the body has been read. If the client leaves first: cancels, and ClientDisconnect."""
    working, watching = asyncio.create_task(work), asyncio.create_task(_until_disconnect(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    if not working.done():
        raise ClientDisconnect
    return working.result()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
