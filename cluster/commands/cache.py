"""`moeray cache`."""

import json
import os
import signal
from pathlib import Path
from typing import Annotated, Any, Literal

import httpx
import typer
from pydantic import ByteSize

from moeray.cluster.commands.client import DEFAULT_URL, ApiKey, Url, checked, connect
from moeray.cluster.saved_text import opened
from moeray.workers.errors import UserError
from moeray.workers.machine.private_files import write_private

API = "moeray's API"
HEADING = f"{'Tokens':>9}{'Stored':>9}{'Size':>10}  {'Pinned':<8}Name (model)"

Name = Annotated[str, typer.Argument(help="The prefix's name.")]

cache = typer.Typer(help="Manage the named prefixes of a running server.", no_args_is_help=True)


@cache.command()
def ls(url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """List the named prefixes, and the cache's size."""
    with connect(url, api_key, API) as client:
        listing = checked(client.get("/cache")).json()
        used, allowed = _size(listing["bytes"]), _size(listing["max_bytes"])
        print(f"{used} of {allowed} in {listing['blocks']:,} blocks")
        _show(*listing["prefixes"])


@cache.command()
def warm(
    name: Name,
    file: Annotated[Path, typer.Argument(help="A file with the text, in UTF-8.")],
    role: Annotated[
        Literal["user", "system", "prompt", "request"],
        typer.Option(
            "--as", help="The file is a chat message, a bare prompt, or a request's JSON."
        ),
    ] = "user",
    cache_salt: Annotated[
        str, typer.Option(help="The `cache_salt` of the requests that will use it.")
    ] = "",
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Compute a prompt, and name it once it is on disk."""
    with connect(url, api_key, API) as client:
        body = _request(file, role) | ({"cache_salt": cache_salt} if cache_salt else {})
        _show(checked(client.post("/cache/warm", params={"name": name}, json=body)).json())


@cache.command()
def pin(name: Name, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Keep a prefix from being evicted."""
    with connect(url, api_key, API) as client:
        _show(checked(client.post("/cache/pin", params={"name": name})).json())


@cache.command()
def unpin(name: Name, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Let a prefix be evicted again."""
    with connect(url, api_key, API) as client:
        _show(checked(client.post("/cache/unpin", params={"name": name})).json())


@cache.command()
def rm(name: Name, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Forget a name, and delete the blocks that nothing else needs."""
    with connect(url, api_key, API) as client:
        removed = checked(client.delete("/cache", params={"name": name})).json()
        print(f"Removed {name}, and freed {_size(removed['freed_bytes'])}")


@cache.command()
def export(
    name: Name,
    file: Annotated[Path, typer.Argument(help="The file to create.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Write a prefix to one file, which reveals its text."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # so that the partial file goes
    with connect(url, api_key, API) as client:
        if os.path.exists(file):
            raise UserError(f"{file} exists. Delete it, or choose another file.")
        with client.stream("GET", "/cache/export", params={"name": name}) as response:
            try:
                write_private(file, checked(response).iter_bytes())
            except httpx.RemoteProtocolError:
                raise UserError(
                    "The export broke off: a block was damaged or evicted, or the server stopped. "
                    "Check `moeray cache ls`."
                ) from None
            except OSError as error:
                raise UserError(f"{file} cannot be written: {error.strerror}.") from None
        print(f"Wrote {_size(file.stat().st_size)} to {file}")


@cache.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="A file that `export` wrote.")],
    name: Annotated[
        str | None, typer.Option(help="Store it under this name. Default: the file's.")
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Check an exported prefix against the served model, and store it."""
    params = {} if name is None else {"name": name}
    with connect(url, api_key, API) as client, opened(file, "The export") as content:
        _show(checked(client.put("/cache/import", params=params, content=content)).json())


def _request(file: Path, role: str) -> dict[str, Any]:
    with opened(file, "The file") as content:
        text = content.read().decode("utf-8-sig")  # with its line ends as they are
    if role == "prompt":
        return {"prompt": text}
    if role != "request":
        return {"messages": [{"role": role, "content": text}]}
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object ({error}). Check --as.") from None


def _size(count: int) -> str:
    return ByteSize(count).human_readable()


def _show(*prefixes: dict[str, Any]) -> None:
    print(HEADING if prefixes else "No prefix has a name.")
    for p in prefixes:
        print(
            f"{p['tokens']:>9,}{p['stored_tokens']:>9,}{_size(p['bytes']):>10}  "
            f"{'yes' if p['pinned'] else 'no':<8}{p['name']} ({p['model']})"
        )
