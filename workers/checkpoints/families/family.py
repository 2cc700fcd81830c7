"""What a family defines, and the settings that all of them spell alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from moeray.workers.checkpoints.families.feed_forward import FeedForward
from moeray.workers.checkpoints.families.rope import rope_from_gguf
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.spec import MixerSpec, ModelSpec

Tensors: TypeAlias = Mapping[str, StoredTensor]
_MOST_LAYERS = 4096  # a header can claim any number


@dataclass(frozen=True)
class Design:
    """A model's spec, and what else decides the shapes of its tensors."""

    spec: ModelSpec
    tied_head: bool
    feed_forward: FeedForward
    mtp_mixer: MixerSpec | None = None  # if it is not like the first layer's
    mtp_spares: Sequence[str] = ()  # tensors of the MTP layer that it does without


def as_saved(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    return config, dict(saved)


@dataclass(frozen=True)
class Family:
    """GGUF's keys are translated to those of config.json, so one function reads both formats."""

    model_types: tuple[str, ...]
    gguf_architectures: tuple[str, ...]
    design: Callable[[Fields], Design]
    config_from_gguf: Callable[[Fields, Tensors], dict[str, Any]]
    # In either format: its own names for tensors that `Checkpoint` lists, without their layer.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    # For safetensors, under their saved names: what else GGUF's converter does.
    convert: Callable[[Fields, Tensors], tuple[Fields, dict[str, StoredTensor]]] = as_saved
    # For safetensors: adds the settings that follow from the folder's other small files.
    complete: Callable[[Fields], Fields] = lambda config: config
    # Tensors that an mtp-*.gguf has outside its layer, and their names within it.
    mtp_file_names: Mapping[str, str] = field(default_factory=dict)


def assemble(
    config: Fields,
    mixers: Sequence[MixerSpec],
    feed_forward: FeedForward,
    **scales: Any,
) -> Design:
    config.require("hidden_act", "silu")
    config.require("mlp_bias", False)
    if config.get("use_sliding_window", bool, True):
        config.require("sliding_window")
    spec = ModelSpec(
        architecture=config.get("model_type", str),
        vocab_size=config.positive("vocab_size"),
        hidden=config.positive("hidden_size"),
        mixers=tuple(mixers),
        dense_layers=feed_forward.dense_layers,
        max_context=config.positive("max_position_embeddings"),
        norm_eps=norm_eps(config),
        routing=feed_forward.routing,
        activation=feed_forward.activation,
        **scales,
    )
    if spec.routing.active > spec.routing.experts:
        raise config.invalid("num_experts_per_tok", f"at most {spec.routing.experts}")
    return Design(spec, config.get("tie_word_embeddings", bool, False), feed_forward)


def layer_count(config: Fields) -> int:
    if (layers := config.positive("num_hidden_layers")) > _MOST_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
    return layers


def every_layer(config: Fields, mixer: MixerSpec) -> list[MixerSpec]:
    return [mixer] * layer_count(config)


def norm_eps(config: Fields) -> float:
    if (eps := config.get("rms_norm_eps", float, 1e-6)) < 0:
        raise config.invalid("rms_norm_eps", "zero or more")
    return eps


def common_config(keys: Fields) -> dict[str, Any]:
    keys.require("attention.causal", True)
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
        "rope_parameters": rope_from_gguf(keys.under("rope")),
    }
