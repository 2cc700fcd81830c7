"""`moeray chat`."""

import base64
import contextlib
import json
import mimetypes
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from moeray.cluster.commands.client import DEFAULT_URL, ApiKey, Refused, Url, checked, connect
from moeray.cluster.commands.piped import piped_text
from moeray.cluster.saved_text import PICTURE_BYTES, opened, read_bytes
from moeray.workers.errors import UserError


def chat(
    message: Annotated[
        list[str] | None,
        typer.Argument(
            help="Answer this, with whatever is piped in, and exit. A last - waits for standard "
            "input. Without a message, hold a conversation."
        ),
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Send this picture with the first message. Repeatable."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="Begin with this system prompt.")] = None,
    temperature: Annotated[
        float | None,
        typer.Option(help="How random the replies are, from 0 to 2. Default: the server's."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens in a reply. Default: the server's.")
    ] = None,
) -> None:
    """Talk to a running server. Ctrl-C stops a reply, and Ctrl-D leaves."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pictures = [_picture(path) for path in image or ()]
    single = _with_input(message) if message and any(message) else None
    history: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    options = {"temperature": temperature, "max_tokens": max_tokens, "stream": True}
    with connect(url, api_key, "OpenAI's API") as client:
        options["model"] = checked(client.get("/v1/models")).json()["data"][0]["id"]
        for line in [single] if single else _typed_lines():
            content = [*pictures, {"type": "text", "text": line}] if pictures else line
            asked = [*history, {"role": "user", "content": content}]
            try:
                history = [*asked, _answer(client, options | {"messages": asked})]
            except Refused as error:
                if single or pictures or not sys.stdin.isatty():  # or it would go on without them
                    raise
                print(error, file=sys.stderr)
            pictures = []


def _picture(path: Path) -> dict[str, Any]:
    with opened(path.expanduser(), "The image") as file:
        data = base64.b64encode(read_bytes(file, f"The image {path}", PICTURE_BYTES)).decode()
    kind = mimetypes.guess_type(path)[0] or "image/png"  # the server goes by the bytes
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}


def _with_input(words: list[str]) -> str:
    """The input comes first, so that the next question about it finds it cached."""
    expected = words[-1] == "-"
    parts = piped_text(expected).rstrip("\n"), " ".join(words[:-1] if expected else words)
    if not (text := "\n\n".join(part for part in parts if part.strip())):
        raise UserError("There is nothing to send: the message and standard input are empty.")
    return text


def _typed_lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if typed else "").removeprefix("\ufeff").strip():
                yield line


def _answer(client: httpx.Client, body: dict[str, Any]) -> dict[str, str]:
    """Print the reply as it comes. Returns as much of it as the user let through."""
    thought = reply = ""
    request = client.stream("POST", "/v1/chat/completions", json=body)
    with contextlib.suppress(KeyboardInterrupt), request as response:
        for line in checked(response).iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise Refused(event["error"]["message"])
                for choice in event["choices"]:
                    if text := choice["delta"].get("reasoning_content"):
                        thought += text
                        typer.secho(text, nl=False, err=True, dim=True)
                    if text := choice["delta"].get("content"):
                        if thought and not reply:
                            print("\n", file=sys.stderr)
                        reply += text
                        print(text, end="", flush=True)
    print()
    message = {"role": "assistant", "content": reply}
    return message | {"reasoning_content": thought} if thought else message
