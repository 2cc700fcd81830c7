"""Qwen2 and 2.5, Qwen3 and Qwen3-MoE."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    every_layer,
)
from moeray.workers.checkpoints.families.feed_forward import (
    FeedForward,
    dense,
    routed,
    routed_from_gguf,
)
from moeray.workers.checkpoints.families.grouped import grouped, grouped_from_gguf
from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.mixers.grouped import GroupedSpec
from moeray.workers.spec import MixerSpec, Rope


def qwen2(config: Fields) -> Design:
    return _assemble(config, grouped(config, bias=True), dense(config))


def qwen3(config: Fields) -> Design:
    config = config.with_defaults(head_dim=128)
    return _assemble(config, grouped(config, norm="each"), dense(config))


def qwen3_moe(config: Fields) -> Design:
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    normalize = config.get("norm_topk_prob", bool, False)
    experts = routed(config, "moe_intermediate_size", "softmax", normalize)
    return _assemble(config, grouped(config, norm="each"), experts)


def _assemble(config: Fields, attention: GroupedSpec, feed_forward: FeedForward) -> Design:
    return assemble_qwen(config, every_layer(config, attention), attention.rope, feed_forward)


def assemble_qwen(
    config: Fields, mixers: Sequence[MixerSpec], rope: Rope, feed_forward: FeedForward, **more: Any
) -> Design:
    config = config.with_defaults(use_sliding_window=False)
    config.require("use_sliding_window", False)
    config.require("dual_chunk_attention_config")
    design = assemble(config, mixers, feed_forward, **more)
    # Users add YaRN to these files for a longer context, and leave the old limit in them.
    yarn = rope.yarn
    stretched = min(yarn.factor * yarn.original_context, 2**31) if yarn else 0
    spec = replace(design.spec, max_context=max(design.spec.max_context, int(stretched)))
    return replace(design, spec=spec)


def dense_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    return grouped_from_gguf(keys)


def moe_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    return {
        **grouped_from_gguf(keys),
        **routed_from_gguf(keys),
        "moe_intermediate_size": keys.positive("expert_feed_forward_length"),
        "norm_topk_prob": True,  # no key says so, but every published model has it
    }


QWEN2 = Family(("qwen2",), ("qwen2",), qwen2, dense_from_gguf)
QWEN3 = Family(("qwen3",), ("qwen3",), qwen3, dense_from_gguf)
QWEN3_MOE = Family(("qwen3_moe",), ("qwen3moe",), qwen3_moe, moe_from_gguf)
