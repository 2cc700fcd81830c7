"""What a checkpoint says about text: its tokenizer, chat template and generation defaults."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from moeray.workers.checkpoints.bpe import BYTE_CHARACTERS, SPLITS, build_tokenizer
from moeray.workers.checkpoints.files import Fields, damaged, read_text
from moeray.workers.checkpoints.fill_in import OLDER_KEYS, SPELLINGS, fill_in_fields
from moeray.workers.errors import UserError

# These end a turn wherever they exist. Kimi's GGUFs name only the end of a document.
_TURN_ENDS = ("<|im_end|>",)
_TIKTOKEN_RESERVED = 256
# Each sampling default's type, and its name in GGUF.
_SAMPLING = {
    "temperature": (float, "temp"),
    "top_p": (float, "top_p"),
    "top_k": (int, "top_k"),
    "min_p": (float, "min_p"),
    "repetition_penalty": (float, "penalty_repeat"),
}
# The special tokens that templates may name, and their names in GGUF.
_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str = field(repr=False)
    chat_template: str | None
    named_tokens: Mapping[str, str]  # bos_token, eos_token..., for the template
    prefix_ids: tuple[int, ...]  # what precedes a prompt that has no template
    stop_ids: frozenset[int]
    sampling: Mapping[str, Any]  # only the defaults that the checkpoint sets
    # The markers in `PREFIX text SUFFIX text MIDDLE`, after which the model writes what is missing.
    fill_in: tuple[int, int, int] | None = None
    # What precedes the name of a repository, and that of each file, in such a prompt's context.
    fill_in_extra: tuple[int | None, int | None] = (None, None)
    fill_in_stops: frozenset[int] = frozenset()  # which end a middle, besides `stop_ids`


def gguf_vocabulary(metadata: Fields) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    keys.require("model", "gpt2")
    if (split := keys.get("pre", str, "none")) not in SPLITS:
        raise UserError(
            f"{keys.path} has the pre-tokenizer {split!r}; moeray knows {', '.join(SPLITS)}. "
            "Use a newer conversion of this model, or its safetensors."
        )
    tokens, types = keys.get("tokens", list), keys.get("token_type", list)
    merges = None if split == "kimi-k2" else keys.get("merges", list)
    try:
        ids = {token: index for index, token in enumerate(tokens)}
        added = {
            token: kind == TokenType.CONTROL
            for token, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        }
        pairs = merges and [tuple(merge.split(" ")) for merge in merges]
        tokenizer_json = build_tokenizer(ids, pairs, added, split)
    except Exception as error:  # the only class that `tokenizers` raises
        raise damaged(keys.path, f"its tokenizer is invalid ({error})") from None

    roles = {
        role: index
        for role in (*_NAMED.values(), "eot", "eom", *SPELLINGS, *OLDER_KEYS)
        if 0 <= (index := keys.get(f"{role}_token_id", int, -1)) < len(tokens)
    }
    sampling = metadata.under("general.sampling")
    add_bos = keys.get("add_bos_token", bool, SPLITS[split].adds_bos) and "bos" in roles
    return Vocabulary(
        tokenizer_json,
        chat_template=metadata.get("tokenizer.chat_template", str, "") or None,
        named_tokens={name: tokens[roles[role]] for name, role in _NAMED.items() if role in roles},
        prefix_ids=(roles["bos"],) if add_bos else (),
        stop_ids=frozenset(
            [roles[role] for role in ("eos", "eot", "eom") if role in roles]
            + [ids[marker] for marker in _TURN_ENDS + SPLITS[split].stops if marker in added]
        ),
        # Rounding undoes float32 storage, so that a top_p of 0.95 is that again.
        sampling={
            name: round(sampling.get(key, kind), 6)
            for name, (kind, key) in _SAMPLING.items()
            if key in sampling
        },
        **fill_in_fields(ids.get, roles),
    )


def folder_vocabulary(config: Fields, vocab_size: int) -> Vocabulary:
    folder = config.path.parent
    settings = _optional_json(folder / "tokenizer_config.json")
    generation = _optional_json(folder / "generation_config.json")
    tokenizer = _folder_tokenizer(folder, settings)
    if (size := max(tokenizer.get_vocab().values(), default=0) + 1) > vocab_size:
        raise UserError(
            f"The tokenizer in {folder} has {size} tokens, but the model has only {vocab_size}. "
            "Restore the model's published tokenizer."
        )
    named = _named_tokens(_optional_json(folder / "special_tokens_map.json"))
    named |= _named_tokens(settings)

    def ids_of(*tokens: str | None) -> list[int]:
        found = (tokenizer.token_to_id(token) for token in tokens if token)
        return [index for index in found if index is not None]

    stop_ids = ids_of(named.get("eos_token"), *_TURN_ENDS)
    stop_ids += _listed_stops(generation if "eos_token_id" in generation else config)
    if settings.get("add_bos_token", bool, False):
        prefix_ids = ids_of(named.get("bos_token"))
    else:  # tokenizer.json may add one by itself
        prefix_ids = [i for i in ids_of(named.get("bos_token")) if i in tokenizer.encode("").ids]
    return Vocabulary(
        tokenizer.to_str(),
        chat_template=_folder_template(folder, settings),
        named_tokens=named,
        prefix_ids=tuple(prefix_ids),
        stop_ids=frozenset(stop_ids),
        sampling={
            name: generation.get(name, kind)
            for name, (kind, _) in _SAMPLING.items()
            if name in generation
        },
        **fill_in_fields(tokenizer.token_to_id, {}),
    )


def _optional_json(path: Path) -> Fields:
    return Fields.from_json(path) if path.exists() else Fields(path, {})


def _named_tokens(settings: Fields) -> dict[str, str]:
    """Older files spell a token as an object."""
    return {
        name: Fields(settings.path, token).get("content", str)
        if isinstance(token, dict)
        else settings.get(name, str)
        for name in _NAMED
        if (token := settings.values.get(name))
    }


def _listed_stops(settings: Fields) -> list[int]:
    listed = settings.values.get("eos_token_id")
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(isinstance(index, int) for index in ids):
        raise settings.invalid("eos_token_id", "a token id or a list of them")
    return ids


def _folder_template(folder: Path, settings: Fields) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    if isinstance(templates := settings.values.get("chat_template"), list):
        entries = (Fields(settings.path, entry) for entry in templates if isinstance(entry, dict))
        defaults = (entry for entry in entries if entry.get("name", str) == "default")
        return next((entry.get("template", str) for entry in defaults), None)
    return settings.get("chat_template", str, "") or None


def _folder_tokenizer(folder: Path, settings: Fields) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists() and (folder / "tiktoken.model").exists():
        path = folder / "tiktoken.model"
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text if path.suffix == ".json" else _kimi(text, settings))
    except UserError:
        raise
    except Exception as error:  # the only class that `tokenizers` raises
        raise damaged(path, error) from None
    if type(tokenizer.decoder).__name__ != "ByteLevel":
        raise UserError(
            f"{path} is not a byte-level BPE tokenizer, the only kind that moeray reads. "
            "Choose a model from docs/models.md."
        )
    return tokenizer


def _kimi(tiktoken: str, settings: Fields) -> str:
    ids = {
        base64.b64decode(token).decode("latin-1").translate(BYTE_CHARACTERS): int(rank)
        for token, rank in map(str.split, filter(None, tiktoken.splitlines()))
    }
    named = settings.get("added_tokens_decoder", dict, {})
    added = {}
    for index in range(len(ids), len(ids) + _TIKTOKEN_RESERVED):
        entry = named.get(str(index), {"content": f"<|reserved_token_{index}|>"})
        ids[entry["content"]] = index
        added[entry["content"]] = entry.get("special", True)
    return build_tokenizer(ids, None, added, "kimi-k2")
