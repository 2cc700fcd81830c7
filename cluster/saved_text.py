"""Users' files, and UTF-8 as they save it: with a byte order mark, or with Windows' line ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from moeray.workers.errors import UserError

FILE_BYTES = 1 << 20
PICTURE_BYTES = 20 << 20


def read_file(path: Path, name: str) -> str:
    with opened(path, name) as file:
        return read_text(file, f"{name} {path}", FILE_BYTES)


@contextmanager
def opened(path: Path, name: str) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"{name} {path} cannot be read: {error.strerror}.") from None


def read_bytes(file: BinaryIO, name: str, most_bytes: int) -> bytes:
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise UserError(f"{name} is larger than {most_bytes >> 20} MiB.")
    return data


def read_text(file: BinaryIO, name: str, most_bytes: int) -> str:
    data = read_bytes(file, name, most_bytes)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text, at byte {error.start}. Convert it.") from None
    if "\0" in text:
        raise UserError(f"{name} is not UTF-8 text: it holds a zero byte.")
    return text.replace("\r\n", "\n")
