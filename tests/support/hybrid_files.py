"""The models with recurrent layers, as published, and as llama.cpp's converter writes them."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.support.edits import edit_tensors
from tests.support.gguf_files import add_tokenizer
from tests.support.quants import encode

ARCHITECTURES = {
    "qwen3_next": "qwen3next",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen4_exp_text": "qwen4exp",
}
_GATES = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_NAMES = {  # the first that matches is taken
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "^norm": "output_norm",
    **{f"^hyper_connection_mixer.{a}": f"output_hc_{b}" for a, b in _GATES.items()},
    **{
        f"{module}_hyper_connection.{a}": f"hc_{part}_{b}"
        for module, part in (("attn", "attn"), ("mlp", "ffn"))
        for a, b in (_GATES | {"block_inject_weight": "inject"}).items()
    },
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    r"indexer.(.)_layernorm": r"indexer.\1_norm",
    r"indexer.(.)_proj": r"indexer.\1_proj",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(.)_proj": r"attn_\1",
    r"self_attn.(.)_norm": r"attn_\1_norm",
    "in_proj_qkvz": "ssm_in",
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_ba": "ssm_ba",
    "in_proj_b": "ssm_beta",
    "in_proj_a": "ssm_alpha",
    r"linear_attn.(conv1d|norm|out)": r"ssm_\1",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    r"shared_expert.(\w+)_proj": r"ffn_\1_shexp",
    r"experts.(\w+)_proj": r"ffn_\1_exps",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "mlp.gate": "ffn_gate_inp",
    r"ple.(key|value|norm_\w+|conv1d)": r"ple_\1",
}
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def as_published(folder: Path) -> None:
    """Nest the decoder beside a vision tower."""
    text = json.loads((folder / "config.json").read_text())
    text["layer_types"] = [kind.replace("indexed", "full") for kind in text["layer_types"]]
    outer = {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [
            text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        ],
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(outer))

    def nest(tensors):
        for name in list(tensors):
            tensors[re.sub(r"^model\.(language_model\.)?", "model.language_model.", name)] = (
                tensors.pop(name)
            )
        tensors["model.visual.pos_embed.weight"] = torch.zeros(4, 32)

    edit_tensors(folder, nest)


def write_hybrid_gguf(path: Path, model, type: str = "BF16", older: bool = False) -> Path:
    """`older` files have no joined matrices, and Qwen3-Next's are still interleaved."""
    config = model.config
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type])
    _add_keys(writer, model)
    add_tokenizer(writer)
    tensors = {_gguf_name(name): values for name, values in _converted(model, older)}
    for layer in range(
        config.num_hidden_layers * (not older and config.model_type != "qwen3_next")
    ):
        for name, parts in _JOINED.items():
            if f"blk.{layer}.{parts[0]}.weight" in tensors:
                halves = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
                tensors[f"blk.{layer}.{name}.weight"] = np.concatenate(halves)
    for name, values in tensors.items():
        exact = values.ndim == 1 or "conv1d" in name or "gate_inp" in name
        raw, kind = encode(np.ascontiguousarray(values), Type.F32 if exact else Type[type], None)
        writer.add_tensor(name, raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _gguf_name(name: str) -> str:
    if "ngram_embedding" in name:
        return "per_layer_token_embd.weight"
    layer, part = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)", name).groups()
    own = next(m.expand(to) for pattern, to in _NAMES.items() if (m := re.search(pattern, part)))
    return f"blk.{layer}." * bool(layer) + own + ".weight" * (own not in ("ssm_a", "ssm_dt.bias"))


def _converted(model, older):
    config = model.config
    keys, dims = config.linear_num_key_heads, config.linear_key_head_dim
    share = config.linear_num_value_heads // keys
    for name, weight in model.state_dict().items():
        values = weight.numpy().squeeze()
        if not weight.is_floating_point() or (
            name == "lm_head.weight" and config.tie_word_embeddings
        ):
            continue
        if name.endswith("A_log"):
            values = -np.exp(values)
        elif "norm" in name.split(".")[-2] and "linear_attn" not in name:
            values = values + 1
        if "in_proj_qkvz" in name and not older:
            cuts = np.cumsum([dims, dims, share * dims])
            *qkv, z = (
                p.reshape(-1, values.shape[1])
                for p in np.split(values.reshape(keys, -1, values.shape[1]), cuts, 1)
            )
            yield name.replace("qkvz", "qkv"), np.concatenate(qkv)
            yield name.replace("qkvz", "z"), z
        elif "index_qk_proj" in name:
            for part, rows in zip("qk", np.split(values, [-config.indexer_head_dim]), strict=True):
                yield name.replace("index_qk", part), rows
        elif "linear_attn" in name and "norm" not in name and config.model_type != "qwen3_next":
            turned = values.T if "out_proj" in name else values
            kept, heads = np.split(turned, [2 * keys * dims * ("qkv" in name or "conv" in name)])
            tiled = heads.reshape(keys, share, -1).swapaxes(0, 1).reshape(heads.shape)
            turned = np.concatenate([kept, tiled])
            yield name, turned.T if "out_proj" in name else turned
        else:
            yield name, values


def _add_keys(writer, model):
    config = model.config
    dims, rope = config.linear_key_head_dim, config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": dims,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * dims,
    }
    if config.model_type == "qwen3_5_text":
        keys["feed_forward_length"] = config.intermediate_size
    else:
        keys["expert_count"] = config.num_experts
        keys["expert_used_count"] = config.num_experts_per_tok
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
        keys["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    if config.model_type == "qwen4_exp_text":
        [layer] = config.ple_layer_ids
        table = model.model.layers[layer - 1].ple.ple_embedding
        keys |= {
            "hyper_connection.count": config.hc_count,
            "hyper_connection.low_rank": config.hc_lowrank,
            "attention.indexer.head_count": config.indexer_n_heads,
            "attention.indexer.key_length": config.indexer_head_dim,
            "attention.indexer.top_k": config.indexer_budget,
            "attention.compress_ratios": [
                4 * (k != "linear_attention") for k in config.layer_types
            ],
            "embedding_length_per_layer_input": table.ngram_embedding.embedding_dim,
            "ple.layers": [layer - 1],
            "ple.conv_kernel": config.ple_conv_kernel_size,
            "ple.eos_token_id": config.eos_token_id,
            "ple.head_offsets": table.head_offsets,
            "ple.head_vocab_sizes": table.head_vocab_sizes,
        }
        name, kinds = f"{writer.arch}.ple.layer_multipliers", gguf.GGUFValueType
        writer.add_key_value(name, table.layer_multipliers.tolist(), kinds.ARRAY, kinds.UINT64)
    for key, value in keys.items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
