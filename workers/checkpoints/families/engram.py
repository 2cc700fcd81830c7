"""Engram, the n-gram tables of DeepSeek V4.1.

A GGUF holds the constants of their hash. For safetensors they follow from the settings and the
tokenizer.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer, normalizers

from moeray.workers.checkpoints.families.family import Tensors, layer_count
from moeray.workers.checkpoints.files import Fields, unsupported
from moeray.workers.checkpoints.folder_tokenizer import read_tokenizer
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.spec import NgramTable

TENSOR_NAMES = {
    **dict.fromkeys(("engram.wkv", "engram_kv"), "ple_key_value"),
    **dict.fromkeys(("engram.k_weight", "engram_gate"), "ple_norm_key"),
    "engram.q_weight": "ple_norm_query",
}
# Our names for the constants, and GGUF's.
_CONSTANTS = {
    "engram_multipliers": "ple.layer_multipliers",
    "engram_head_starts": "ple.head_offsets",
    "engram_head_rows": "ple.head_vocab_sizes",
    "engram_token_map": "engram.token_map",
}
_TABLE = re.compile(r"layers\.(\d+)\.engram\.embed\.")
_SEED_STEP = 10007  # times the layer
_MOST_HEADS, _MOST_ROWS = 1024, 1 << 31  # settings can claim any number
_PLAIN = normalizers.Sequence([normalizers.NFKD(), normalizers.StripAccents()])
_BLANKS = re.compile(r"[ \t\r\n]+")


def tables(config: Fields) -> tuple[NgramTable, ...]:
    layers = _layers(config)
    if not layers:
        return ()
    lists = [config.get(name, list) for name in _CONSTANTS]
    multipliers, starts, rows, token_map = lists
    longest, heads = len(multipliers) // len(layers), len(rows) // len(layers)
    if not (
        all(type(n) is int and 0 <= n < 2**63 for n in itertools.chain(*lists))
        and longest > 1
        and 0 < len(starts) == len(rows) == heads * len(layers)
        and heads % (longest - 1) == 0
        and len(token_map) == config.positive("vocab_size") > max(token_map)
        and max(token_map) * max(multipliers) < 2**63
    ):
        raise unsupported(config.path, "an n-gram hash whose constants do not go together")
    if (padding := config.count("engram_pad_token_id")) >= len(token_map):
        raise config.invalid("engram_pad_token_id", "a token")
    return tuple(
        NgramTable(
            layer,
            tuple(multipliers[at * longest : (at + 1) * longest]),
            tuple(starts[at * heads : (at + 1) * heads]),
            tuple(rows[at * heads : (at + 1) * heads]),
            config.positive("engram_head_dim"),
            taps=0,
            end_token=padding,
            restarts=False,
            token_map=np.array(token_map, np.int32).tobytes(),
        )
        for at, layer in enumerate(layers)
    )


def _layers(config: Fields) -> list[int]:
    layers = config.get("engram_layer_ids", list, [])
    if layers != [layer for layer in range(layer_count(config)) if layer in layers]:
        raise config.invalid("engram_layer_ids", "some of the layers, in order")
    return [int(layer) for layer in layers]


def convert(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    """The layers' tables become shards of one."""
    shards = {str(layer): at for at, layer in enumerate(_layers(config))}

    def shard(match: re.Match[str]) -> str:
        return f"per_layer_token_embd.{shards[match[1]]}." if match[1] in shards else match[0]

    return config, {_TABLE.sub(shard, name): tensor for name, tensor in saved.items()}


def complete(config: Fields) -> Fields:
    return Fields(config.path, config.values | _constants(config)) if _layers(config) else config


def _constants(config: Fields) -> dict[str, list[int]]:
    layers, longest = _layers(config), config.positive("engram_max_ngram_size")
    heads = (longest - 1) * config.positive("engram_n_heads")
    if not 0 < heads <= _MOST_HEADS or config.positive("engram_vocab_size") > _MOST_ROWS:
        raise unsupported(config.path, "n-gram tables of this size")
    primes = _primes_from(config.positive("engram_vocab_size"))
    rows = [*itertools.islice(primes, len(layers) * heads)]
    sizes = [sum(rows[at : at + heads]) for at in range(0, len(rows), heads)]
    if config.get("engram_num_embeddings", list) != sizes:
        raise config.invalid("engram_num_embeddings", f"the sums of the heads' primes, {sizes}")

    settings = Fields.optional(config.path.with_name("tokenizer_config.json"))
    older = Fields.optional(config.path.with_name("special_tokens_map.json"))
    token_map = _token_map(read_tokenizer(settings, older, config.positive("vocab_size")))
    if config.positive("engram_compressed_vocab_size") != (folded := max(token_map) + 1):
        raise config.invalid("engram_compressed_vocab_size", f"the tokenizer's {folded}")
    bound = (2**63 - 1) // folded // 2  # so that no product overflows
    halves = [np.random.default_rng(_SEED_STEP * at).integers(0, bound, longest) for at in layers]
    multipliers = (2 * np.concatenate(halves) + 1).tolist()
    starts = [0, *itertools.accumulate(rows[:-1])]
    return dict(zip(_CONSTANTS, (multipliers, starts, rows, token_map), strict=True))


def _primes_from(first: int) -> Iterator[int]:
    numbers = itertools.count(max(first, 2))
    return (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _token_map(tokenizer: Tokenizer) -> list[int]:
    """Tokens that differ only in case, accents and spacing share an id."""
    ids = range(tokenizer.get_vocab_size())
    texts = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
    lower, trim = normalizers.Lowercase().normalize_str, normalizers.Strip().normalize_str

    def folded(token: int, text: str) -> str:
        if "\N{REPLACEMENT CHARACTER}" in text:  # part of a character
            return str(tokenizer.id_to_token(token))
        plain = _BLANKS.sub(" ", lower(_PLAIN.normalize_str(text)))
        return plain if plain == " " else trim(plain) or text

    known: dict[str, int] = {}
    return [known.setdefault(folded(*each), len(known)) for each in enumerate(texts)]


def config_from_gguf(keys: Fields) -> dict[str, Any]:
    if not (layers := keys.get("ple.layers", list, [])):
        return {}
    return {name: keys.get(key, list) for name, key in _CONSTANTS.items()} | {
        "engram_layer_ids": layers,
        "engram_head_dim": keys.positive("embedding_length_per_layer_input"),
        "engram_pad_token_id": keys.get("engram.pad_token_id", int),
    }
