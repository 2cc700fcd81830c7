"""A tower's tensors. Each has a `.bias`, but for the positions and a lone mm.out.

patch_embd (and patch_embd.1, for a second frame), position_embd
blk.L.  ln1, attn_q, attn_k, attn_v, attn_out, ln2, ffn_up, ffn_down
post_ln, and the kind's own of mm.norm, mm.up and mm.out
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from moeray.kernels.matrix import TYPES
from moeray.workers.checkpoints.files import unsupported
from moeray.workers.checkpoints.shapes import Unclaimed, require_whole_files, split_joined
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.checkpoints.towers.kinds import TowerKind
from moeray.workers.spec import Cut, VisionSpec, Weight

IN_SAFETENSORS = re.compile(
    r"(?:model\.)?(?:visual|vision_tower|vision_model|mm_projector|connector)\."
)
_LAYER = re.compile(r"(?:encoder\.)?(?:blocks|layers|blk)\.(\d+)\.(.*)")
# Each name, and those that Qwen, Kimi, SmolVLM and GGUF have for it.
_OUTER = {
    "patch_embd": ("patch_embed.proj", "encoder.patch_embed.proj", "embeddings.patch_embedding"),
    "patch_embd.1": ("patch_embd.weight.1",),
    "position_embd": ("pos_embed", "patch_embed.pos_emb", "embeddings.position_embedding"),
    "post_ln": ("merger.norm", "encoder.final_layernorm", "post_layernorm"),
    "mm.norm": ("pre_norm", "mm.input_norm"),
    "mm.up": ("merger.linear_fc1", "proj.0", "mm.0", "mm.1"),
    "mm.out": ("merger.linear_fc2", "proj.2", "modality_projection.proj", "mm.2", "mm.model.fc"),
}
_WITHIN_LAYER = {
    "ln1": ("norm0", "norm1", "layer_norm1"),
    "attn_qkv": ("attn.qkv", "wqkv"),
    **{f"attn_{part}": (f"self_attn.{part}_proj",) for part in "qkv"},
    "attn_out": ("attn.proj", "wo", "self_attn.out_proj"),
    "ln2": ("norm2", "layer_norm2"),
    "ffn_up": ("mlp.linear_fc1", "mlp.fc0", "mlp.fc1"),
    "ffn_down": ("mlp.linear_fc2", "mlp.fc2"),
}
_NAMES = {own: name for name, owns in (_OUTER | _WITHIN_LAYER).items() for own in owns}
_FROM_ZERO = {"norm1": "ln2", "mlp.fc1": "ffn_down"}  # Kimi numbers a layer's parts so
_JOINED = {f"attn_qkv{end}": [f"attn_{part}{end}" for part in "qkv"] for end in ("", ".bias")}
_FOR_VIDEO = re.compile(r"time_weight|position_embd_time|time_embd")


def checked_tower(
    source: Path, kind: TowerKind, spec: VisionSpec, saved: Mapping[str, StoredTensor]
) -> tuple[VisionSpec, dict[str, StoredTensor]]:
    """The spec gains its grid of positions, which only their tensor tells in every format."""
    require_whole_files(saved.values())
    names = _NAMES | _FROM_ZERO if any(".norm0." in name for name in saved) else _NAMES
    found = {_usual_name(n, names): t for n, t in saved.items() if not _FOR_VIDEO.search(n)}
    for tensor in found.values():
        if tensor.format not in TYPES:
            raise unsupported(tensor.path, f"the type {tensor.format} in its vision tower")
    left = Unclaimed(source, found)
    spec = replace(spec, grid=max(math.isqrt(left.rows_of("position_embd")), 1))
    _require_runnable(source, spec)

    hidden, merged = spec.hidden, spec.hidden * spec.merge**2
    tensors = _take_patches(left, spec)
    tensors["position_embd"] = left.take("position_embd", Weight(spec.grid**2, hidden))
    ends = {
        "post_ln": Weight(1, hidden),
        "mm.norm": Weight(1, hidden),
        "mm.up": Weight(merged, merged),
        "mm.out": Weight(spec.out_dims, merged),
    }
    wanted = _with_biases({name: ends[name] for name in ("post_ln", *kind.merger)})
    if "mm.up" not in wanted:  # a lone projection has none
        del wanted["mm.out.bias"]
    tensors |= {name: left.take(name, weight) for name, weight in wanted.items()}
    for index in range(spec.layers):
        tensors |= _take_layer(left.within(f"blk.{index}."), spec)
    for name, tensor in left.tensors.items():
        raise unsupported(tensor.path, f"the tensor {name} in its vision tower")
    return spec, tensors


def _usual_name(name: str, names: Mapping[str, str]) -> str:
    name = IN_SAFETENSORS.sub("", name, 1).removeprefix("v.").removesuffix(".weight")
    module, bias = name.removesuffix(".bias"), ".bias" * name.endswith(".bias")
    if layer := _LAYER.fullmatch(module):
        return f"blk.{layer[1]}.{names.get(layer[2], layer[2])}{bias}"
    return names.get(module, module) + bias


def _require_runnable(source: Path, spec: VisionSpec) -> None:
    if spec.hidden % 32 or spec.hidden % (4 * spec.heads):
        raise unsupported(source, f"a vision tower of {spec.heads} heads in {spec.hidden} values")
    if isinstance(cut := spec.sizing, Cut) and not (
        cut.tile_side // spec.patch == spec.grid and spec.grid % spec.merge == 0
    ):
        raise unsupported(source, "tiles that do not fit its vision tower's positions")


def _with_biases(weights: dict[str, Weight]) -> dict[str, Weight]:
    sizes = {name: w.columns if w.rows == 1 else w.rows for name, w in weights.items()}
    return weights | {f"{name}.bias": Weight(1, size) for name, size in sizes.items()}


def _take_patches(left: Unclaimed, spec: VisionSpec) -> dict[str, StoredTensor]:
    """Convolutions, as one row each. Qwen's covers two frames, which a GGUF keeps apart."""
    frames = max(left.rows_of("patch_embd") // (spec.hidden * 3 * spec.patch), 1)
    whole = Weight(1, spec.hidden * 3 * frames * spec.patch**2)
    wanted = {"patch_embd": whole, "patch_embd.bias": Weight(1, spec.hidden)}
    if "patch_embd.1" in left:
        wanted["patch_embd.1"] = whole
    return {name: left.take(name, weight) for name, weight in wanted.items()}


def _take_layer(layer: Unclaimed, spec: VisionSpec) -> dict[str, StoredTensor]:
    hidden, inner = spec.hidden, spec.inner
    if hidden != inner == layer.rows_of("ffn_down"):  # as in llama.cpp's first files for SmolVLM
        for up, down in ("ffn_up", "ffn_down"), ("ffn_up.bias", "ffn_down.bias"):
            for name, tensor in ((up, layer.drop(down)), (down, layer.drop(up))):
                if tensor:
                    layer.put(name, tensor)
    wanted = _with_biases(
        {
            **dict.fromkeys(("ln1", "ln2"), Weight(1, hidden)),
            **{f"attn_{part}": Weight(hidden, hidden) for part in ("q", "k", "v", "out")},
            "ffn_up": Weight(inner, hidden),
            "ffn_down": Weight(hidden, inner),
        }
    )
    split_joined(layer, _JOINED, wanted)
    return {layer.prefix + name: layer.take(name, w, padded=True) for name, w in wanted.items()}
