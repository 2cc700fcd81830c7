"""FP8, INT4, MXFP4 and NVFP4, where they keep scales in tensors of their own."""

from dataclasses import dataclass, replace

from moeray.kernels.matrix import FORMATS
from moeray.workers.checkpoints.files import Fields, unsupported
from moeray.workers.checkpoints.stored import (
    EXPONENT_TYPES,
    INTEGER_TYPES,
    NVFP4_BLOCKS,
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
_NVFP4 = _Scheme("NVFP4", 2, ("F8_E4M3",), ((1, 16),))
# By the type of the tensor that holds the codes. NVFP4's scales have a scale of their own.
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
    "nvfp4-pack-quantized": {"type": ["float"], "num_bits": [4], "group_size": [16]},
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
    elif "quant_algo" in quantization:  # ModelOpt, whose older files name no method
        quantization.require("quant_algo", "NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION")
    elif method != "mxfp4":
        raise UserError(
            f"{quantization.path} describes weights quantized with {method}, which moeray cannot "
            "read. Use the model's GGUF, or its BF16 safetensors with --quantize."
        )


def join_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each tensor of codes, and that of its scales, become one under the weight's usual name."""
    weights, scales = {}, {}
    for saved, tensor in _with_factors(tensors).items():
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


def join_gguf_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """An FP8 or NVFP4 tensor takes in the scale of each matrix that it stacks."""
    joined = {name: t for name, t in tensors.items() if not name.endswith(".input_scale")}
    for name, codes in tensors.items():
        format = {"F8_E4M3": "FP8", "NVFP4": "NVFP4"}.get(codes.format)
        if not format or name.startswith("per_layer_token_embd"):  # whose rows are only looked up
            continue
        scales = joined.pop(f"{name.removesuffix('.weight')}.scale", None)
        count = scales.rows * scales.columns if scales else 1
        if scales and (scales.format != "F32" or not count or codes.rows % count):
            raise unsupported(codes.path, f"scales that do not match the shape of {name}")
        column = scales and replace(scales, rows=count, columns=1)
        kind = NVFP4_BLOCKS if format == "NVFP4" else format
        tiles = Scales(column, kind, max(codes.rows // count, 1), max(codes.columns, 1))
        format = _held_as(format, codes.columns, routed="_exps" in name)
        joined[name] = replace(codes, format=format, scales=tiles)
    return joined


def _with_factors(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """NVFP4's scales take in their own. ModelOpt's multiplies, and compressed-tensors' divides."""
    joined = dict(tensors)
    for name, scales in tensors.items():
        if not name.endswith("_scale"):
            continue
        factor = joined.pop(f"{name}_2", None)
        if divisor := joined.pop(f"{name.removesuffix('scale')}global_scale", None):
            factor = replace(divisor, conversion="reciprocal")
        if factor is None:
            continue
        if (factor.format, factor.rows, factor.columns) != ("F32", 1, 1):
            raise unsupported(factor.path, f"anything but one float32 as the scale of {name}")
        joined[name] = replace(scales, factor=factor)
    return joined


def _held_as(format: str, columns: int, routed: bool) -> str:
    """GLM-4.5-Air's one dense layer is no whole number of blocks wide."""
    return "F32" if columns % FORMATS[format].block and not routed else format


def _scaled(name: str, codes: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    if scales is None:
        raise unsupported(codes.path, f"{codes.format} values in {name}, which has no scales")
    scheme = _NVFP4 if scales.factor and codes.format == "U8" else SCHEMES[codes.format]
    if scales.format not in scheme.scale_types or (scales.factor and scheme is not _NVFP4):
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
    elif scheme in (_FP8, _NVFP4):
        format = _held_as(format, columns, routed=".experts." in name)
    tiles = Scales(scales, scheme.format, height, width)
    return replace(codes, format=format, columns=columns, scales=tiles)
