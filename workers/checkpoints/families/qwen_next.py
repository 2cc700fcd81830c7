"""Qwen3-Next, Qwen3.5 and 3.6: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    layer_count,
    norm_eps,
)
from moeray.workers.checkpoints.families.feed_forward import (
    FeedForward,
    dense,
    routed,
    routed_from_gguf,
)
from moeray.workers.checkpoints.families.grouped import grouped, grouped_from_gguf
from moeray.workers.checkpoints.families.qwen import assemble_qwen
from moeray.workers.checkpoints.families.rope import read_sections
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.models.mixers.delta_net import DeltaNetSpec
from moeray.workers.models.mixers.grouped import GroupedSpec
from moeray.workers.spec import MixerSpec

RECURRENT = "linear_attention"
ATTENDING = [f"{kind}_attention" for kind in ("full", "indexed", "deepseek_sparse", "qwen_sparse")]


def design(config: Fields, experts: bool) -> Design:
    full = attention(config)
    feed_forward = shared_and_gated(config) if experts else dense(config)
    found = assemble_qwen(config, mixers(config, full), full.rope, feed_forward)
    return replace(found, mtp_mixer=full)


def attention(config: Fields) -> GroupedSpec:
    config.require("attn_output_gate", True)
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    full = grouped(config, norm="each", partial_rope=True)
    return replace(full, gated=True, rope=replace(full.rope, sections=read_sections(config)))


def mixers(config: Fields, full: MixerSpec) -> Sequence[MixerSpec]:
    dims, keys = config.positive("linear_key_head_dim"), config.positive("linear_num_key_heads")
    config.require("linear_value_head_dim", dims)
    config.require("output_gate_type", "silu", "swish", "sigmoid")
    if (values := config.positive("linear_num_value_heads")) % keys:
        raise config.invalid("linear_num_value_heads", f"a multiple of {keys}")
    recurrent = DeltaNetSpec(
        keys,
        values,
        dims,
        taps=config.positive("linear_conv_kernel_dim", 4),
        norm_eps=norm_eps(config),
        silu_gate=config.get("output_gate_type", str, "silu") != "sigmoid",
        tiled=config.get("value_heads_tiled", bool, False),
    )
    return interleave(config, recurrent, full)


def interleave(config: Fields, recurrent: MixerSpec, full: MixerSpec) -> Sequence[MixerSpec]:
    layers, period = layer_count(config), config.positive("full_attention_interval", 4)
    usual = [RECURRENT if (layer + 1) % period else ATTENDING[0] for layer in range(layers)]
    kinds = config.get("layer_types", list, usual)[:layers]
    if len(kinds) < layers or any(kind not in (RECURRENT, *ATTENDING) for kind in kinds):
        raise config.invalid("layer_types", "linear or full attention, for each layer")
    if all(kind == RECURRENT for kind in kinds):
        raise config.invalid("layer_types", "full attention, for at least one layer")
    return [recurrent if kind == RECURRENT else full for kind in kinds]


def shared_and_gated(config: Fields) -> FeedForward:
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    normalize = config.get("norm_topk_prob", bool, True)
    experts = routed(config, "moe_intermediate_size", "softmax", normalize)
    width = config.positive("shared_expert_intermediate_size")
    return replace(experts, shared_width=width, shared_gate=True)


def convert(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    """Every norm but the delta nets' is saved as its distance from one."""

    def converted(name: str, tensor: StoredTensor) -> StoredTensor:
        if name.endswith("A_log"):
            return replace(tensor, conversion="minus exp")
        module = name.removesuffix(".weight").rpartition(".")[2]
        if "norm" in module and not name.endswith("linear_attn.norm.weight"):
            return replace(tensor, conversion="plus one")
        return tensor

    return config, {name: converted(name, tensor) for name, tensor in saved.items()}


def config_from_gguf(keys: Fields, tensors: Tensors, tiled: bool = True) -> dict[str, Any]:
    """The converter puts the value heads in another order, but for Qwen3-Next."""
    ssm, heads = keys.under("ssm"), keys.positive("ssm.time_step_rank")
    experts = keys.count("expert_count")
    config = grouped_from_gguf(keys.with_defaults(feed_forward_length=1) if experts else keys) | {
        "linear_conv_kernel_dim": ssm.positive("conv_kernel"),
        "linear_key_head_dim": ssm.positive("state_size"),
        "linear_value_head_dim": ssm.positive("inner_size") // heads,
        "linear_num_key_heads": ssm.positive("group_count"),
        "linear_num_value_heads": heads,
        "value_heads_tiled": tiled,
        "full_attention_interval": keys.positive("full_attention_interval", 4),
    }
    if recurrent := keys.get("attention.recurrent_layers", list, []):
        config["layer_types"] = [RECURRENT if each else ATTENDING[0] for each in recurrent]
    if experts:
        config |= routed_from_gguf(keys)
        config["moe_intermediate_size"] = keys.positive("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = keys.positive(
            "expert_shared_feed_forward_length"
        )
    return config


TENSOR_NAMES = {
    "post_attention_norm": "ffn_norm",
    "ffn_gate_inp_shexp": "ffn_shared_gate",
    "ssm_dt": "ssm_dt.bias",  # in the first files
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_shared_gate",
    # Under `mtp.`:
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
_family = partial(Family, tensor_names=TENSOR_NAMES, convert=convert)
QWEN3_NEXT = _family(
    ("qwen3_next",),
    ("qwen3next",),
    partial(design, experts=True),
    partial(config_from_gguf, tiled=False),
)
QWEN3_5_MOE = _family(
    ("qwen3_5_moe_text",), ("qwen35moe",), partial(design, experts=True), config_from_gguf
)
QWEN3_5 = _family(("qwen3_5_text",), ("qwen35",), partial(design, experts=False), config_from_gguf)
