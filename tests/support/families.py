"""Small seeded random models of each family, built by transformers."""

import copy

import torch
import transformers

from tests.support.text import make_tokenizer

YARN_CONTEXT = 128
# Chosen so that errors show: a head attends to few tokens, and every part moves the logits.
SCORE_SPREAD = 3.0
LOGIT_SPREAD = 2.0
# As in trained models, an update is smaller than the residual. At 1, rounding alone flips experts.
UPDATE_GAIN = 0.4


def _yarn(theta, mscale, **more):
    return {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": 32.0,
        "original_max_position_embeddings": YARN_CONTEXT,
        "mscale": mscale,
        "mscale_all_dim": mscale,
        **more,
    }


_COMMON = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "max_position_embeddings": 4096,
    "num_attention_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_LATENT = {
    "num_experts_per_tok": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "intermediate_size": 512,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
}
_SPARSE = _LATENT | {
    "q_lora_rank": 128,
    "moe_intermediate_size": 64,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 100,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 256, "rope_theta": 1e6}
_GLM = _GROUPED | {
    "model_type": "glm4_moe",
    "num_attention_heads": 12,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2.5,
}
FAMILIES = {
    "v2": _LATENT
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "moe_intermediate_size": 96,
        "n_shared_experts": 2,
        "topk_method": "greedy",
        "rope_parameters": _yarn(10_000.0, 0.707),
    },
    "v2-grouped": _LATENT
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": 96,
        "moe_intermediate_size": 64,
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 4.0,
        "rope_parameters": _yarn(10_000.0, 0.707),
    },
    "v3": _LATENT
    | {
        "model_type": "deepseek_v3",
        "q_lora_rank": 256,
        "moe_intermediate_size": 512,  # two K-quant blocks, so that experts can be sliced
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "rope_parameters": _yarn(10_000.0, 1.0),
    },
    "k2": _LATENT
    | {
        "model_type": "deepseek_v3",
        "q_lora_rank": 128,
        "moe_intermediate_size": 64,
        "n_routed_experts": 24,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
        "rope_parameters": _yarn(50_000.0, 1.0, beta_fast=1.0, beta_slow=1.0),
    },
    "glm-flash": _LATENT
    | {
        "model_type": "glm4_moe_lite",
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "q_lora_rank": 192,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "moe_intermediate_size": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "v3.2": _SPARSE
    | {
        "model_type": "deepseek_v32",
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": _yarn(10_000.0, 1.0),
    },
    "glm-5": _SPARSE
    | {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "shared"],
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "granite": {
        "model_type": "granitemoe",
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "intermediate_size": 256,
        "tie_word_embeddings": True,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    },
    "glm": _GLM,
    "glm-air": _GLM | {"num_attention_heads": 4, "use_qk_norm": False},
    "minimax": _GROUPED
    | {
        "model_type": "minimax_m2",
        "num_attention_heads": 6,
        "rotary_dim": 64,
        "intermediate_size": 64,
        "num_local_experts": 16,
        "num_experts_per_tok": 4,
        "scoring_func": "sigmoid",
    },
    "qwen3-moe": _GROUPED
    | {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "moe_intermediate_size": 96,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
    "qwen3": _GROUPED
    | {
        "model_type": "qwen3",
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": YARN_CONTEXT,
        },
        "max_position_embeddings": 4 * YARN_CONTEXT,
    },
    "qwen2": _GROUPED | {"model_type": "qwen2", "tie_word_embeddings": True},
    "llama": _GROUPED
    | {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": YARN_CONTEXT,
        },
    },
}
_DELTA_NET = {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,  # so that recurrent layers come before and after attention
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "intermediate_size": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_NARROW_EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
HYBRIDS = {  # those with recurrent layers
    "qwen3-next": _DELTA_NET | _NARROW_EXPERTS | {"model_type": "qwen3_next"},
    "qwen3.5": _DELTA_NET | _NARROW_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3.5-dense": _DELTA_NET | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "flash-next": _DELTA_NET
    | _NARROW_EXPERTS
    | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_lowrank": 64,
        "ple_layer_ids": [2],
        "heads_per_ngram": 2,
        "ple_embed_dim": 4 * 160,
        "ngram_vocab_size_base": 1000,
        "split_ngram_parts": 16,  # so that their order by name is not their order by number
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 96,
        "indexer_compress_ratio": 4,
    },
}
_MIXING = {
    "swiglu_limit": 1.5,  # low enough to bite
    "num_hidden_layers": 4,
    "q_lora_rank": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "index_n_heads": 16,
}
STATEFUL = {  # the others with state in slots. v41.py has one that transformers lacks.
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "intermediate_size": 96,
        "num_local_experts": 16,
        "rope_parameters": _yarn(150_000.0, None, truncate=False),
    },
    "v4": _MIXING
    | {
        "model_type": "deepseek_v4",
        "compress_ratios": [0, 4, 128, 4],
        "num_hash_layers": 1,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_topk": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": YARN_CONTEXT,
        },
    },
    "glm-5.3": _MIXING
    | {
        "model_type": "glm5_next_text",
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense", *["sparse"] * 3],
        "num_key_value_heads": 4,
        "linear_num_heads": 4,
        "intermediate_size": 256,
        "index_kpool": 4,
        "index_topk": 96,
        "pad_token_id": None,
    },
}
_TOWER = {"depth": 1, "num_heads": 1, "hidden_size": 32, "intermediate_size": 32}


def text_config(model):
    return model.config.get_text_config()


def decoder_of(model):
    return getattr(model.model, "language_model", model.model)


def _empty_model(settings) -> transformers.PreTrainedModel:
    if settings["model_type"] != "glm5_next_text":
        config = transformers.AutoConfig.for_model(**settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tower = _TOWER | {"out_hidden_size": 32, "projection_intermediate_size": 32}
    config = transformers.Glm5NextConfig(text_config=settings, vision_config=tower)
    return transformers.Glm5NextForConditionalGeneration(config)


def _stateful_values(family: str, name: str, noise, usual):
    """So that a head's sink takes about half, streams differ, and channels forget at all rates."""
    if name.endswith("sinks"):
        return 8 + 2 * noise
    if name.endswith(("hc.base", "hc_base", "position_bias", "compress_ape")):
        return 1.5 * noise
    if name.endswith(("hc.scale", "hc_scale")):
        return 1 + 0.3 * noise
    if name.endswith("A_log"):
        return 0.2 * noise
    if name.endswith("dt_bias"):
        return 2 * noise - 7
    if name.endswith("proj_bias"):
        return 0.5 * noise
    if family == "gpt-oss" and ".experts." in name:  # transposed, and reaching GGUF's fixed limit
        return noise * noise.shape[1] ** -0.5 * (5 if "gate_up" in name else 1 / 12)
    if family == "v4" and name.endswith("kv_norm.weight"):  # since queries have no such weights
        return usual * SCORE_SPREAD
    return usual * UPDATE_GAIN if "o_b_proj" in name else usual


def random_model(family: str, **changes) -> transformers.PreTrainedModel:
    """A float32 model whose weights are exact in bfloat16, so every float file holds the same."""
    size = {"vocab_size": make_tokenizer().get_vocab_size()}
    settings = _COMMON | size | (FAMILIES | HYBRIDS | STATEFUL)[family] | changes
    model = _empty_model(copy.deepcopy(settings)).eval().requires_grad_(False)
    config = text_config(model)
    attention = next(each for each in decoder_of(model).modules() if hasattr(each, "scaling"))
    dims = getattr(attention, "qk_head_dim", None) or attention.head_dim
    query_gain = SCORE_SPREAD / (attention.scaling * dims**0.5)
    query_parts = "q_proj.weight", "q_proj.bias", "q_b_proj.weight"
    if hasattr(attention, "q_norm"):
        query_parts = ("q_norm.weight",)
    if family == "glm-5.3":  # whose recurrent layers have a `q_proj`
        query_parts = ("q_b_proj.weight",)

    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.state_dict().items()):
        if name.endswith("tid2eid"):
            ranks = torch.rand(len(weight), config.n_routed_experts, generator=generator)
            weight.copy_(ranks.argsort()[:, : weight.shape[1]])
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):  # from heads that forget in ten tokens to some that never do
            values = torch.linspace(-2, -9, len(noise))[noise.argsort()]
        elif "ngram_embedding" in name:
            values = noise
        elif name.endswith("norm.weight") or ".norm_" in name:
            values = 1 + 0.2 * noise
        elif name.endswith("proj.bias"):
            values = 0.5 * noise
        elif name.endswith("bias"):
            values = 0.1 * noise
        elif name.endswith("embed_tokens.weight"):
            values = noise / getattr(config, "embedding_multiplier", 1)
        else:
            values = noise * weight.shape[-1] ** -0.5
        if family in STATEFUL:
            values = _stateful_values(family, name, noise, values)
        if name.endswith(query_parts):
            values *= query_gain
        elif any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            values *= UPDATE_GAIN / getattr(config, "residual_multiplier", 1)
        elif name == "lm_head.weight":
            values *= LOGIT_SPREAD
        elif name == "model.norm.weight":
            if config.tie_word_embeddings and not hasattr(config, "logits_scaling"):
                values *= LOGIT_SPREAD * config.hidden_size**-0.5
            # Mixed signs keep a tied head from always predicting its own input.
            values *= torch.randn(weight.shape, generator=generator).sign()
        if family in HYBRIDS and "o_proj" in name:
            values *= 2  # which its gates halve
        if family in HYBRIDS and "norm" in name.split(".")[-2] and "linear_attn" not in name:
            values -= 1
        weight.copy_(values.bfloat16())
    return model
