"""Noticing a lost client. Starlette does so only at its next write, which a prefill may put off."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.types import Receive


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, object]) -> bool:
    """Once the body has been read. False if the client left first, which cancels the work."""
    working, watching = asyncio.create_task(work), asyncio.create_task(_until_disconnect(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    if working.done():
        working.result()
    return working.done()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
