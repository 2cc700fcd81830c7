"""A folder's tokenizer: tokenizer.json or Kimi's tiktoken.model, and what the other files add."""

import base64
from collections.abc import Collection, Iterable
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Tokenizer

from moeray.workers.checkpoints.bpe import BYTE_CHARACTERS, build_tokenizer
from moeray.workers.checkpoints.files import MEND, Fields, read_text
from moeray.workers.errors import UserError

_TIKTOKEN_RESERVED = 256
_MATCHING = ("single_word", "lstrip", "rstrip")
_USUAL_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_UNNAMED = ("additional_special_tokens", "extra_special_tokens")


def named_tokens(*files: Fields) -> dict[str, str]:
    """By the names that templates use. A later file comes before an earlier one."""
    named = {}
    for file in files:
        extra = file.values.get("extra_special_tokens")
        for name, token in (file.values | (extra if isinstance(extra, dict) else {})).items():
            own_name = name.endswith("_token") and isinstance(token, str | dict)
            if token and (name in _USUAL_NAMES or own_name):
                named[name] = _text(file.path, name, token)
    return named


def read_tokenizer(settings: Fields, older: Fields, vocab_size: int) -> Tokenizer:
    """`settings` is tokenizer_config.json, and `older` special_tokens_map.json."""
    path = settings.path.with_name("tokenizer.json")
    if not path.exists() and (ranks := path.with_name("tiktoken.model")).exists():
        tokenizer = Tokenizer.from_str(_kimi(ranks, settings))
    else:
        tokenizer = _from_json(path)
        named = named_tokens(older, settings).values()
        special = dict.fromkeys([*named, *_unnamed_tokens(settings), *_unnamed_tokens(older)])
        _add_listed(tokenizer, *_listed_tokens(settings, special), vocab_size)
        _add_special(tokenizer, special, named, vocab_size)
    if (size := _size(tokenizer)) > vocab_size:
        raise UserError(
            f"The tokenizer in {path.parent} has {size} tokens, but the model has only "
            f"{vocab_size}. Restore the model's published tokenizer."
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _from_json(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:
        if type(error) is not Exception:  # the library's word on a file has no class of its own
            raise
        Fields.from_json(path)  # reports a fault in the syntax
        raise UserError(
            f"tokenizers {tokenizers.__version__} cannot read {path}: {error}. "
            "Correct the file if it was edited, or use the model's GGUF."
        ) from None
    if type(tokenizer.decoder).__name__ != "ByteLevel":
        raise UserError(
            f"{path} is not a byte-level BPE tokenizer, the only kind that moeray reads. "
            "Choose a model from docs/models.md."
        )
    return tokenizer


def _listed_tokens(
    settings: Fields, special: Collection[str]
) -> tuple[Path, dict[int, AddedToken]]:
    """The file that lists added tokens by id, and those."""
    if "added_tokens_decoder" in settings:
        return settings.path, _decoder_tokens(settings)
    ids = Fields.optional(settings.path.with_name("added_tokens.json"))
    return ids.path, {
        ids.count(text): AddedToken(text, special=text in special, normalized=text not in special)
        for text in ids.values
    }


def _decoder_tokens(settings: Fields, special: bool = False) -> dict[int, AddedToken]:
    entries, tokens = Fields(settings.path, settings.get("added_tokens_decoder", dict, {})), {}
    for index in entries.values:
        if not (index.isdecimal() and len(index) < 10):
            raise settings.invalid("added_tokens_decoder", "keyed by token ids")
        entry = entries.section(index)
        flags = {flag: entry.get(flag, bool, False) for flag in _MATCHING}
        flags["special"] = entry.get("special", bool, special)
        flags["normalized"] = entry.get("normalized", bool, not flags["special"])
        tokens[int(index)] = AddedToken(entry.get("content", str), **flags)
    return tokens


def _add_listed(
    tokenizer: Tokenizer, source: Path, listed: dict[int, AddedToken], vocab_size: int
) -> None:
    """The library takes no id: it gives the next free one, so a gap has to be filled."""
    size, tokens = _size(tokenizer), []
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for index, token in sorted(listed.items()):
        if source.name == "added_tokens.json" and token.content in known:
            continue  # it has no flags to put in place of tokenizer.json's
        if tokenizer.token_to_id(token.content) is None:
            if not size <= index < vocab_size:
                other = tokenizer.id_to_token(index)
                cause = (
                    f"tokenizer.json gives it to {other!r}" if other else "the model has no such id"
                )
                raise UserError(
                    f"{source} gives {token.content!r} the id {index}, but {cause}. {MEND}"
                )
            tokens += [AddedToken(_reserved(gap), special=True) for gap in range(size, index)]
            size = index + 1
        tokens.append(token)
    tokenizer.add_tokens(tokens)


def _add_special(
    tokenizer: Tokenizer, texts: Iterable[str], named: Collection[str], vocab_size: int
) -> None:
    """One that the model has no row for, such as many a pad token, stays text."""
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    room = vocab_size - _size(tokenizer)
    for text in texts:
        if token := added.get(text):
            if text in named and not token.special:
                tokenizer.add_special_tokens([token])
        elif tokenizer.token_to_id(text) is not None or (room := room - 1) >= 0:
            tokenizer.add_special_tokens([text])


def _unnamed_tokens(file: Fields) -> list[str]:
    lists = {key: tokens for key in _UNNAMED if isinstance(tokens := file.values.get(key), list)}
    return [_text(file.path, key, token) for key, tokens in lists.items() for token in tokens]


def _text(path: Path, key: str, token: object) -> str:
    """Older files spell a token as an object."""
    return Fields(path, {key: token.get("content") if isinstance(token, dict) else token}).get(
        key, str
    )


def _size(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values(), default=-1) + 1


def _reserved(index: int) -> str:
    return f"<|reserved_token_{index}|>"


def _kimi(path: Path, settings: Fields) -> str:
    ids = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (parts := line.split()):
            continue
        try:
            encoded, rank = parts
            token, index = base64.b64decode(encoded, validate=True), int(rank)
        except ValueError:
            raise UserError(
                f"{path}: line {number} is not a token in base64 and its rank. {MEND}"
            ) from None
        ids[token.decode("latin-1").translate(BYTE_CHARACTERS)] = index
    listed, added = _decoder_tokens(settings, special=True), {}
    for index in range(len(ids), len(ids) + _TIKTOKEN_RESERVED):
        entry = listed.get(index) or AddedToken(_reserved(index), special=True)
        ids[entry.content], added[entry.content] = index, entry.special
    return build_tokenizer(ids, None, added, "kimi-k2")
