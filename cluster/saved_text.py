"""Text as users save it: with a byte order mark, or with any system's line ends."""

import codecs
from pathlib import Path
from typing import BinaryIO

from moeray.workers.errors import UserError

FILE_BYTES = 1 << 20
UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE  # PowerShell's `>` writes these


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
        text = data.decode("utf-16" if data.startswith(UTF16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text: see its byte {error.start}.") from None
    if "\0" in text:
        raise UserError(f"{name} is not UTF-8 text: it holds a zero byte.")
    return text.replace("\r\n", "\n")
