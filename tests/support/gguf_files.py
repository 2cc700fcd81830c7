"""Writing a transformers model as the GGUF that llama.cpp's or ik_llama.cpp's converter would."""

import json
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
import transformers
from gguf import MODEL_ARCH as Arch
from gguf import GGMLQuantizationType as Type

from moeray.kernels.matrix import TYPES
from tests.support.quants import Encoded, encode, type_named
from tests.support.text import MARKERS, TEMPLATE, make_tokenizer

LAYOUTS = ("mainline", "legacy", "ik")
_ARCHITECTURES = {  # by model_type; all others are DEEPSEEK2
    "deepseek_v32": Arch.GLM_DSA,  # for its tensors' names; gguf 0.19 lacks V3.2
    "glm_moe_dsa": Arch.GLM_DSA,
    "granitemoe": Arch.GRANITE_MOE,
    "glm4_moe": Arch.GLM4_MOE,
    "llama": Arch.LLAMA,
    "minimax_m2": Arch.MINIMAXM2,
    "qwen2": Arch.QWEN2,
    "qwen3": Arch.QWEN3,
    "qwen3_moe": Arch.QWEN3MOE,
}
_PAIRED = "granitemoe", "llama"  # whose queries and keys are reordered


def encode_weights(model, type_name: str) -> dict[str, Encoded]:
    """By transformers' names. Vectors and routers stay in float32, as converters leave them.

    Matrices take turns at several types, such as "Q4_K+Q6_K".
    """
    rng, types = np.random.default_rng(0), cycle(map(type_named, type_name.split("+")))
    encoded = {}
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if weight.ndim == 1 or name.endswith(("mlp.gate.weight", "router.weight")):
            type = Type.F32
        elif (
            weight.shape[-1] % (stored := TYPES[(type := next(types)).name]).block
            or weight.shape[-2] % stored.interleaved_rows
        ):
            type = Type.Q8_0
        encoded[name] = encode(weight.numpy(), type, rng)
    return encoded


def write_gguf(
    path: Path,
    config,
    weights: dict[str, Encoded],
    layout: str = "mainline",
    *,
    fused_experts: bool = False,
    shard_tensors: int = 0,
    edit=lambda writer, tensors: None,
) -> Path:
    """Returns the first shard. `edit` may change the keys and tensors before they are written."""
    architecture = _ARCHITECTURES.get(config.model_type, Arch.DEEPSEEK2)
    writer = gguf.GGUFWriter(
        path,
        "deepseek32"
        if config.model_type == "deepseek_v32"
        else gguf.MODEL_ARCH_NAMES[architecture],
        split_max_tensors=shard_tensors,
        small_first_shard=shard_tensors > 0,
    )
    _add_common_keys(writer, config)
    if hasattr(config, "kv_lora_rank"):
        _add_latent_keys(writer, config, layout)
    else:
        _add_grouped_keys(writer, config)
    if hasattr(config, "n_routed_experts"):
        _add_shared_and_routed_keys(writer, config)
    elif hasattr(config, "num_local_experts"):
        _add_routed_keys(writer, config)
    if architecture == Arch.GRANITE_MOE:
        _add_granite_keys(writer, config)
    add_tokenizer(writer)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {}
    for name, weight in weights.items():
        for part, tensor in _converted(name, weight, config, layout, fused_experts):
            tensors[names.get_name(part, (".weight", ".bias")) or part] = tensor
    if config.rope_parameters["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = encode(_llama3_factors(config), Type.F32, None)
    edit(writer, tensors)
    for name, tensor in tensors.items():  # signed, so that the writer takes the shape as it is
        raw = np.ascontiguousarray(tensor.raw).view(np.int8)
        writer.add_tensor(name, raw, tensor.shape, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _converted(name, weight, config, layout, fused_experts):
    raw, type = weight
    block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
    if name.endswith("gate_up_proj") and fused_experts:
        yield f"{block}.ffn_gate_up_exps.weight", weight
    elif name.endswith("gate_up_proj"):
        for part, half in zip(("gate", "up"), np.split(raw, 2, axis=1), strict=True):
            yield f"{block}.ffn_{part}_exps.weight", Encoded(half, type)
    elif name.endswith("experts.down_proj"):
        yield f"{block}.ffn_down_exps.weight", weight
    elif name.endswith("router.weight"):
        yield f"{block}.ffn_gate_inp.weight", weight
    elif name.endswith("e_score_correction_bias"):
        yield f"{block}.exp_probs_b.bias", weight
    elif name.endswith("kv_b_proj.weight"):
        if layout != "mainline":
            yield name, weight
        if layout != "legacy":
            yield from _split_latent(block, weight, config, flat=layout == "ik")
    elif config.model_type == "glm4_moe" and "post_attention_layernorm" in name:
        yield f"{block}.post_attention_norm.weight", weight
    elif config.model_type in _PAIRED and name.endswith(("q_proj.weight", "k_proj.weight")):
        half = config.hidden_size // config.num_attention_heads // 2
        paired = raw.reshape(-1, 2, half, raw.shape[-1]).swapaxes(1, 2)
        yield name, Encoded(paired.reshape(raw.shape), type)
    else:
        yield name, weight


def _split_latent(block, weight, config, flat):
    heads = weight.raw.reshape(config.num_attention_heads, -1, weight.raw.shape[-1])
    keys, values = np.split(heads, [config.qk_nope_head_dim], axis=1)
    key_type = weight.type if weight.type in (Type.F32, Type.F16, Type.BF16) else Type.Q8_0
    keys = encode(Encoded(keys, weight.type).floats().swapaxes(1, 2), key_type, None)
    for part, (raw, type) in (("k", keys), ("v", (values, weight.type))):
        shaped = raw.reshape(-1, raw.shape[-1]) if flat else raw
        yield f"{block}.attn_{part}_b.weight", Encoded(shaped, type)


def _llama3_factors(config):
    scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = config.rope_parameters["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
    return np.float32(plain / scaled.numpy())


def _add_common_keys(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "mscale_all_dim" in rope:
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope["mscale_all_dim"])
    if "beta_fast" in rope:
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])


def _add_latent_keys(writer, config, layout):
    key_dims = config.qk_nope_head_dim + config.qk_rope_head_dim
    if layout == "mainline":
        writer.add_head_count_kv(1)
        writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
        writer.add_value_length(config.kv_lora_rank)
        writer.add_key_length_mla(key_dims)
        writer.add_value_length_mla(config.v_head_dim)
    else:
        writer.add_head_count_kv(config.num_attention_heads)
        writer.add_key_length(key_dims)
        writer.add_value_length(config.v_head_dim)
    writer.add_q_lora_rank(config.q_lora_rank or 0)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    if hasattr(config, "index_topk"):
        writer.add_indexer_head_count(config.index_n_heads)
        writer.add_indexer_key_length(config.index_head_dim)
        writer.add_indexer_top_k(config.index_topk)
    if hasattr(config, "indexer_types"):
        own = [kind == "full" for kind in config.indexer_types]
        writer.add_array(f"{writer.arch}.attention.indexer.types", own)


def _add_grouped_keys(writer, config):
    writer.add_head_count_kv(config.num_key_value_heads)
    if dims := getattr(config, "head_dim", None):
        writer.add_key_length(dims)
        writer.add_value_length(dims)
    if share := config.rope_parameters.get("partial_rotary_factor"):
        writer.add_rope_dimension_count(int(dims * share))


def _add_routed_keys(writer, config):
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    writer.add_expert_feed_forward_length(width)
    if config.model_type == "minimax_m2":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def _add_shared_and_routed_keys(writer, config):
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_leading_dense_block_count(config.first_k_dense_replace)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_expert_count(config.n_routed_experts)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_weights_scale(config.routed_scaling_factor)
    if config.model_type != "deepseek_v2":  # files of V2 are older than these keys
        writer.add_expert_weights_norm(config.norm_topk_prob)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if config.n_group:
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)


def _add_granite_keys(writer, config):
    writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def add_tokenizer(writer):
    bpe = json.loads(make_tokenizer().to_str())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in MARKERS else kinds.NORMAL for t in tokens])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
