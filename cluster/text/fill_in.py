"""Filling in the middle of a file: the prompt, and where an editor wants the reply to end."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moeray.cluster.text.parts import Answer, Part
from moeray.cluster.text.reading.reader import Reader
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.errors import UserError


@dataclass(frozen=True)
class FillIn:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the names and texts of others, as context
    indent: int = 0  # the reply ends before a line that is indented less
    seconds: float | None = None  # after which it ends at a line break

    def tokens(self, tokenizer: Tokenizer, longest: int | None) -> list[int]:
        vocabulary = tokenizer.vocabulary
        if not vocabulary.fill_in:
            raise UserError(
                "suffix and /infill need a model whose vocabulary has fill-in tokens, and this "
                "one has none. Use a plain completion."
            )
        before, after, middle = vocabulary.fill_in
        pieces = [*self._context(*vocabulary.fill_in_extra), before, self.prefix]
        pieces += [after, self.suffix, middle]
        texts = [tokenizer.quote(piece) for piece in pieces if isinstance(piece, str)]
        tokenizer.refuse_hopeless(texts, longest)
        encoded = tokenizer.encode_each(texts)
        runs = (next(encoded) if isinstance(piece, str) else [piece] for piece in pieces)
        return tokenizer.with_bos([token for run in runs for token in run])

    def _context(self, repository: int | None, separator: int | None) -> list[str | int]:
        """In the layout that Qwen's coders were trained on, if the vocabulary has its markers."""
        if not self.files:
            return []
        if separator is None:
            return [f"{text}\n\n" for _, text in self.files]
        pieces: list[str | int] = [] if repository is None else [repository, "project\n"]
        for name, text in [*self.files, ("file", "")]:
            pieces += [separator, f"{name}\n{text}"]
        return pieces


class MiddleReader(Reader):
    """Holds back each line's indentation, until it is known whether the line belongs."""

    def __init__(self, wanted: FillIn, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._wanted = wanted
        self._margin: str | None = None  # None once the line has other text
        self._started: float | None = None
        self._ended = False

    @property
    def stopped(self) -> bool:
        return self._ended or super().stopped

    def _admit(self, parts: Sequence[Part]) -> list[Part]:
        self._started = self._started or time.monotonic()
        return self._by_lines(super()._admit(parts))

    def _flush(self) -> list[Part]:
        parts = self._by_lines(super()._flush())
        margin, self._margin = self._margin, None
        return [*parts, Answer(margin)] if margin and not self._ended else parts

    def _by_lines(self, parts: Sequence[Part]) -> list[Part]:
        kept = ""
        for character in "".join(part.text for part in parts if isinstance(part, Answer)):
            if self._ended:
                break
            if self._margin is not None and character in " \t":
                self._margin += character
                continue
            begins = self._margin is not None and character not in "\r\n"
            self._ended = begins and len(self._margin or "") < self._wanted.indent
            if not self._ended:
                kept += (self._margin or "") + character
                self._margin = "" if character == "\n" else None
                self._ended = character == "\n" and self._is_late()
        return [Answer(kept)] if kept else []

    def _is_late(self) -> bool:
        seconds = self._wanted.seconds
        return seconds is not None and time.monotonic() - (self._started or 0) > seconds
