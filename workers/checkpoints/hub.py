"""Finding the model that a user names: on disk, in the hub's cache, or on the hub."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeAlias

from huggingface_hub import RepoFile, hf_hub_download, list_repo_files, list_repo_tree
from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from moeray.workers.checkpoints.gguf_names import first_shards, model_name, shards
from moeray.workers.checkpoints.hub_errors import asking_hub
from moeray.workers.checkpoints.hub_headers import hollow_copies, name_and_revision
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.safetensors_model import INDEX, read_config, weight_files
from moeray.workers.checkpoints.templates import TEMPLATE_FILES
from moeray.workers.checkpoints.towers import mmproj
from moeray.workers.checkpoints.towers.kinds import PROCESSOR_FILES
from moeray.workers.errors import UserError

DOWNLOADS = 8
_HUB_NAME = re.compile(
    r"(\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?:@\w[\w.-]*(?:/\w[\w.-]*)*)?)(?::([\w.-]+))?", re.ASCII
)
_SETTINGS_FILES = (
    INDEX,
    *PROCESSOR_FILES,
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


def fetch_whole(headers: Fetch, repo: str, names: Sequence[str]) -> Path:
    """A GGUF is first checked by its `headers`. `repo` may end in `@revision`, here and below."""
    if names[0].endswith(".gguf"):
        checkpoint, _ = open_checkpoint(headers(repo, names) / names[-1])
        names = [name for name in names if checkpoint.tower or not mmproj.is_mmproj(Path(name))]
    _require_disk(repo, names)
    name, revision = name_and_revision(repo)
    # File by file, since a mirror may list a newer commit than the one whose files it has.
    with asking_hub(repo), ThreadPoolExecutor(DOWNLOADS) as threads:
        first, *others = names
        folder = Path(hf_hub_download(name, first, revision=revision)).parents[first.count("/")]
        fetched = threads.map(partial(hf_hub_download, name, revision=folder.name), others)
        list(tqdm(fetched, f"Fetching {repo}", len(names), initial=1, unit="file"))
    return folder


def _require_disk(repo: str, names: Sequence[str]) -> None:
    (name, revision), root = name_and_revision(repo), _cache_of(repo)
    with asking_hub(repo):
        tree = list(list_repo_tree(name, revision=revision, recursive=True))
    needed = 0
    for file in tree:
        if isinstance(file, RepoFile) and file.path in names:
            begun = root.glob(f"blobs/{file.lfs.sha256 if file.lfs else file.blob_id}*")
            needed += file.size - max((blob.stat().st_size for blob in begun), default=0)
    free = shutil.disk_usage(next(filter(os.path.exists, (root, *root.parents)))).free
    if needed > free:
        raise UserError(
            f"{repo} needs {needed / 1e9:.1f} GB more of disk, but {HF_HUB_CACHE} has "
            f"{free / 1e9:.1f} GB free. Make room, or set HF_HOME to a folder on another disk."
        )


def _cache_of(repo: str) -> Path:
    name, _ = name_and_revision(repo)
    return Path(HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))


def resolve(model: str, fetch: Fetch | None = None, mtp: bool = False, images: bool = True) -> Path:
    """The path of `model`: a path, `owner/name`, or `owner/name:Q4_K_M` for one of its GGUFs.

    `@revision` after the name picks a branch, a tag or a commit.
    A model that is whole in the cache is used without any request. Without `fetch`, another is
    downloaded, unless it lacks the layer for `mtp`. With `images`, so is a GGUF's mmproj file.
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
    if fetch:
        return _download(repo, quant, fetch, images)
    with hollow_copies() as headers:
        if mtp:
            open_checkpoint(_download(repo, quant, headers, images=False), mtp)
        return _download(repo, quant, partial(fetch_whole, headers), images)


def _cached(repo: str, quant: str | None) -> Path | None:
    # The hub's client cannot say whether the files that matter here are all present.
    root, (_, revision) = _cache_of(repo), name_and_revision(repo)
    named = root / "refs" / revision
    folder = root / "snapshots" / (named.read_text().strip() if named.is_file() else revision)
    if not folder.is_dir():
        return None
    # transformers fetches the weights without the tokenizer, and the reverse.
    settings = folder / "config.json", folder / "tokenizer_config.json"
    if not quant and all(map(Path.exists, (*settings, *weight_files(folder)))):
        return folder
    models = _gguf_models((file.relative_to(folder) for file in folder.rglob("*.gguf")), quant)
    if len(models) == 1 and all(map(Path.exists, shards(folder / models[0]))):
        return folder / models[0]
    return None


def _download(repo: str, quant: str | None, fetch: Fetch, images: bool) -> Path:
    owned, revision = name_and_revision(repo)
    with asking_hub(repo):
        names = list_repo_files(owned, revision=revision)
    if not quant and (INDEX in names or "model.safetensors" in names):
        # The weights come last: a model may be refused first, and with them the cache is whole.
        folder = fetch(repo, [name for name in _SETTINGS_FILES if name in names] or ["config.json"])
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
    # The tower comes first, since the cache counts as whole once it has the model.
    tower = mmproj.candidates(models[0], files)[:1] if images else []
    return fetch(repo, [str(file) for file in (*tower, *shards(models[0]))]) / models[0]


def _gguf_models(files: Iterable[Path], quant: str | None) -> list[Path]:
    """The first shard of each model whose name ends in `quant`."""
    ending = rf"(^|[-._]){re.escape(quant)}(-\d+-of-\d+)?$" if quant else ""
    return first_shards(file for file in files if re.search(ending, file.stem, re.I))
