"""Pictures in a turn's text, which is joined, moved and compared before a template sees it.

Each stands there as a *mark*: a lone surrogate, which no client's text holds.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from moeray.cluster.text.parts import Json
from moeray.workers.errors import UserError

IMAGE_PART = {"type": "image"}
_FIRST = 0xD800
MARK = re.compile("([\ud800-\udfff])")


@dataclass
class Picture:
    where: str  # in the request, as in messages.2.content.1
    url: str = field(repr=False)  # a data URL, unchecked


class BadPicture(UserError):
    def __init__(self, where: str, why: str) -> None:
        super().__init__(f"{where}: {why}")
        self.param = where


def mark(index: int) -> str:
    return chr(_FIRST + index)


def joined(texts: Iterable[str]) -> str:
    """With line breaks, but none beside a picture: a model's processor puts none there."""
    pieces: list[str] = []
    for text in texts:
        if pieces and not (MARK.match(pieces[-1][-1:]) or MARK.match(text)):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def between_marks(change: Callable[[str], str], text: str) -> str:
    return "".join(piece if at % 2 else change(piece) for at, piece in enumerate(_split(text)))


def indices_in(text: str) -> list[int]:
    return [ord(piece) - _FIRST for piece in _split(text)[1::2]]


def as_template_parts(text: str) -> list[Json]:
    """Each piece of text keeps the type of the whole."""
    return [
        IMAGE_PART if at % 2 else {"type": "text", "text": type(text)(piece)}
        for at, piece in enumerate(_split(text))
        if piece
    ]


def _split(text: str) -> list[str]:
    return [text] if text.isascii() else MARK.split(text)
