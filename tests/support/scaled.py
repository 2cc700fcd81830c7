"""Quantized safetensors, written and read back by transformers and by compressed-tensors."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.edits import edit_json, edit_tensors

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
_LINEAR = re.compile(r".*(_proj|_with_mqa|\.w[123])\.weight")


def _compressed(format, targets, **weights):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    compressor, args = BaseCompressor.get_value_from_registry(format), scheme.weights

    def quantize(weight):
        if args.strategy == "tensor":
            low, high = weight.aminmax()
        else:
            low, high = weight.unflatten(1, (-1, args.group_size or weight.shape[1])).aminmax(dim=2)
        scale, _ = calculate_qparams(low, high, args)
        saved = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
        # With a float32 scale, it reads back without rounding. MXFP4 needs no rounding.
        wide = {"weight_scale": scale.float()} if saved["weight_scale"].is_floating_point() else {}
        return saved, compressor.decompress(saved | wide, scheme)["weight"]

    settings = QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    return quantize, targets, settings.model_dump()


def _tiled(scale_type=None, **options):
    settings = FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=settings)

    def quantize(weight):
        """DeepSeek's last row of tiles may be cut short; transformers takes only whole ones."""
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 128))
        codes, scales = Fp8Quantize(quantizer).convert({"any.weight": padded}).values()
        scales, rows = scales.to(scale_type or scales.dtype), len(weight)
        wide = {"weight": codes, "weight_scale_inv": scales.float()}
        exact = Fp8Dequantize(quantizer).convert(wide)["weight"]
        return {"weight": codes[:rows].clone(), "weight_scale_inv": scales}, exact[:rows]

    return quantize, _LINEAR, settings.to_dict()


def _mxfp4_as_transformers_reads_it():
    compress, targets, _ = SCHEMES["MXFP4"]()

    def quantize(weight):
        packed, _ = compress(weight)
        saved = {
            "weight": packed["weight_packed"].view(torch.int8),
            "weight_scale_inv": packed["weight_scale"].view(torch.float8_e8m0fnu),
        }
        return saved, Fp8Dequantize(None).convert(saved)["weight"]

    return quantize, targets, FineGrainedFP8Config(scale_fmt="ue8m0").to_dict()


def _nvfp4():
    args = QuantizationArgs(
        type="float",
        num_bits=4,
        group_size=16,
        strategy="tensor_group",
        scale_dtype=torch.float8_e4m3fn,
    )
    format, scheme = "nvfp4-pack-quantized", QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)

    def quantize(weight):
        overall = generate_gparam(*weight.aminmax())
        scale, _ = calculate_qparams(*weight.unflatten(1, (-1, 16)).aminmax(dim=2), args, overall)
        state = {"weight": weight, "weight_scale": scale, "weight_global_scale": overall}
        saved = compressor.compress(state, scheme) | {"input_global_scale": torch.ones(1)}
        # It reads back in bfloat16, which is exact only without the matrix's scale.
        unscaled = compressor.decompress(saved | {"weight_global_scale": torch.ones(1)}, scheme)
        return saved, unscaled["weight"].float() / overall

    settings = QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    return quantize, _LINEAR, settings.model_dump()


def _nvfp4_as_modelopt_names_it():
    compress, targets, _ = _nvfp4()

    def quantize(weight):
        saved, exact = compress(weight)
        scale = 1 / saved["weight_global_scale"].reshape(())
        own = {"weight_scale_2": scale, "input_scale": torch.ones(())}
        return {
            "weight": saved["weight_packed"],
            "weight_scale": saved["weight_scale"],
        } | own, exact

    return quantize, targets, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


_float8 = partial(_compressed, "float-quantized", _LINEAR, type="float", num_bits=8)
_int4 = partial(_compressed, "pack-quantized", _EXPERT, num_bits=4)
# Each makes a quantizer, the tensors that published models apply it to, and its settings.
# The first word of a name is the format that the kernels get.
SCHEMES = {
    "FP8": _tiled,  # DeepSeek V3, Kimi K2 and MiniMax
    "FP8 with BF16 scales": partial(_tiled, torch.bfloat16),  # Qwen3
    "FP8 with ue8m0 in floats": partial(_tiled, torch.float32, scale_fmt="ue8m0"),
    "FP8 with ue8m0 in bytes": partial(_tiled, scale_fmt="ue8m0"),
    "FP8 by row": partial(_float8, strategy="channel"),  # GLM-4.5
    "FP8 by matrix": partial(_float8, strategy="tensor"),
    "INT4": partial(_int4, group_size=32),  # Kimi K2-Thinking and later
    "INT4 by 128": partial(_int4, group_size=128),
    "MXFP4": partial(
        _compressed,
        "mxfp4-pack-quantized",
        _EXPERT,
        type="float",
        num_bits=4,
        group_size=32,
        scale_dtype=torch.uint8,
    ),
    "MXFP4 of transformers": _mxfp4_as_transformers_reads_it,
    "NVFP4": _nvfp4,
    "NVFP4 of ModelOpt": _nvfp4_as_modelopt_names_it,
}


def quantize_folder(folder: Path, scheme: str, model):
    """Rewrites the folder, and gives `model` the weights that it then holds."""
    quantize, targets, settings = SCHEMES[scheme]()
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
    name = name.replace("language_model.", "")
    if not (match := _EXPERT.fullmatch(name.replace("block_sparse_moe", "mlp"))):
        return state[name]
    experts, index, part = match.groups()
    if part in ("down_proj", "w2"):
        return state[f"{experts}.down_proj"][int(index)]
    return state[f"{experts}.gate_up_proj"][int(index)].chunk(2)[part in ("up_proj", "w3")]
