"""A small seeded random DeepSeek V4.1. transformers lacks the family, so llama.cpp is its oracle.

v41.npy has the five best logprobs that llama.cpp gave after each of TOKENS, on float32 weights.
tests/accuracy/test_stateful.py checks that they still are.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support.edits import edit_json
from tests.support.families import LOGIT_SPREAD, SCORE_SPREAD, UPDATE_GAIN
from tests.support.oracle import random_tokens
from tests.support.published import fp8, fp8_settings, quantize_as_deepseek
from tests.support.text import EOS, make_tokenizer, save_tokenizer

VOCABULARY = make_tokenizer().get_vocab_size()
TOKENS = random_tokens(512, VOCABULARY)
STORED = Path(__file__).with_suffix(".npy")
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 7,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 0,
    "eos_token_id": 1,
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 128},
    **{"qk_rope_head_dim": 64, "o_groups": 2, "o_lora_rank": 128, "sliding_window": 128},
    **{"rope_theta": 10_000, "compress_rope_theta": 160_000},
    "rope_scaling": {"type": "yarn", "factor": 32, "original_max_position_embeddings": 128},
    "compress_ratios": [0, 2, 2, 1, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4, 6],
    **{"index_n_heads": 16, "index_head_dim": 128, "index_topk": 12},
    **{"candidate_source_layer_id": 3, "candidate_topk_blocks": 13, "candidate_block_size": 8},
    **{"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6},
    **{"n_routed_experts": 8, "num_experts_per_tok": 4, "n_shared_experts": 1},
    **{"moe_intermediate_size": 64, "scoring_func": "sqrtsoftplus", "norm_topk_prob": True},
    **{"routed_scaling_factor": 1.5, "swiglu_limit": 1.5},
    **{"engram_layer_ids": [1, 4], "engram_max_ngram_size": 4, "engram_n_heads": 1},
    **{"engram_vocab_size": 100, "engram_num_embeddings": [101 + 103 + 107, 109 + 113 + 127]},
    **{"engram_head_dim": 256, "engram_pad_token_id": 2, "engram_compressed_vocab_size": 420},
}


def expected() -> np.ndarray:
    """[tokens, vocabulary], in which only the five best count."""
    best, rows = np.load(STORED), np.full((len(TOKENS), VOCABULARY), -np.inf, np.float32)
    np.put_along_axis(rows, best[0].astype(int), best[1], axis=1)
    return rows


def save(folder: Path, published: bool = False, **changes) -> Path:
    """Both forms hold the same values: in floats, or in FP8 and MXFP4."""
    config = CONFIG | changes
    quantized, floats = _tensors(json.dumps(config))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(quantized if published else floats, folder / "model.safetensors")
    outer = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"]}
    outer |= {"quantization_config": fp8_settings(32)} if published else {}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": config}))
    save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", pad_token=EOS, unk_token=EOS)
    return folder


@cache
def _tensors(settings: str) -> tuple[dict, dict]:
    random, tensors = np.random.default_rng(0), {}
    for name, shape in _shapes(json.loads(settings)).items():
        values = _values(name, random.standard_normal(shape, np.float32))
        tensors[name] = torch.from_numpy(values).bfloat16()
        if len(shape) == 1 or "hc_" in name:
            tensors[name] = tensors[name].float()
    floats = dict(tensors)
    floats |= quantize_as_deepseek(tensors, 32)
    for name in [name for name in floats if "engram.embed" in name]:
        tensors[name], tensors[name.replace("weight", "scale")], floats[name] = fp8(
            floats[name], 1, 32
        )
    return tensors, floats


def _values(name: str, noise: np.ndarray) -> np.ndarray:
    if name.endswith(("norm.weight", "_weight", "_scale")):
        return 1 + 0.2 * noise
    if name.endswith("attn_sink"):
        return 8 + 2 * noise
    if name.endswith(("_base", "embed.weight")):
        return noise
    if "bias" in name:
        return 0.1 * noise
    gains = {
        "attn.wq_b": SCORE_SPREAD,
        "wo_b": 2 * UPDATE_GAIN,
        "w2": UPDATE_GAIN,
        "head": LOGIT_SPREAD,
    }
    gain = next((gain for part, gain in gains.items() if part in name), 1)
    return noise * np.float32(gain * noise.shape[1] ** -0.5)


def _shapes(c: dict) -> dict[str, tuple[int, ...]]:
    hidden, dims, rank, width = (
        c[key] for key in ("hidden_size", "head_dim", "q_lora_rank", "moe_intermediate_size")
    )
    heads, low, experts = (
        c["num_attention_heads"],
        c["o_groups"] * c["o_lora_rank"],
        c["n_routed_experts"],
    )
    shapes = dict.fromkeys(("embed.weight", "head.weight"), (VOCABULARY, hidden))
    shapes["norm.weight"] = (hidden,)
    for layer, group in enumerate(c["compress_ratios"]):
        own = {
            "attn.attn_sink": (heads,),
            "attn.wq_a.weight": (rank, hidden),
            "attn.q_norm.weight": (rank,),
            "attn.wq_b.weight": (heads * dims, rank),
            "attn.wkv.weight": (dims, hidden),
            "attn.kv_norm.weight": (dims,),
            "attn.wo_a.weight": (low, heads * dims // c["o_groups"]),
            "attn.wo_b.weight": (hidden, low),
            "ffn.gate.weight": (experts, hidden),
            **dict.fromkeys(("ffn.gate.bias", "ffn.gate.bias_vl"), (experts,)),
        }
        for part in ("attn", "ffn"):
            own |= {f"{part}_norm.weight": (hidden,), f"hc_{part}_fn": (24, 4 * hidden)}
            own |= {f"hc_{part}_base": (24,), f"hc_{part}_scale": (3,)}
        for expert in ("shared_experts", *(f"experts.{id}" for id in range(experts))):
            own |= {f"ffn.{expert}.w{n}.weight": (width, hidden) for n in (1, 3)}
            own[f"ffn.{expert}.w2.weight"] = hidden, width
        if layer in c["kv_source_layer_ids"]:
            own |= {f"attn.compressor.{n}.weight": (dims, hidden) for n in ("wkv", "wgate")[:group]}
            own["attn.compressor.norm.weight"] = (dims,)
            own["attn.indexer.wk.weight"] = c["index_head_dim"], dims
            own["attn.indexer.k_norm.weight"] = (c["index_head_dim"],)
        if layer in c["index_source_layer_ids"]:
            own["attn.indexer.wq_b.weight"] = c["index_n_heads"] * c["index_head_dim"], rank
            own["attn.indexer.weights_proj.weight"] = c["index_n_heads"], hidden
        if layer in c["engram_layer_ids"]:
            rows = c["engram_num_embeddings"][c["engram_layer_ids"].index(layer)]
            own["engram.embed.weight"] = rows, c["engram_head_dim"]
            own["engram.wkv.weight"] = 5 * hidden, 3 * c["engram_head_dim"]
            own |= dict.fromkeys(("engram.q_weight", "engram.k_weight"), (4, hidden))
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes
