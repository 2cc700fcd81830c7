"""Reaching a running server from a command."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import httpx
import typer

from moeray.cluster.settings import API_KEY_VARIABLE, default_api_key
from moeray.workers.errors import UserError

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(help="Where the server listens.")]
ApiKey = Annotated[
    str | None, typer.Option(help=f"The server's key. Default: ${API_KEY_VARIABLE}.")
]


class Refused(UserError):
    """The server is there, but did not do what was asked."""


@contextmanager
def connect(url: str, api_key: str | None, api: str) -> Iterator[httpx.Client]:
    """Turns whatever goes wrong within into a message. `api` names what should answer."""
    api_key = api_key or default_api_key()
    try:
        base = httpx.URL(("" if "://" in url else "http://") + url.rstrip("/").removesuffix("/v1"))
        with httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=10),
            trust_env=base.host not in ("127.0.0.1", "localhost", "::1"),  # no proxy reaches these
        ) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(
            f"No answer from {url} ({error}). Start `moeray serve`, or give its --url."
        ) from None
    except UnicodeError as error:
        raise UserError(f"Cannot send or show this text ({error}). Use UTF-8.") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{url} does not speak {api}. Check --url.") from None


def checked(response: httpx.Response) -> httpx.Response:
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise Refused(f"The key is missing or wrong. Set ${API_KEY_VARIABLE}, or give --api-key.")
    if response.is_error:
        raise Refused(json.loads(response.read())["error"]["message"])
    return response
