"""What a family defines, and the settings that all of them spell alike."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from moeray.workers.checkpoints.families.rope import rope_from_gguf
from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.spec import ModelSpec


@dataclass(frozen=True)
class Design:
    """A model's spec, and what else decides the shapes of its tensors."""

    spec: ModelSpec
    tied_head: bool
    expert_width: int
    shared_width: int = 0
    dense_width: int = 0


@dataclass(frozen=True)
class Family:
    """GGUF's keys are translated to those of config.json, so one function reads both formats."""

    model_types: tuple[str, ...]
    gguf_architecture: str
    design: Callable[[Fields], Design]
    config_from_gguf: Callable[[Fields, Collection[str]], dict[str, Any]]  # keys, tensor names
    tensor_names: Mapping[str, str]  # within a layer: transformers' name to GGUF's


def common_spec(config: Fields, **particular: Any) -> ModelSpec:
    config.require("hidden_act", "silu")
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    config.require("sliding_window")
    spec = ModelSpec(
        architecture=config.get("model_type", str),
        vocab_size=config.positive("vocab_size"),
        hidden=config.positive("hidden_size"),
        layers=config.positive("num_hidden_layers"),
        max_context=config.positive("max_position_embeddings"),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        **particular,
    )
    if spec.norm_eps < 0:
        raise config.invalid("rms_norm_eps", "zero or more")
    if spec.routing.active > spec.routing.experts:
        raise config.invalid("num_experts_per_tok", f"at most {spec.routing.experts}")
    return spec


def common_config(keys: Fields) -> dict[str, Any]:
    keys.require("attention.sliding_window", 0)
    keys.require("attention.temperature_scale", 0)
    drafts = keys.count("nextn_predict_layers")
    return {
        "hidden_size": keys.positive("embedding_length"),
        "intermediate_size": keys.positive("feed_forward_length"),
        "num_hidden_layers": keys.positive("block_count") - drafts,
        "max_position_embeddings": keys.positive("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "num_attention_heads": keys.positive("attention.head_count"),
        "num_experts_per_tok": keys.positive("expert_used_count"),
        "rope_parameters": rope_from_gguf(keys.under("rope")),
    }
