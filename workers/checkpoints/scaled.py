"""Quantized safetensors: DeepSeek's FP8 and compressed-tensors' INT4. Both keep scales apart."""

import math
from dataclasses import dataclass, replace

from moeray.workers.checkpoints.files import Fields, damaged, unsupported
from moeray.workers.checkpoints.stored import SCALE_TILES, StoredTensor
from moeray.workers.errors import UserError


@dataclass(frozen=True)
class _Scheme:
    format: str
    columns_per_item: int
    scale_type: str
    scale_suffix: str


# By the type of the tensor that holds the codes.
SCHEMES = {
    "F8_E4M3": _Scheme("FP8", 1, "F32", "_scale_inv"),
    "I32": _Scheme("INT4", 8, "BF16", "_scale"),
}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "group_size": SCALE_TILES["INT4"][1]}


def require_readable(quantization: Fields) -> None:
    method = quantization.get("quant_method", str, "an unnamed method")
    if method == "fp8":
        quantization.require("weight_block_size", list(SCALE_TILES["FP8"]))
    elif method == "compressed-tensors":
        quantization.require("format", "pack-quantized")
        quantization.require("transform_config", {})
        groups = quantization.section("config_groups")
        for group in map(groups.section, groups.values):
            for key, value in _INT4.items():
                group.section("weights").require(key, value)
    else:
        raise UserError(
            f"{quantization.path} describes weights quantized with {method}, which moeray cannot "
            "read. Use the model's GGUF, or its BF16 safetensors with --quantize."
        )


def join_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each tensor of codes, and that of its scales, become one under the weight's usual name."""
    joined = dict(tensors)
    for saved, codes in tensors.items():
        if (scheme := SCHEMES.get(codes.format)) is None:
            continue
        del joined[saved]
        name = saved.removesuffix("_packed")
        if (scales := joined.pop(name + scheme.scale_suffix, None)) is None:
            raise damaged(codes.path, f"{name} has no scales")
        if scales.format != scheme.scale_type:
            raise unsupported(codes.path, f"{scales.format} scales for {scheme.format} in {name}")
        columns = codes.columns * scheme.columns_per_item
        height, width = SCALE_TILES[scheme.format]
        tiles = math.ceil(codes.rows / height), math.ceil(columns / width)
        if (scales.rows, scales.columns) != tiles:
            raise damaged(codes.path, f"the scales of {name} do not match its shape")
        joined[name] = replace(codes, format=scheme.format, columns=columns, scales=scales)
    return joined
