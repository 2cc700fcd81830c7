"""The types of the settings: how each may be written, and what is refused."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

TOKEN_UNITS = {"k": 1 << 10, "m": 1 << 20}  # as model cards count
DEFAULT_PORTS = {"http": 80, "https": 443}


def _unset_by(*words: str) -> BeforeValidator:
    """What other servers write for "no limit" or "you choose"."""
    return BeforeValidator(lambda value: None if str(value) in words else value)


def _count(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"\s*[-+]?\d[\d_]*\s*", value):
        return value
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([km])", value.strip().lower())):
        raise ValueError("Give a number of tokens, such as 131072 or 128k")
    return int(Decimal(match[1]) * TOKEN_UNITS[match[2]])


def _switch(value: Any) -> Any:
    """YAML reads a bare on or off as a boolean."""
    return ("off", "on")[value] if isinstance(value, bool) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else () if value is None else [value]


def _distinct(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


def _origin(text: str) -> str:
    """As a browser would send it."""
    if text in ("*", "file://"):  # desktop apps send the second
        return text
    if text == "null":
        raise ValueError("Any site can send null, so it is not an origin. Serve the page over HTTP")
    if not re.fullmatch(r"[a-zA-Z][-+.\w]*://([-.\w]+|\[[\w:.]+\])(:\d+)?/?", text, re.ASCII):
        raise ValueError(f"{text!r} is not an origin. Write it as http://localhost:3000, or '*'")
    url = urlsplit(text.lower())
    host = f"[{url.hostname}]" if url.netloc.startswith("[") else url.hostname
    port = "" if url.port in (None, DEFAULT_PORTS.get(url.scheme)) else f":{url.port}"
    return f"{url.scheme}://{host}{port}"


def _devices(device: str) -> str:
    if not re.fullmatch(r"cpu|cuda|cuda:\d{1,3}([,+]cuda:\d{1,3}){0,15}", device):
        raise ValueError("Use cpu, cuda, cuda:1, or several as cuda:0,cuda:1 or cuda:0+cuda:1")
    if len({worker.count("+") for worker in device.split(",")}) > 1:
        raise ValueError("Give every attention worker as many GPUs")
    return device


def _one_for_each_card(sizes: Any) -> Any:
    if isinstance(sizes, str):
        return sizes.split("+")
    return [sizes] if isinstance(sizes, int | float) else sizes


def _leave_room(sizes: tuple[ByteSize, ...]) -> tuple[ByteSize, ...]:
    if not (0 < len(sizes) <= 16 and min(sizes) > 0):
        raise ValueError("Give from 1 to 16 sizes, each above 0")
    return sizes


def _with_a_unit(size: ByteSize) -> ByteSize:
    """A forgotten unit would evict every stored block."""
    if size != 0 and size < 10**6:
        raise ValueError(f"{size:d} bytes is too little. Give a unit, as in 50GB")
    return size


def _anchored(path: Path) -> Path:
    """Workers have another home and working directory."""
    return Path(os.path.expanduser(path)).absolute()


def fit_for_a_header(key: str) -> str:
    if not re.fullmatch("[!-~]+", key):
        raise ValueError("Use printable ASCII characters, without spaces")
    return key


OnOrOff = BeforeValidator(_switch)
Tokens = Annotated[int, BeforeValidator(_count)]
Context = Annotated[Annotated[Tokens, Field(ge=2)] | None, _unset_by("0", "-1", "auto")]
Length = Annotated[Annotated[Tokens, Field(ge=1)] | None, _unset_by("-1")]
Budget = Annotated[Annotated[Tokens, Field(ge=0)] | None, _unset_by("-1")]
Threads = Annotated[Annotated[int, Field(ge=1)] | None, _unset_by("-1")]
Seed = Annotated[int | None, _unset_by("-1")]
Names = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(_listed),
    AfterValidator(_distinct),
]
Origins = Annotated[tuple[Annotated[str, AfterValidator(_origin)], ...], BeforeValidator(_listed)]
Devices = Annotated[str, AfterValidator(_devices)]
DiskSize = Annotated[ByteSize, AfterValidator(_with_a_unit)]
GpuSizes = Annotated[
    tuple[DiskSize, ...], BeforeValidator(_one_for_each_card), AfterValidator(_leave_room)
]
MemorySize = Annotated[DiskSize, Field(gt=0)]
LocalPath = Annotated[Path, AfterValidator(_anchored)]
Key = Annotated[str, AfterValidator(fit_for_a_header)]
