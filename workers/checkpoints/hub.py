"""Finding the model that a user names: on disk, in the hub's cache, or on the hub."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from glob import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.file_download import repo_folder_name

from moeray.workers.checkpoints.gguf_model import first_shards, model_name, open_gguf, shards
from moeray.workers.checkpoints.hub_errors import asking_hub
from moeray.workers.checkpoints.hub_headers import fetch_headers
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.safetensors_model import INDEX, read_config, weight_files
from moeray.workers.checkpoints.templates import TEMPLATE_FILES
from moeray.workers.errors import UserError

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::([\w.-]+))?", re.ASCII)
_SETTINGS_FILES = (
    INDEX,
    *TEMPLATE_FILES.values(),
    "added_tokens.json",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer_config.json",
)


Fetch: TypeAlias = Callable[[str, Sequence[str]], Path]  # a repository's files, to a folder


def fetch_whole(repo: str, names: Sequence[str]) -> Path:
    if names and names[0].endswith(".gguf"):
        with _hollow(repo) as folder:
            open_gguf(fetch_headers(folder, repo, names) / names[0])
    with asking_hub(repo):
        return Path(snapshot_download(repo, allow_patterns=[escape(name) for name in names]))


@contextmanager
def _hollow(repo: str) -> Iterator[Path]:
    """A folder for headers, by which a model is refused before its weights are downloaded."""
    with TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        except UserError as error:
            raise UserError(str(error).replace(folder, repo)) from None


def resolve(model: str, fetch: Fetch = fetch_whole, mtp: bool = False) -> Path:
    """The path of `model`: a path, `owner/name`, or `owner/name:Q4_K_M` for one of its GGUFs.

    A model that is whole in the cache is used without any request. With `mtp`, one that has no
    multi-token prediction layer is not downloaded.
    """
    try:
        if (path := Path(os.path.expanduser(model))).exists():
            return path.absolute()
    except OSError as error:
        raise UserError(
            f"{model} cannot be read: {error.strerror}. Check the path and its access."
        ) from None
    if not (match := _HUB_NAME.fullmatch(model)):
        raise UserError(
            f"{model} does not exist. Give a GGUF file, a model's folder, or a hub name "
            "such as owner/name."
        )
    repo, quant = match.groups()
    try:
        if cached := _cached(repo, quant):
            return cached
    except OSError as error:
        raise UserError(f"The hub's cache cannot be read: {error}. Check its access.") from None
    if mtp:
        with _hollow(repo) as folder:
            open_checkpoint(_download(repo, quant, partial(fetch_headers, folder)), mtp)
    return _download(repo, quant, fetch)


def _cached(repo: str, quant: str | None) -> Path | None:
    # `snapshot_download` cannot say whether the files that matter here are all present.
    root = Path(HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    if not (main := root / "refs" / "main").exists():
        return None
    folder = root / "snapshots" / main.read_text().strip()
    # transformers fetches the weights without the tokenizer, and the reverse.
    settings = folder / "config.json", folder / "tokenizer_config.json"
    if not quant and all(map(Path.exists, (*settings, *weight_files(folder)))):
        return folder
    models = _gguf_models((file.relative_to(folder) for file in folder.rglob("*.gguf")), quant)
    if len(models) == 1 and all(map(Path.exists, shards(folder / models[0]))):
        return folder / models[0]
    return None


def _download(repo: str, quant: str | None, fetch: Fetch) -> Path:
    with asking_hub(repo):
        names = list_repo_files(repo)
    if not quant and (INDEX in names or "model.safetensors" in names):
        # The weights come last: a model may be refused first, and with them the cache is whole.
        folder = fetch(repo, [name for name in _SETTINGS_FILES if name in names])
        config, family = read_config(folder)
        family.design(family.complete(config))
        return fetch(repo, [str(file.relative_to(folder)) for file in weight_files(folder)])

    files = [Path(name) for name in names if name.endswith(".gguf")]
    if not files:
        wanted = "GGUF" if quant else "safetensors or GGUF"
        raise UserError(f"{repo} holds no {wanted} weights. Choose a repository that does.")
    models = _gguf_models(files, quant)
    if len(models) != 1:
        choices = ", ".join(map(model_name, models or _gguf_models(files, None)))
        raise UserError(
            f"Choose one of the models in {repo}, by its name or enough of its end, "
            f"as in {repo}:Q4_K_M. It has {choices}."
        )
    return fetch(repo, [str(shard) for shard in shards(models[0])]) / models[0]


def _gguf_models(files: Iterable[Path], quant: str | None) -> list[Path]:
    """The first shard of each model whose name ends in `quant`."""
    ending = rf"(^|[-._]){re.escape(quant)}(-\d+-of-\d+)?$" if quant else ""
    return first_shards(file for file in files if re.search(ending, file.stem, re.I))
