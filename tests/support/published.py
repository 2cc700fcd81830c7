"""gpt-oss, DeepSeek V4 and GLM-5.3-Flash, with the names, types and settings of their makers."""

import copy
import json
import re
from pathlib import Path

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import scaled
from tests.support.edits import ABSENT, edit_json, edit_tensors
from tests.support.text import EOS, save_tokenizer

_V4_FP8 = re.compile(r".*(\.attn\.(indexer\.)?w(q_.|kv|o_.)|shared_experts\.w.|[eh]_proj)\.weight")
_V4_EXPERT = re.compile(r".*\.experts\.\d+\.w.\.weight")
_GLM_FP8 = re.compile(r".*language_model.*\.(gate|up|down|q_a|q_b|o)_proj\.weight")
_V4_NAMES = {
    r"^model\.": "",
    "^embed_tokens": "embed",
    r"hc_head\.hc_": "hc_head_",
    r"attn\.norm\.": "attn.kv_norm.",
}


def save(model, folder: Path) -> Path:
    """As transformers does."""
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", pad_token=EOS, unk_token=EOS)
    return folder


def publish(family: str, model, folder: Path, edit=lambda tensors: None):
    """Save it, with any tensors that `edit` adds. Returns a model with the values that it has."""
    save(model, folder)
    edit_tensors(folder, edit)
    return {"gpt-oss": _gpt_oss, "v4": _v4, "glm-5.3": _glm}[family](copy.deepcopy(model), folder)


def mxfp4(weight):
    """Its codes, its scales, and the values that they stand for."""
    saved, exact = scaled.SCHEMES["MXFP4"]()[0](weight)
    return saved["weight_packed"], saved["weight_scale"], exact.bfloat16()


def fp8(weight, height: int, width: int):
    """The same, with a power of two for each tile."""
    tiles = weight.float().unflatten(0, (-1, height)).unflatten(2, (-1, width))
    scales = (tiles.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    codes = (tiles / scales).to(torch.float8_e4m3fn)
    exact = (codes.float() * scales).view_as(weight).bfloat16()
    return codes.view_as(weight), scales[:, 0, :, 0].to(torch.float8_e8m0fnu), exact


def quantize_as_deepseek(tensors, tile: int) -> dict:
    """Returns the values that the quantized tensors now stand for."""
    exact = {}
    for name, weight in list(tensors.items()):
        if _V4_EXPERT.fullmatch(name):
            codes, scales, exact[name] = mxfp4(weight)
            codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        elif _V4_FP8.fullmatch(name):
            codes, scales, exact[name] = fp8(weight, tile, tile)
        else:
            continue
        tensors[name], tensors[name.removesuffix("weight") + "scale"] = codes, scales
    return exact


def fp8_settings(tile: int) -> dict:
    return {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [tile, tile]}


def v4_name(name: str) -> str:
    for pattern, to in _V4_NAMES.items():
        name = re.sub(pattern, to, name)
    return name


def _v4(model, folder: Path):
    rounded = {}

    def round_values(tensors):
        rounded.update(quantize_as_deepseek(dict(tensors), 128))
        tensors.update(rounded)

    def quantize(tensors):
        for name in list(tensors):
            tensors[v4_name(name)] = tensors.pop(name)
        quantize_as_deepseek(tensors, 128)

    edit_tensors(folder, round_values)
    config, model = model.config, type(model).from_pretrained(folder, dtype=torch.float32)
    edit_tensors(folder, quantize)
    yarn = config.rope_parameters["compress"]
    edit_json(
        folder / "config.json",
        **dict.fromkeys(("layer_types", "mlp_layer_types", "compress_rates"), ABSENT),
        **dict.fromkeys(("rope_parameters", "partial_rotary_factor"), ABSENT),
        compress_ratios=[*(config.compress_rates.get(kind, 0) for kind in config.layer_types), 0],
        num_hash_layers=config.mlp_layer_types.count("hash_moe"),
        rope_scaling={key: yarn[key] for key in ("factor", "original_max_position_embeddings")}
        | {"type": "yarn", "beta_fast": 32, "beta_slow": 1},
        quantization_config=fp8_settings(128),
    )
    return model.eval().requires_grad_(False)


def _gpt_oss(model, folder: Path):
    state = model.state_dict()

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name and "bias" not in name]:
            stack = tensors.pop(name).transpose(1, 2)
            codes, scales, _ = mxfp4(stack.flatten(0, 1).contiguous())
            blocks, scales = codes.view(*stack.shape[:2], -1, 16), scales.view(*stack.shape[:2], -1)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            state[name].copy_(convert_moe_packed_tensors(blocks, scales))

    edit_tensors(folder, quantize)
    rope = dict(model.config.rope_parameters)
    edit_json(
        folder / "config.json",
        rope_parameters=ABSENT,
        rope_theta=rope.pop("rope_theta"),
        rope_scaling=rope,
        quantization_config={"quant_method": "mxfp4"},
    )
    return model


def _glm(model, folder: Path):
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    text["linear_attn_config"] = {
        "num_heads": text.pop("linear_num_heads"),
        "head_dim": text.pop("linear_head_dim"),
        "short_conv_kernel_size": text.pop("linear_conv_kernel_dim"),
        "gate_lower_bound": text.pop("linear_lower_bound"),
    }
    text["layer_types"] = [k.replace("indexed", "deepseek_sparse") for k in text["layer_types"]]
    text |= {"mla_use_nope": True, "first_k_dense_replace": text["mlp_layer_types"].count("dense")}
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "config.json", quantization_config=fp8_settings(128))

    def round_values(tensors):
        for name in filter(_GLM_FP8.fullmatch, list(tensors)):
            tensors[name] = fp8(tensors[name], 128, 128)[2]

    def quantize(tensors):
        for name in filter(_GLM_FP8.fullmatch, list(tensors)):
            tensors[name], scales, _ = fp8(tensors[name], 128, 128)
            tensors[f"{name}_scale_inv"] = scales.float()

    edit_tensors(folder, round_values)
    model = type(model).from_pretrained(folder, config=model.config, dtype=torch.float32)
    edit_tensors(folder, quantize)
    return model.eval().requires_grad_(False)
