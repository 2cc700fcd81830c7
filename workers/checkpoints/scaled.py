"""Quantized safetensors: FP8, INT4 and MXFP4. All keep their scales in tensors of their own."""

from dataclasses import dataclass, replace

from moeray.kernels.matrix import FORMATS
from moeray.workers.checkpoints.files import Fields, unsupported
from moeray.workers.checkpoints.stored import (
    EXPONENT_TYPES,
    INTEGER_TYPES,
    TOKEN_ROUTES,
    Scales,
    StoredTensor,
)
from moeray.workers.errors import UserError


@dataclass(frozen=True)
class _Scheme:
    format: str
    columns_per_item: int
    scale_types: tuple[str, ...]
    tiles: tuple[tuple[int, int], ...]  # the rows and columns that may share a scale; 0 is all


_FP8 = _Scheme(
    "FP8",
    1,
    ("F32", "BF16", "F16", *EXPONENT_TYPES),
    ((128, 128), (1, 0), (0, 0), (32, 32), (1, 32)),
)
_INT4 = _Scheme("INT4", 8, ("BF16",), ((1, 32), (1, 64), (1, 128), (1, 0)))
_MXFP4 = _Scheme("MXFP4", 2, EXPONENT_TYPES, ((1, 32),))
# By the type of the tensor that holds the codes.
SCHEMES = {"F8_E4M3": _FP8, "I32": _INT4, "U8": _MXFP4, "I8": _MXFP4}

_FP8_WEIGHTS: dict[str, list[object]] = {
    "type": ["float"],
    "num_bits": [8],
    "strategy": ["block", "channel", "tensor"],
    "block_structure": [[128, 128]],
}
# By compressed-tensors' name for a format: what its weights' settings may be.
_COMPRESSED: dict[str, dict[str, list[object]]] = {
    "pack-quantized": {"type": ["int"], "num_bits": [4], "group_size": [32, 64, 128, -1]},
    "mxfp4-pack-quantized": {"type": ["float"], "num_bits": [4], "group_size": [32]},
    "float-quantized": _FP8_WEIGHTS,
    "naive-quantized": _FP8_WEIGHTS,
}


def require_readable(quantization: Fields) -> None:
    method = quantization.get("quant_method", str, "an unnamed method")
    if method == "fp8":
        quantization.require("weight_block_size", [128, 128], [32, 32])
    elif method == "compressed-tensors":
        quantization.require("transform_config", {})
        groups = quantization.section("config_groups")
        for group in map(groups.section, groups.values):
            settings = group if "format" in group else quantization
            settings.require("format", *_COMPRESSED)
            weights = group.section("weights")
            weights.require("symmetric", True)
            for key, allowed in _COMPRESSED[settings.get("format", str)].items():
                weights.require(key, *allowed)
    elif method != "mxfp4":
        raise UserError(
            f"{quantization.path} describes weights quantized with {method}, which moeray cannot "
            "read. Use the model's GGUF, or its BF16 safetensors with --quantize."
        )


def join_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each tensor of codes, and that of its scales, become one under the weight's usual name."""
    weights, scales = {}, {}
    for saved, tensor in tensors.items():
        name = saved.removesuffix("_inv").removesuffix("_scale")
        if name != saved and (name in tensors or f"{name}_packed" in tensors):
            scales[name] = tensor
        else:
            weights[saved.removesuffix("_packed")] = tensor
    joined = {}
    for name, tensor in weights.items():
        if name.endswith(TOKEN_ROUTES) and tensor.format in INTEGER_TYPES:
            joined[name] = tensor
        elif tensor.format in SCHEMES:
            joined[name] = _scaled(name, tensor, scales.pop(name, None))
        elif tensor.format in FORMATS:
            joined[name] = tensor
        else:
            raise unsupported(tensor.path, f"{tensor.format} values in {name}")
    if scales:
        name, tensor = scales.popitem()
        raise unsupported(tensor.path, f"scales for {name}, which is not quantized")
    return joined


def _scaled(name: str, codes: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    scheme = SCHEMES[codes.format]
    if scales is None:
        raise unsupported(codes.path, f"{codes.format} values in {name}, which has no scales")
    if scales.format not in scheme.scale_types:
        raise unsupported(codes.path, f"{scales.format} scales for {scheme.format} in {name}")
    rows, columns = codes.rows, codes.columns * scheme.columns_per_item
    for tile in scheme.tiles:
        height, width = tile[0] or max(rows, 1), tile[1] or max(columns, 1)
        if (scales.rows, scales.columns) == (-(-rows // height), -(-columns // width)):
            break
    else:
        raise unsupported(
            codes.path, f"scales that do not match the shape of {name} in any known way"
        )
    format, block = scheme.format, FORMATS["FP8"].block
    if scheme is _FP8 and width < min(block, columns):  # the kernels have no such block
        format = "BF16" if scales.format in EXPONENT_TYPES else "F32"
    elif scheme is _FP8 and columns % block and ".experts." not in name:
        format = "F32"  # GLM-4.5-Air's one dense layer is no whole number of blocks wide
    tiles = Scales(scales, scheme.format, height, width)
    return replace(codes, format=format, columns=columns, scales=tiles)
