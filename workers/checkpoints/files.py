"""Reading a checkpoint's files, with errors that say what to do."""

import json
import math
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from moeray.workers.errors import UserError

T = TypeVar("T")
_REQUIRED: Any = object()
_LFS_POINTER = b"version https://git-lfs"
MEND = "Correct it, or restore the published file."


def damaged(path: Path, cause: object) -> UserError:
    """Only for what our own checks find in a file's bytes, never for a library's exception."""
    return UserError(f"{path} is damaged or cut short: {cause}. Download it again.")


def unsupported(path: Path, feature: str) -> UserError:
    return UserError(
        f"{path} uses {feature}, which moeray cannot run. "
        "Choose a model and a format from docs/models.md."
    )


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    try:
        with path.open("rb") as file:
            if not (start := file.read(len(_LFS_POINTER))):
                raise damaged(path, "it is empty")
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Download all of the model's files.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check its access.") from None
    with data:
        if start == _LFS_POINTER:
            raise UserError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
        yield data


def read_text(path: Path) -> str:
    with mapped(path) as file:
        data = file[:]
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].decode().split("\n")
        place = f"line {len(lines)}, column {len(lines[-1]) + 1}"
        if error.end == len(error.object):
            raise damaged(path, f"it ends within a character, at {place}") from None
        raise UserError(f"{path} is not UTF-8, at {place}. Save it as UTF-8.") from None


def _not_json(path: Path, error: json.JSONDecodeError) -> UserError:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    if not rest or cause == "Unterminated string":
        cause = "it is cut short, or lacks a closing quote or bracket"
    elif before.endswith(",") and rest[0] in "]}":
        cause = "a trailing comma comes before this bracket"
    return UserError(
        f"{path} is not valid JSON, at line {error.lineno}, column {error.colno}: {cause}. {MEND}"
    )


def _without_repeats(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A setting that a user adds would lose to the file's own further down."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not None and value != values[key]:
                raise UserError(f"{path} gives {key!r} twice, with different values. Keep one.")
    return values


class Fields:
    """A file's settings. A null counts as absent."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path = path
        self.values = values
        self._prefix = prefix

    @classmethod
    def from_json(cls, path: Path) -> "Fields":
        text = read_text(path)
        try:
            values = json.loads(text, object_pairs_hook=partial(_without_repeats, path))
        except json.JSONDecodeError as error:
            raise _not_json(path, error) from None
        except (ValueError, RecursionError):
            raise UserError(f"{path} has too long a number, or nests too deep. {MEND}") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} is not a JSON object. {MEND}")
        return cls(path, values)

    @classmethod
    def optional(cls, path: Path) -> "Fields":
        return cls.from_json(path) if path.exists() else cls(path, {})

    def under(self, prefix: str) -> "Fields":
        return Fields(self.path, self.values, f"{self._prefix}{prefix}.")

    def section(self, key: str) -> "Fields":
        return Fields(self.path, self.get(key, dict))

    def with_defaults(self, **defaults: Any) -> "Fields":
        absent = {self._prefix + key: value for key, value in defaults.items() if key not in self}
        return Fields(self.path, self.values | absent, self._prefix)

    def without(self, *keys: str) -> "Fields":
        """For settings that others would refuse, once they have been read."""
        absent = dict.fromkeys(self._prefix + key for key in keys)
        return Fields(self.path, self.values | absent, self._prefix)

    def __contains__(self, key: str) -> bool:
        return self.values.get(self._prefix + key) is not None

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        value: Any = self.values.get(self._prefix + key)
        if value is None and default is not _REQUIRED:
            return default
        if kind is float and type(value) is int:
            value = float(value) if abs(value) <= sys.float_info.max else math.inf
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if not isinstance(value, kind) or (kind is int and type(value) is bool):
            raise self.invalid(key, f"of type {kind.__name__}")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.invalid(key, "finite")
        return value

    def count(self, key: str, default: int = 0) -> int:
        if (value := self.get(key, int, default)) < 0:
            raise self.invalid(key, "zero or more")
        return value

    def positive(self, key: str, default: int = _REQUIRED) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise self.invalid(key, "positive")
        return value

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that the decoder would otherwise ignore."""
        if key in self and (value := self.values[self._prefix + key]) not in allowed:
            raise unsupported(self.path, f"{self._prefix}{key} = {value!r}")

    def invalid(self, key: str, wanted: str) -> UserError:
        key = self._prefix + key
        found = f"{self.values[key]!r:.60}" if key in self.values else "missing"
        remedy = MEND if self.path.suffix == ".json" else "Use another conversion of this model."
        return UserError(f"{self.path}: {key} must be {wanted}, but is {found}. {remedy}")
