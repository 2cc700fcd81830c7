"""UTF-8 as users save it: with a byte order mark, or with Windows' line ends."""

from pathlib import Path
from typing import BinaryIO

from moeray.workers.errors import UserError

FILE_BYTES = 1 << 20


def read_file(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, f"{name} {path}", FILE_BYTES)
    except OSError as error:
        raise UserError(f"{name} {path} cannot be read: {error.strerror}.") from None


def read_text(file: BinaryIO, name: str, most_bytes: int) -> str:
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise UserError(f"{name} is larger than {most_bytes >> 20} MiB.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text, at byte {error.start}. Convert it.") from None
    if "\0" in text:
        raise UserError(f"{name} is not UTF-8 text: it holds a zero byte.")
    return text.replace("\r\n", "\n")
