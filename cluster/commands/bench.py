"""`moeray bench`."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from moeray.cluster.commands.flags import KEY_SOURCES, takes_settings
from moeray.cluster.settings import Settings
from moeray.workers.errors import UserError

MOST_STREAMS = 64
OVERRIDDEN = {"host", "port", "cache_dir", "cache_size", "speculate", "allow_origin", *KEY_SOURCES}


@takes_settings(heeds=Settings.model_fields.keys() - OVERRIDDEN)
def bench(
    settings: Settings,
    depths: Annotated[
        str, typer.Option(help="Cached tokens before each prompt. Each of the list is measured.")
    ] = "0,4096",
    streams: Annotated[
        str, typer.Option(help="Requests that decode at once. Each of the list is measured.")
    ] = "1,8",
    repeats: Annotated[
        int, typer.Option(min=1, help="Runs after the warm-up. The best counts.")
    ] = 3,
    json: Annotated[Path | None, typer.Option(help="Also write the results to this file.")] = None,
) -> None:
    """Measure prefill and decode, beside this machine's ceilings.

    It starts an HTTP server of its own, on a free loopback port, with no disk cache or drafts.
    """
    from moeray.cluster.bench.session import run  # other commands need no kernels
    from moeray.cluster.bench.suite import Suite

    suite = Suite(
        _numbers("--depths", depths, range(1 << 31)),
        _numbers("--streams", streams, range(1, MOST_STREAMS + 1)),
        repeats,
    )
    run(settings.model_copy(update={"api_key": secrets.token_hex()}), suite, json)


def _numbers(flag: str, text: str, allowed: range) -> list[int]:
    try:
        numbers = [int(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if not numbers or any(number not in allowed for number in numbers):
        raise UserError(
            f"{flag} is {text!r}. Give whole numbers from {allowed[0]} to {allowed[-1]}, "
            "with commas between them."
        )
    return numbers
