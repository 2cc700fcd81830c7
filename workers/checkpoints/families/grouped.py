"""The settings of grouped-query attention."""

from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families.family import common_config, norm_eps
from moeray.workers.checkpoints.families.rope import read_rope
from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.mixers.grouped import GroupedSpec, HeadNorm


def grouped(
    config: Fields, *, bias: bool = False, norm: HeadNorm = None, partial_rope: bool = False
) -> GroupedSpec:
    if not bias:
        config.require("attention_bias", False)
    heads = config.positive("num_attention_heads")
    kv_heads = config.positive("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of {heads}")
    dims = config.positive("head_dim", config.positive("hidden_size") // heads)
    rope, _ = read_rope(config, dims, config.get("rope_interleave", bool, False), partial_rope)
    attention = GroupedSpec(heads, kv_heads, dims, dims**-0.5, rope, bias)
    return replace(attention, norm=norm, norm_eps=norm_eps(config)) if norm else attention


def grouped_from_gguf(keys: Fields) -> dict[str, Any]:
    """With the settings that every family has."""
    config = common_config(keys)
    heads = config["num_attention_heads"]
    dims = keys.positive("attention.key_length", config["hidden_size"] // heads)
    return config | {
        "head_dim": dims,
        "num_key_value_heads": keys.positive("attention.head_count_kv", heads),
        "partial_rotary_factor": keys.positive("rope.dimension_count", dims) / dims,
    }
