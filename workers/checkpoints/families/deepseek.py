"""DeepSeek V2, V3 and R1, and the models built like them: Kimi K2 and GLM-4.7-Flash."""

from typing import Any

from moeray.workers.checkpoints.families import kimi
from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    common_config,
    every_layer,
    norm_eps,
)
from moeray.workers.checkpoints.families.feed_forward import (
    shared_and_routed,
    shared_and_routed_from_gguf,
)
from moeray.workers.checkpoints.families.rope import read_rope
from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.mixers.latent import LatentSpec
from moeray.workers.spec import Rope

_V3_DEFAULTS = {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
# What transformers takes for a key that config.json leaves out, where no tensor's shape shows it.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False},
    "deepseek_v3": _V3_DEFAULTS,
    "deepseek_v32": _V3_DEFAULTS,
    "glm4_moe_lite": {"routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5},
    "glm_moe_dsa": {"routed_scaling_factor": 2.5, "rms_norm_eps": 1e-5},
}
# What older GGUFs leave out, by the number of experts and of heads in the published models.
_OMITTED_GROUPS = {(160, 128): (8, 3), (256, 128): (8, 4)}  # V2 and V2.5; V3 and R1
_MSCALE_KEY = "rope.scaling.yarn_log_multiplier"


def design(config: Fields) -> Design:
    config = with_defaults(config)
    return assemble(config, every_layer(config, latent(config)), shared_and_routed(config))


def with_defaults(config: Fields) -> Fields:
    return config.with_defaults(**_DEFAULTS.get(config.get("model_type", str), {}))


def latent(config: Fields) -> LatentSpec:
    dims, adjacent = config.positive("qk_rope_head_dim"), config.get("rope_interleave", bool, True)
    return latent_with(config, *read_rope(config, dims, adjacent))


def latent_with(config: Fields, rope: Rope, gain: float = 1.0) -> LatentSpec:
    config.require("attention_bias", False)
    nope_dims = config.positive("qk_nope_head_dim")
    return LatentSpec(
        heads=config.positive("num_attention_heads"),
        query_rank=config.count("q_lora_rank"),
        kv_rank=config.positive("kv_lora_rank"),
        nope_dims=nope_dims,
        value_dims=config.positive("v_head_dim"),
        scale=gain / (nope_dims + rope.dims) ** 0.5,
        rope=rope,
        norm_eps=float(f"{norm_eps(config):.6g}"),  # a GGUF's 1e-6 must not change the cache key
    )


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    config = common_config(keys)
    shape = keys.positive("expert_count"), config["num_attention_heads"]
    rope = config["rope_parameters"]
    if rope.get("rope_type") == "yarn" and "beta_fast" not in rope:
        metadata = Fields(keys.path, keys.values)
        rope["beta_fast"] = kimi.beta_fast(metadata, shape, config["rms_norm_eps"])
    if (tenth := keys.get(_MSCALE_KEY, float, 0.0)) > 0.5:
        raise keys.invalid(_MSCALE_KEY, "a tenth of mscale_all_dim")
    rope["mscale"] = rope["mscale_all_dim"] = 10 * tenth

    biased = any(name.endswith("exp_probs_b") for name in tensors)
    # Where both exist, the lengths without this suffix are those of the absorbed form.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    rope_dims = keys.positive("rope.dimension_count")
    return {
        **config,
        **shared_and_routed_from_gguf(keys, biased, *_OMITTED_GROUPS.get(shape, ())),
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0),
        "kv_lora_rank": keys.positive("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dims,
        "qk_nope_head_dim": keys.positive(f"attention.key_length{suffix}") - rope_dims,
        "v_head_dim": keys.positive(f"attention.value_length{suffix}"),
    }


DEEPSEEK = Family(
    model_types=("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"),
    gguf_architectures=("deepseek2",),
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    },
)
