"""Quantized safetensors, written and read back by transformers and by compressed-tensors."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor as Packer
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.edits import edit_json, edit_tensors

_INT4 = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, group_size=32))
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def _int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), _INT4.weights)
    saved = Packer.compress({"weight": weight, "weight_scale": scale}, _INT4)
    return saved, Packer.decompress(saved | {"weight_scale": scale.float()}, _INT4)["weight"]


def _fp8(weight):
    """DeepSeek's last row of tiles may be cut short; transformers takes only whole ones."""
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 128))
    codes, scales = Fp8Quantize(quantizer).convert({"any.weight": padded}).values()
    exact = Fp8Dequantize(quantizer).convert({"weight": codes, "weight_scale_inv": scales})
    rows = len(weight)
    return {"weight": codes[:rows].clone(), "weight_scale_inv": scales}, exact["weight"][:rows]


# By format: the quantizer, the tensors that published models apply it to, and its settings.
_FORMATS = {
    "FP8": (_fp8, re.compile(r".*_proj(_with_mqa)?\.weight"), FineGrainedFP8Config().to_dict()),
    "INT4": (
        _int4,
        _EXPERT,
        QuantizationConfig(config_groups={"group_0": _INT4}, format="pack-quantized").model_dump(),
    ),
}


def quantize_folder(folder: Path, format: str, model):
    """Rewrites the folder, and gives `model` the weights that it then holds."""
    quantize, targets, settings = _FORMATS[format]
    state = model.state_dict()

    def edit(tensors):
        for name in list(filter(targets.fullmatch, tensors)):
            saved, exact = quantize(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + key: saved[key] for key in saved}
            _in_memory(state, name).copy_(exact)

    edit_tensors(folder, edit)
    edit_json(folder / "config.json", quantization_config=settings)
    return model


def _in_memory(state, name: str) -> torch.Tensor:
    if not (match := _EXPERT.fullmatch(name)):
        return state[name]
    experts, index, part = match.groups()
    if part == "down":
        return state[f"{experts}.down_proj"][int(index)]
    return state[f"{experts}.gate_up_proj"][int(index)].chunk(2)[part == "up"]
