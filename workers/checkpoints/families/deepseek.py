"""DeepSeek V2, V3 and R1, and the models built like them: Kimi K2 and GLM-4.7-Flash."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families.family import Design, Family, common_config, common_spec
from moeray.workers.checkpoints.families.rope import read_rope
from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.spec import LatentAttention, Routing

# What older GGUFs leave out, by the number of experts and of heads in the published models.
_OMITTED_GROUPS = {(160, 128): (8, 3), (256, 128): (8, 4)}  # V2 and V2.5; V3 and R1
_OMITTED_BETA_FAST = {(384, 64): 1.0}  # K2
_MSCALE_KEY = "rope.scaling.yarn_log_multiplier"


def design(config: Fields) -> Design:
    config.require("moe_layer_freq", 1)
    nope_dims, rope_dims = config.positive("qk_nope_head_dim"), config.positive("qk_rope_head_dim")
    rope, gain = read_rope(config, rope_dims, config.get("rope_interleave", bool, True))
    attention = LatentAttention(
        heads=config.positive("num_attention_heads"),
        query_rank=config.count("q_lora_rank"),
        kv_rank=config.positive("kv_lora_rank"),
        nope_dims=nope_dims,
        rope_dims=rope_dims,
        value_dims=config.positive("v_head_dim"),
        scale=gain / (nope_dims + rope_dims) ** 0.5,
    )
    spec = common_spec(
        config,
        dense_layers=_dense_layers(config),
        attention=attention,
        rope=rope,
        routing=_routing(config),
    )
    width = config.positive("moe_intermediate_size")
    return Design(
        spec,
        tied_head=config.get("tie_word_embeddings", bool, False),
        expert_width=width,
        shared_width=width * config.count("n_shared_experts"),
        dense_width=config.positive("intermediate_size"),
    )


def _dense_layers(config: Fields) -> int:
    if "mlp_layer_types" in config:  # any other order shows as a missing tensor
        return config.get("mlp_layer_types", list).count("dense")
    return config.count("first_k_dense_replace")


def _routing(config: Fields) -> Routing:
    v2 = config.get("model_type", str) == "deepseek_v2"
    config.require("scoring_func", "softmax", "sigmoid")
    config.require("topk_method", "greedy", "group_limited_greedy", "noaux_tc")
    scoring = config.get("scoring_func", str, "softmax" if v2 else "sigmoid")
    method = config.get("topk_method", str, "greedy" if v2 else "noaux_tc")
    routing = Routing(
        experts=config.positive("n_routed_experts"),
        active=config.positive("num_experts_per_tok"),
        scoring="softmax" if scoring == "softmax" else "sigmoid",
        normalize=config.get("norm_topk_prob", bool, not v2),
        scale=config.get("routed_scaling_factor", float, 1.0),
    )
    groups = config.get("n_group", int, 1)
    if method == "greedy" or groups <= 1 or routing.active >= routing.experts:
        return routing
    kept, best = config.positive("topk_group"), 2 if method == "noaux_tc" else 1
    size, extra = divmod(routing.experts, groups)
    if extra or size < best:
        raise config.invalid("n_group", f"a divisor of {routing.experts}, {best} or more to each")
    if kept > groups or kept * size < routing.active:
        raise config.invalid("topk_group", f"enough of {groups} groups for the active experts")
    return replace(routing, groups=groups, kept_groups=kept, group_best=best)


def config_from_gguf(keys: Fields, tensors: Collection[str]) -> dict[str, Any]:
    config = common_config(keys)
    shape = keys.positive("expert_count"), config["num_attention_heads"]
    groups, kept = _OMITTED_GROUPS.get(shape, (1, 1))
    rope = config["rope_parameters"]
    rope.setdefault("beta_fast", _OMITTED_BETA_FAST.get(shape))
    if (tenth := keys.get(_MSCALE_KEY, float, 0.0)) > 0.5:
        raise keys.invalid(_MSCALE_KEY, "a tenth of mscale_all_dim")
    rope["mscale"] = rope["mscale_all_dim"] = 10 * tenth

    keys.require("expert_gating_func", 0, 1, 2)
    # The converter names no gating unless config.json does. Only sigmoid routers have a bias.
    gating = keys.get("expert_gating_func", int, 0)
    sigmoid = gating == 2 if gating else any(name.endswith("exp_probs_b") for name in tensors)
    # Where both exist, the lengths without this suffix are those of the absorbed form.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    rope_dims = keys.positive("rope.dimension_count")
    return config | {
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0),
        "kv_lora_rank": keys.positive("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dims,
        "qk_nope_head_dim": keys.positive(f"attention.key_length{suffix}") - rope_dims,
        "v_head_dim": keys.positive(f"attention.value_length{suffix}"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "moe_intermediate_size": keys.positive("expert_feed_forward_length"),
        "n_routed_experts": keys.positive("expert_count"),
        "n_shared_experts": keys.get("expert_shared_count", int, 0),
        "scoring_func": "sigmoid" if sigmoid else "softmax",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy",
        "n_group": keys.get("expert_group_count", int, groups),
        "topk_group": keys.get("expert_group_used_count", int, kept),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 1.0),
    }


DEEPSEEK = Family(
    model_types=("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"),
    gguf_architecture="deepseek2",
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "mlp.gate": "ffn_gate_inp",
        "mlp.gate.e_score_correction_bias": "exp_probs_b",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
        "mlp.experts.down_proj": "ffn_down_exps",
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        **{f"mlp.shared_experts.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")},
    },
)
