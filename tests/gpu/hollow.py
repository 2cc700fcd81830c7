"""Models of real widths, with a layer of each kind and few experts, whose weights are a hole."""

import json
import math
import os
from dataclasses import replace
from functools import partial

import gguf
import torch
import transformers

from benchmarks import make_flash, make_hybrid, make_model
from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed
from moeray.workers.checkpoints.open import open_checkpoint
from tests.support import v41
from tests.support.families import FAMILIES, STATEFUL
from tests.support.text import save_tokenizer

EXPERTS, VOCABULARY = 16, 4096
# Of each mix: its usual type, and what rows take that are no multiple of 256.
MIXES = {"Q4_K_M": ("Q4_K", "Q5_0"), "Q5_K_M": ("Q5_K", "Q5_1")}


def _quantized(checkpoint: Checkpoint, mix: str) -> Checkpoint:
    """With `llama-quantize`'s types. Some layers' `ffn_down` and `attn_v` are finer: here, 0's."""

    def format_of(name, tensor):
        if tensor.rows == 1 or tensor.format == "F32":
            return tensor.format
        if name.endswith(
            "indexer.proj"
        ):  # the hardest case: its neighbours share its float32 input
            return "F32"
        finer = name == "output" or name.endswith("attn_v") or name.startswith("blk.0.ffn_down")
        usual, fallback = ("Q6_K", "Q8_0") if finer else MIXES[mix]
        return fallback if tensor.columns % 256 else usual

    tensors = {n: replace(t, format=format_of(n, t)) for n, t in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def _gguf(folder, writer, tensors) -> Checkpoint:
    missing = make_model.write_header(writer, [*tensors])
    writer.close()
    path = folder / "model.gguf"
    os.truncate(path, path.stat().st_size + 8 * missing)  # room for any finer type
    return open_checkpoint(path)[0]


def _deepseek(name, mix, folder, **changes):
    shape = replace(make_model.SHAPES[name], experts=EXPERTS, vocab=VOCABULARY, **changes)
    architecture = "deepseek32" if shape.index_heads else "deepseek2"
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    make_model.add_hyperparameters(writer, shape)
    make_model.add_tokenizer(writer, shape.vocab)
    return _quantized(_gguf(folder, writer, make_model.tensors(shape)), mix)


def _hybrid(name, folder):
    shape = replace(make_hybrid.SHAPES[name], layers=4, experts=EXPERTS, vocab=VOCABULARY)
    header = shape.architecture, make_hybrid.settings(shape), shape.vocab
    writer = make_model.new_writer(folder / "model.gguf", *header)
    return _gguf(folder, writer, make_hybrid.tensors(shape))


def _flash(shape, folder):
    *header, tensors = shape.header()
    return _gguf(folder, make_model.new_writer(folder / "model.gguf", *header), tensors)


class _V4(make_flash.V4):
    experts = EXPERTS


def _safetensors(folder, config, shapes) -> Checkpoint:
    entries, end = {}, 0
    for name, shape in shapes.items():
        exact = "hc_" in name or name.endswith(("gate.weight", "router.weight"))
        offsets = [end, end := end + (4 if exact else 2) * math.prod(shape)]
        entries[name] = {
            "dtype": "F32" if exact else "BF16",
            "shape": shape,
            "data_offsets": offsets,
        }
    header, path = json.dumps(entries).encode(), folder / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, path.stat().st_size + end)
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return open_checkpoint(folder)[0]


def _from_transformers(settings, folder):
    config = transformers.AutoConfig.for_model(**settings, vocab_size=VOCABULARY, eos_token_id=1)
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    return _safetensors(folder, config.to_dict(), {n: t.shape for n, t in state.items()})


def _with_mxfp4_experts(checkpoint):
    experts = {
        name: replace(tensor, format="MXFP4", row_step=0, column_step=0)
        for name, tensor in checkpoint.tensors.items()
        if is_routed(name)
    }
    return replace(checkpoint, tensors=checkpoint.tensors | experts)


def _gpt_oss(folder):
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 2880}
    settings = (
        STATEFUL["gpt-oss"] | sizes | {"num_hidden_layers": 2, "max_position_embeddings": 4096}
    )
    return _with_mxfp4_experts(_from_transformers(settings, folder))


def _glm(folder):
    sizes = {
        **{"hidden_size": 5120, "num_attention_heads": 96, "num_key_value_heads": 8},
        **{"moe_intermediate_size": 1536, "num_experts_per_tok": 8},
        **{"num_hidden_layers": 1, "first_k_dense_replace": 0},
    }
    return _quantized(_from_transformers(FAMILIES["glm"] | sizes, folder), "Q4_K_M")


def _v41(folder):
    config = v41.CONFIG | {
        **{"hidden_size": 5120, "num_attention_heads": 64, "q_lora_rank": 1280},
        **{"o_groups": 8, "o_lora_rank": 1024, "index_n_heads": 64, "index_topk": 512},
        **{"moe_intermediate_size": 2304, "num_experts_per_tok": 6, "n_routed_experts": 8},
        **{"num_hidden_layers": 3, "compress_ratios": [2, 1, 1], "kv_source_layer_ids": [0, 1]},
        **{"index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": 1},
        **{"candidate_topk_blocks": 2048, "max_position_embeddings": 1 << 20},
        **{"engram_layer_ids": [1], "engram_num_embeddings": [101 + 103 + 107]},
    }
    outer = {"model_type": "deepseek_v41", "text_config": config}
    return _with_mxfp4_experts(_safetensors(folder, outer, v41._shapes(config)))


# Each writes into a folder.
MODELS = {
    "v3": partial(_deepseek, "v3-slice", "Q4_K_M", dense_layers=1),
    "v3.2": partial(_deepseek, "v3.2-slice", "Q5_K_M", layers=1),
    "v4": partial(_flash, _V4((0, 4, 128), VOCABULARY, token_layers=1)),
    "v4.1": _v41,
    "glm-4.5": _glm,
    "glm-5.3": partial(_flash, make_flash.Glm(4, VOCABULARY, EXPERTS)),
    "gpt-oss": _gpt_oss,
    "qwen3.5": partial(_hybrid, "qwen35-slice"),
    "flash-next": partial(_hybrid, "flash-next-slice"),
}
