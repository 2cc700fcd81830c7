"""Stand-ins for a hub model's files: their headers, then holes. That is enough for planning."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfFileSystem

from moeray.workers.checkpoints.gguf_header import read_header
from moeray.workers.checkpoints.hub_errors import asking_hub
from moeray.workers.errors import UserError

GGUF_GUESSES = (1 << 20, 8 << 20, 16 << 20, 64 << 20)  # a GGUF header does not state its size
SAFETENSORS_LIMIT = 100_000_000  # the format's own


def fetch_headers(folder: Path, repo: str, names: Iterable[str]) -> Path:
    """A `fetch` for `resolve`. Files that hold no weights are copied whole."""
    hub = HfFileSystem()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(partial(_hollow_copy, hub, repo, folder), names))
    return folder


def _hollow_copy(hub: HfFileSystem, repo: str, folder: Path, name: str) -> None:
    if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{repo} names a file outside itself: {name}. Choose another model.")
    with asking_hub(repo):
        path.parent.mkdir(parents=True, exist_ok=True)
        remote = hub.open(f"{repo}/{name}", cache_type="none")
    with remote, path.open("wb", 0) as copy:

        def take(count: int = -1) -> bytes:
            with asking_hub(repo):
                copy.write(data := remote.read(count))
            return data

        if path.suffix == ".safetensors":
            take(min(int.from_bytes(take(8), "little"), SAFETENSORS_LIMIT))
        elif path.suffix == ".gguf":
            for guess in GGUF_GUESSES:
                take(guess - copy.tell())
                with suppress(UserError):  # opening the model reports one that stays
                    read_header(path)
                    break
        else:
            take()
        os.truncate(path, remote.size)
