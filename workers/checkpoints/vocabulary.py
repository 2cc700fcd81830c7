"""What a checkpoint says about text: its tokenizer, chat template and generation defaults."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from moeray.workers.checkpoints.bpe import SPLITS, build_tokenizer
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.fill_in import OLDER_KEYS, SPELLINGS, fill_in_fields
from moeray.workers.checkpoints.folder_tokenizer import named_tokens, read_tokenizer
from moeray.workers.checkpoints.generation import folder_sampling, gguf_sampling, not_applied
from moeray.workers.checkpoints.templates import (
    folder_format,
    folder_template,
    gguf_format,
    gguf_template,
)
from moeray.workers.errors import UserError

# Each group ends a turn wherever all of it exists. Many files name only the end of a document.
_HARMONY_ENDS = ("<|return|>", "<|call|>")
_TURN_ENDS = (("<|im_end|>",), ("<|user|>", "<|observation|>"), _HARMONY_ENDS)
# The special tokens that templates may name, and their names in GGUF.
_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str = field(repr=False)
    chat_template: str | None
    named_tokens: Mapping[str, str]  # bos_token, eos_token..., for the template
    prefix_ids: tuple[int, ...]  # what a prompt begins with, such as BOS
    stop_ids: frozenset[int]
    sampling: Mapping[str, Any]  # only the defaults that the checkpoint sets
    # The markers in `PREFIX text SUFFIX text MIDDLE`, after which the model writes what is missing.
    fill_in: tuple[int, int, int] | None = None
    # What precedes the name of a repository, and that of each file, in such a prompt's context.
    fill_in_extra: tuple[int | None, int | None] = (None, None)
    fill_in_stops: frozenset[int] = frozenset()  # which end a middle, besides `stop_ids`
    not_applied: tuple[str, ...] = ()  # the checkpoint's settings for generation that moeray lacks
    chat_format: str | None = None  # names a built-in template, for want of `chat_template`


def gguf_vocabulary(metadata: Fields) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    keys.require("model", "gpt2")
    if (split := keys.get("pre", str, "none")) not in SPLITS:
        raise UserError(
            f"{keys.path} has the pre-tokenizer {split!r}; moeray knows {', '.join(SPLITS)}. "
            "Use a newer conversion of this model, or its safetensors."
        )
    tokens, types = keys.get("tokens", list), keys.get("token_type", list)
    if not all(isinstance(token, str) for token in tokens):
        raise keys.invalid("tokens", "strings")
    if len(types) != len(tokens):
        raise keys.invalid("token_type", "one for each token")
    ids = {token: index for index, token in enumerate(tokens)}
    added = {
        token: kind == TokenType.CONTROL
        for token, kind in zip(tokens, types, strict=True)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    merges = None if split == "kimi-k2" else _gguf_merges(keys, ids)
    roles = {
        role: index
        for role in (*_NAMED.values(), "eot", "eom", *SPELLINGS, *OLDER_KEYS)
        if 0 <= (index := keys.get(f"{role}_token_id", int, -1)) < len(tokens)
    }
    sampling = metadata.under("general.sampling")
    add_bos = keys.get("add_bos_token", bool, SPLITS[split].adds_bos) and "bos" in roles
    stops = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    stops += [ids[marker] for marker in SPLITS[split].stops if marker in added]
    return Vocabulary(
        build_tokenizer(ids, merges, added, split),
        chat_template=gguf_template(metadata),
        named_tokens={name: tokens[roles[role]] for name, role in _NAMED.items() if role in roles},
        prefix_ids=(roles["bos"],) if add_bos else (),
        stop_ids=_stop_ids(stops, lambda marker: ids[marker] if marker in added else None),
        sampling=gguf_sampling(sampling),
        not_applied=not_applied(sampling) + not_applied(keys),
        chat_format=gguf_format(metadata),
        **fill_in_fields(ids.get, roles),
    )


def _gguf_merges(keys: Fields, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Checked here, so that a failure of the library's is never taken for one of the file's."""
    pairs = []
    for merge in keys.get("merges", list):
        left, _, right = str(merge).partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise keys.invalid("merges", f"pairs of tokens that make a token, unlike {merge!r:.40}")
        pairs.append((left, right))
    return pairs


def folder_vocabulary(config: Fields, vocab_size: int) -> Vocabulary:
    settings, older, generation = (
        Fields.optional(config.path.with_name(f"{name}.json"))
        for name in ("tokenizer_config", "special_tokens_map", "generation_config")
    )
    tokenizer, named = read_tokenizer(settings, older, vocab_size), named_tokens(older, settings)

    def ids_of(*tokens: str | None) -> list[int]:
        found = (tokenizer.token_to_id(token) for token in tokens if token)
        return [index for index in found if index is not None]

    stops = ids_of(named.get("eos_token"))
    stops += _listed_ids(generation if "eos_token_id" in generation else config, "eos_token_id")
    prefix_ids = _own_prefix(tokenizer)
    if not prefix_ids and settings.get("add_bos_token", bool, False):
        prefix_ids = ids_of(named.get("bos_token")) or _listed_ids(config, "bos_token_id")
    return Vocabulary(
        tokenizer.to_str(),
        chat_template=folder_template(settings),
        named_tokens=named,
        prefix_ids=tuple(index for index in prefix_ids if 0 <= index < vocab_size),
        stop_ids=_stop_ids((i for i in stops if 0 <= i < vocab_size), tokenizer.token_to_id),
        sampling=folder_sampling(generation),
        not_applied=not_applied(generation),
        chat_format=folder_format(config),
        **fill_in_fields(tokenizer.token_to_id, {}),
    )


def _stop_ids(listed: Iterable[int], id_of: Callable[[str], int | None]) -> frozenset[int]:
    stops: set[int | None] = set(listed)
    for group in _TURN_ENDS:
        if None not in (ids := set(map(id_of, group))):
            stops |= ids
    if None not in map(id_of, _HARMONY_ENDS):  # there it ends a thought too, though files list it
        stops.discard(id_of("<|end|>"))
    return frozenset(index for index in stops if index is not None)


def _own_prefix(tokenizer: Tokenizer) -> list[int]:
    """What tokenizer.json puts before any text."""
    encoded = tokenizer.encode("a")
    return encoded.ids[: sum(takewhile(bool, encoded.special_tokens_mask))]


def _listed_ids(settings: Fields, key: str) -> list[int]:
    listed = settings.values.get(key)
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    if not all(type(index) is int for index in ids):
        raise settings.invalid(key, "a token id or a list of them")
    return ids
