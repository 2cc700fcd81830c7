"""Qwen3.8-Flash-Next: Qwen3.5, with residual streams, sparse attention and an n-gram table."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from moeray.workers.checkpoints.families import qwen_next
from moeray.workers.checkpoints.families.family import Design, Family, Tensors, layer_count
from moeray.workers.checkpoints.families.qwen import assemble_qwen
from moeray.workers.checkpoints.files import Fields, unsupported
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError
from moeray.workers.models.mixers.pooled import PooledIndexerSpec, PooledSpec
from moeray.workers.spec import NgramTable, Streams

_MOST_STREAMS = 64
_USUAL_GROUP = 4
# The hash's constants, which safetensors have as tensors: their names there, and in GGUF's header.
_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_MOST_CONSTANTS = 1024
_IN_TABLE = re.compile(r".*\.ple_embedding\.(?:ngram_embedding\.(?:shard_(\d+)\.)?)?(\w+)")
_INDEXER = [f"indexer.{n}" for n in ("qk_proj", "q_proj", "k_proj", "q_norm", "k_norm")]


def design(config: Fields) -> Design:
    dense = qwen_next.attention(config)
    full = PooledSpec(**vars(dense), indexer=_indexer(config, dense.rope.dims))
    streams = Streams(config.positive("hc_count", 4), config.positive("hc_lowrank", 320))
    if not 1 < streams.count <= _MOST_STREAMS:
        raise config.invalid("hc_count", f"from 2 to {_MOST_STREAMS}")
    mixers, experts = qwen_next.mixers(config, full), qwen_next.shared_and_gated(config)
    found = assemble_qwen(
        config, mixers, full.rope, experts, streams=streams, tables=_tables(config)
    )
    # The MTP layer's rows lie one position late, which would split its groups. It attends to all.
    return replace(found, mtp_mixer=dense, mtp_spares=_INDEXER)


def _indexer(config: Fields, rope_dims: int) -> PooledIndexerSpec:
    config.require("indexer_kv_heads", 1)
    group, dims = config.positive("indexer_compress_ratio"), config.positive("indexer_head_dim")
    top, rest = divmod(config.positive("indexer_budget"), group)
    if rest:
        raise config.invalid("indexer_budget", f"a multiple of {group}")
    if dims < rope_dims:
        raise config.invalid("indexer_head_dim", f"at least the rope's {rope_dims}")
    return PooledIndexerSpec(config.positive("indexer_n_heads"), dims, group, top)


def _tables(config: Fields) -> tuple[NgramTable, ...]:
    if not (layers := config.get("ple_layer_ids", list, [])):
        return ()
    if len(layers) > 1 or layers[0] not in range(1, layer_count(config) + 1):
        raise config.invalid("ple_layer_ids", "one of the layers, counting from 1")
    if not any(name in config for name in _CONSTANTS):  # before a hub model's tensors are here
        return ()
    multipliers, starts, rows = (tuple(config.get(name, list)) for name in _CONSTANTS)
    numbers = all(type(n) is int and 0 <= n < 2**63 for n in (*multipliers, *starts, *rows))
    lengths = len(multipliers) - 1
    if not (numbers and lengths > 0 and 0 < len(starts) == len(rows) and len(rows) % lengths == 0):
        raise unsupported(config.path, "an n-gram hash whose constants do not go together")
    end = config.values.get("eos_token_id")
    if type(end := end[0] if end and isinstance(end, list) else end) is not int or end < 0:
        raise config.invalid("eos_token_id", "the token after which n-grams start again")
    dims = config.positive("ple_embed_dim", config.positive("hidden_size")) // len(rows)
    taps = config.positive("ple_conv_kernel_size", 4)
    return (NgramTable(int(layers[0]) - 1, multipliers, starts, rows, dims, taps, end),)


def convert(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    """The hash's constants become settings. An FP8 table's shards share one scale."""
    config, tensors = qwen_next.convert(config, saved)
    constants, shards, scale = {}, [], None
    for match in filter(None, map(_IN_TABLE.fullmatch, saved)):
        tensor, (shard, part) = tensors.pop(match[0]), match.groups()
        if part == "weight":
            shards.append(name := "per_layer_token_embd" + (f".{shard}" if shard else ""))
            tensors[f"{name}.weight"] = tensor
        elif part == "weight_scale" and not shard:
            scale = tensor
        elif part in _CONSTANTS and tensor.format == "I64" and tensor.nbytes <= 8 * _MOST_CONSTANTS:
            constants[part] = tensor.raw().view(np.int64).ravel().tolist()
        else:
            raise unsupported(tensor.path, f"the tensor {match[0]}")
    missing = [name for name in _CONSTANTS if name not in constants]
    if missing and config.get("ple_layer_ids", list, []):
        raise UserError(
            f"{config.path.parent} lacks the n-gram table's tensor {missing[0]}. "
            "Download the model again."
        )
    tensors |= {f"{name}.weight_scale": scale for name in shards if scale}
    return Fields(config.path, config.values | constants), tensors


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    indexer = keys.under("attention.indexer")
    groups = [size for size in keys.get("attention.compress_ratios", list, []) if size]
    config = qwen_next.config_from_gguf(keys, tensors) | {
        "output_gate_type": "sigmoid",
        "hc_count": keys.positive("hyper_connection.count"),
        "hc_lowrank": keys.positive("hyper_connection.low_rank"),
        "indexer_n_heads": indexer.positive("head_count"),
        "indexer_head_dim": indexer.positive("key_length"),
        "indexer_budget": indexer.positive("top_k"),
        "indexer_compress_ratio": groups[0] if groups else _USUAL_GROUP,
    }
    if not (layers := keys.get("ple.layers", list, [])):
        return config
    constants = {name: keys.get(key, list) for name, key in _CONSTANTS.items()}
    heads = len(constants["ngram_heads_offsets"])
    return (
        config
        | constants
        | {
            "ple_layer_ids": [layer + 1 if type(layer) is int else layer for layer in layers],
            "ple_embed_dim": heads * keys.positive("embedding_length_per_layer_input"),
            "ple_conv_kernel_size": keys.positive("ple.conv_kernel"),
            "eos_token_id": keys.get("ple.eos_token_id", int),
        }
    )


_GATES = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_READERS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "model.hyper_connection_mixer": "output_hc",
    "hyper_connection_mixer": "nextn.hc_head",  # under `mtp.`
}
_TENSOR_NAMES = {
    **qwen_next.TENSOR_NAMES,
    **{f"{a}.{b}": f"{c}_{d}" for a, c in _READERS.items() for b, d in _GATES.items()},
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "fc_embedding": "nextn.e_proj",
    "fc_hidden": "nextn.h_proj",
}
FLASH_NEXT = Family(
    ("qwen4_exp_text",), ("qwen4exp",), design, config_from_gguf, _TENSOR_NAMES, convert
)
