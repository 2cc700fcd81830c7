"""Stand-ins for a hub model's files: their headers, then holes. That is enough for planning."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfFileSystem

from moeray.workers.checkpoints.gguf_header import read_header
from moeray.workers.checkpoints.hub_errors import asking_hub
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError

GGUF_GUESSES = (1 << 20, 8 << 20, 16 << 20, 64 << 20)  # a GGUF header does not state its size
SAFETENSORS_LIMIT = 100_000_000  # the format's own


class HollowCopies:
    """A `fetch` for `resolve`. It asks for a file once, and for all of it if it has no weights."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.repos: dict[str, Path] = {}  # those that it has fetched from

    def __call__(self, repo: str, names: Iterable[str]) -> Path:
        own = self.repos.setdefault(repo, self._folder / f"model-{len(self.repos)}")
        return _fetch_headers(own, repo, names)


@contextmanager
def hollow_copies() -> Iterator[HollowCopies]:
    """For refusing a model before its weights are downloaded. Errors name the repository."""
    with TemporaryDirectory() as folder:
        fetch = HollowCopies(Path(folder))
        try:
            yield fetch
        except UserError as error:
            message = str(error)
            for repo, own in fetch.repos.items():
                message = message.replace(str(own), repo)
            raise UserError(message) from None


def name_and_revision(repo: str) -> tuple[str, str]:
    name, _, revision = repo.partition("@")
    return name, revision or "main"


def _fetch_headers(folder: Path, repo: str, names: Iterable[str]) -> Path:
    hub = HfFileSystem()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(partial(_hollow_copy, hub, repo, folder), names))
    return folder


def _hollow_copy(hub: HfFileSystem, repo: str, folder: Path, name: str) -> None:
    if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{repo} names a file outside itself: {name}. Choose another model.")
    if path.exists():
        return
    with asking_hub(repo):
        path.parent.mkdir(parents=True, exist_ok=True)
        owned, revision = name_and_revision(repo)
        remote = hub.open(f"{owned}/{name}", revision=revision, cache_type="none")
    with remote, path.open("wb", 0) as copy:

        def take(count: int = -1) -> bytes:
            with asking_hub(repo):
                copy.write(data := remote.read(count))
            return data

        if path.suffix == ".safetensors":
            take(min(int.from_bytes(take(8), "little"), SAFETENSORS_LIMIT))
        elif path.suffix == ".gguf":
            tensors: dict[str, StoredTensor] = {}
            for guess in GGUF_GUESSES:
                take(guess - copy.tell())
                with suppress(UserError):  # opening the model reports one that stays
                    tensors = read_header(path)[1]
                    break
            if stretches := tensors.get("rope_freqs.weight"):  # a setting, kept as a tensor
                copy.seek(remote.seek(stretches.offset))
                take(stretches.nbytes)
        else:
            take()
        os.truncate(path, remote.size)
