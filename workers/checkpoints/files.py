"""Reading a checkpoint's files, with errors that say what to do."""

import json
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from moeray.workers.errors import UserError

T = TypeVar("T")
_REQUIRED: Any = object()
_LFS_POINTER = b"version https://git-lfs"


def damaged(path: Path, cause: object) -> UserError:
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
    with mapped(path) as data:
        try:
            return data[:].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise damaged(path, error) from None


class Fields:
    """A file's settings. A null counts as absent."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path = path
        self.values = values
        self._prefix = prefix

    @classmethod
    def from_json(cls, path: Path) -> "Fields":
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise damaged(path, error) from None
        if not isinstance(values, dict):
            raise damaged(path, "it is not a JSON object")
        return cls(path, values)

    def under(self, prefix: str) -> "Fields":
        return Fields(self.path, self.values, f"{self._prefix}{prefix}.")

    def section(self, key: str) -> "Fields":
        return Fields(self.path, self.get(key, dict))

    def with_defaults(self, **defaults: Any) -> "Fields":
        absent = {self._prefix + key: value for key, value in defaults.items() if key not in self}
        return Fields(self.path, self.values | absent, self._prefix)

    def __contains__(self, key: str) -> bool:
        return self.values.get(self._prefix + key) is not None

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        value: Any = self.values.get(self._prefix + key)
        if value is None and default is not _REQUIRED:
            return default
        if kind is float and isinstance(value, int):
            value = float(value)
        if not isinstance(value, kind):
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
        return UserError(
            f"{self.path}: {key} must be {wanted}, but is {found}. "
            "Restore the published file, or convert the model again."
        )
