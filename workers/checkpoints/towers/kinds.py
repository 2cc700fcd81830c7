"""The kinds of tower, and their settings in either format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from moeray.workers.checkpoints.files import Fields
from moeray.workers.spec import Cut, Padded, PatchRope, Rounded, VisionSpec

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_HALF = (0.5, 0.5, 0.5)
_LONGEST_SIDE = 4096  # transformers cuts no larger picture into tiles
# Each of a spec's sizes: its names in `vision_config`, and its name in GGUF.
_SIZES = {
    "layers": (("vt_num_hidden_layers", "depth", "num_hidden_layers"), "block_count"),
    "hidden": (("vt_hidden_size", "hidden_size"), "embedding_length"),
    "heads": (
        ("vt_num_attention_heads", "num_heads", "num_attention_heads"),
        "attention.head_count",
    ),
    "inner": (("vt_intermediate_size", "intermediate_size"), "feed_forward_length"),
    "patch": (("patch_size",), "patch_size"),
}


@dataclass(frozen=True)
class TowerKind:
    model_types: tuple[str, ...]
    gguf_architectures: tuple[str, ...]  # of the language model
    projector: str  # an mmproj file's name for the kind
    published: VisionSpec  # stands in for what a file does not say
    merger: tuple[str, ...]  # what follows the last layer's norm
    # The rest of the spec: from config.json and the processor's settings, or from `clip.vision`.
    from_config: Callable[[VisionSpec, Fields, Fields], VisionSpec]
    from_gguf: Callable[[VisionSpec, Fields], VisionSpec]

    def read_folder(self, config: Fields) -> VisionSpec:
        own, processor = config.section("vision_config"), _processor(config)
        own.require("hidden_act", "gelu_pytorch_tanh")
        for step in ("do_resize", "do_rescale", "do_normalize"):
            processor.require(step, True)
        processor.require("rescale_factor", 1 / 255)
        sizes = {
            field: next((own.positive(k) for k in keys if k in own), getattr(self.published, field))
            for field, (keys, _) in _SIZES.items()
        }
        return self.from_config(self._sized(processor, **sizes), config, processor)

    def read_mmproj(self, keys: Fields) -> VisionSpec:
        sizes = {field: keys.positive(key) for field, (_, key) in _SIZES.items()}
        eps = keys.get("attention.layer_norm_epsilon", float, self.published.norm_eps)
        return self.from_gguf(self._sized(keys, norm_eps=eps, **sizes), keys)

    def _sized(self, colours: Fields, **sizes: Any) -> VisionSpec:
        mean, deviation = (_colours(colours, key) for key in ("image_mean", "image_std"))
        if min(deviation) <= 0:
            raise colours.invalid("image_std", "positive")
        return replace(self.published, mean=mean, deviation=deviation, **sizes)


def _processor(config: Fields) -> Fields:
    older, newer = (Fields.optional(config.path.with_name(name)) for name in PROCESSOR_FILES)
    if "image_processor" in newer:
        return newer.section("image_processor")
    return older.section("media_proc_cfg") if "media_proc_cfg" in older else older


def _colours(settings: Fields, key: str) -> tuple[float, ...]:
    values = settings.get(key, list, [*_HALF])
    if len(values) != 3 or any(type(value) not in (int, float) for value in values):
        raise settings.invalid(key, "three numbers")
    return tuple(map(float, values))


def _within(settings: Fields, key: str) -> Fields:
    return Fields(settings.path, settings.get(key, dict, {}))


def _rope(spec: VisionSpec, own: Fields) -> PatchRope:
    assert spec.rope
    rope = _within(own, "rope_parameters")
    if (theta := rope.get("rope_theta", float, spec.rope.theta)) <= 1:
        raise rope.invalid("rope_theta", "above 1")
    return replace(spec.rope, theta=theta)


_QWEN_PIXELS = Rounded(256**2, 4096**2)


def _qwen(spec: VisionSpec, config: Fields, processor: Fields) -> VisionSpec:
    own, size = config.section("vision_config"), _within(processor, "size")
    own.require("deepstack_visual_indexes", [])
    processor.require("resample", 3)
    sizing = Rounded(
        processor.positive("min_pixels", size.positive("shortest_edge", _QWEN_PIXELS.least_pixels)),
        processor.positive("max_pixels", size.positive("longest_edge", _QWEN_PIXELS.most_pixels)),
    )
    merge = own.positive("spatial_merge_size", spec.merge)
    return replace(spec, sizing=sizing, merge=merge, rope=_rope(spec, own))


def _qwen_gguf(spec: VisionSpec, keys: Fields) -> VisionSpec:
    sizing = Rounded(
        keys.positive("image_min_pixels", _QWEN_PIXELS.least_pixels),
        keys.positive("image_max_pixels", _QWEN_PIXELS.most_pixels),
    )
    return replace(spec, sizing=sizing, merge=keys.positive("spatial_merge_size", spec.merge))


_KIMI_PATCHES = Padded(16384, 512)


def _kimi(spec: VisionSpec, config: Fields, processor: Fields) -> VisionSpec:
    """Its publisher's names come first, and then those of transformers."""
    own = config.section("vision_config")
    own.require("merge_kernel_size", [spec.merge] * 2)
    own.require("projector_hidden_act", "gelu")
    own.require("projector_ln_eps", spec.norm_eps)
    processor.require("fixed_output_tokens")
    patches = processor.positive("max_patches", _KIMI_PATCHES.most_patches)
    along = _within(processor, "size").positive("max_height", _KIMI_PATCHES.most_along_side)
    sizing = Padded(
        processor.positive("in_patch_limit", patches),
        processor.positive("patch_limit_on_one_side", along),
    )
    return replace(spec, sizing=sizing, rope=_rope(spec, own))


def _kimi_gguf(spec: VisionSpec, keys: Fields) -> VisionSpec:
    """The converter reorders the rows of queries and keys."""
    assert spec.rope
    keys.require("projector.scale_factor", spec.merge)
    pixels = keys.positive("image_max_pixels", _KIMI_PATCHES.most_patches * spec.patch**2)
    sizing = replace(_KIMI_PATCHES, most_patches=max(pixels // spec.patch**2, 1))
    return replace(spec, sizing=sizing, rope=replace(spec.rope, order="columns first"))


def _smolvlm(spec: VisionSpec, config: Fields, processor: Fields) -> VisionSpec:
    own = config.section("vision_config")
    processor.require("do_image_splitting", True)
    processor.require("resample", 1)
    side = own.positive("image_size")
    processor.require("max_image_size", {"longest_edge": side})
    longest = _within(processor, "size").positive("longest_edge", 4 * side)
    spec = replace(spec, norm_eps=own.get("layer_norm_eps", float, spec.norm_eps))
    return _in_tiles(spec, longest, side, config.positive("scale_factor", 2))


def _smolvlm_gguf(spec: VisionSpec, keys: Fields) -> VisionSpec:
    side = keys.positive("image_size")
    longest = keys.positive("preproc_image_size", 4 * side)
    return _in_tiles(spec, longest, side, keys.positive("projector.scale_factor"))


def _in_tiles(spec: VisionSpec, longest: int, side: int, merge: int) -> VisionSpec:
    return replace(spec, sizing=Cut(min(longest, _LONGEST_SIDE), side), merge=merge)


_QWEN = VisionSpec(
    "<|image_pad|>",
    _QWEN_PIXELS,
    _HALF,
    _HALF,
    patch=16,
    merge=2,
    layers=27,
    hidden=1152,
    heads=16,
    inner=4304,
    norm_eps=1e-6,
    grid=48,
    interpolation="bilinear",
    rope=PatchRope(10_000.0, adjacent_pairs=False, order="rows first"),
    out_dims=0,  # the language model's
)
_KIMI = replace(
    _QWEN,
    placeholder="<|media_pad|>",
    sizing=_KIMI_PATCHES,
    patch=14,
    norm_eps=1e-5,
    grid=64,
    interpolation="bicubic",
    rope=PatchRope(10_000.0, adjacent_pairs=True, order="alternating"),
)
_SMOLVLM = replace(_QWEN, placeholder="<image>", layers=12, inner=3072, rope=None)
KINDS = (
    TowerKind(
        ("qwen3_5", "qwen3_5_moe", "qwen4_exp"),
        ("qwen35", "qwen35moe", "qwen4exp"),
        "qwen3vl_merger",
        _QWEN,
        ("mm.up", "mm.out"),
        _qwen,
        _qwen_gguf,
    ),
    TowerKind(
        ("kimi_k25",),
        ("deepseek2",),
        "kimik25",
        _KIMI,
        ("mm.norm", "mm.up", "mm.out"),
        _kimi,
        _kimi_gguf,
    ),
    TowerKind(
        ("idefics3", "smolvlm"),
        ("llama",),
        "idefics3",
        _SMOLVLM,
        ("mm.out",),
        _smolvlm,
        _smolvlm_gguf,
    ),
)
