"""Rope settings, in the spellings of transformers 4, transformers 5 and GGUF."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from moeray.workers.checkpoints.files import Fields, unsupported
from moeray.workers.models.rope import frequencies
from moeray.workers.spec import Rope, Yarn

_MOST_DIMS = 4096  # a header can claim any size


def read_rope(
    config: Fields, dims: int, adjacent_pairs: bool, partial: bool = False
) -> tuple[Rope, float]:
    """The rope, and the factor by which YaRN multiplies MLA's scores.

    If `partial`, the settings may turn fewer than `dims` values.
    """
    rope = _settings(config)
    rope.require("rope_type", "default", "yarn", "llama3")
    if not partial:
        rope.require("partial_rotary_factor", 1)
    if not 1 / dims <= (share := rope.get("partial_rotary_factor", float)) <= 1:
        raise rope.invalid("partial_rotary_factor", "above 0 and at most 1")
    if (theta := rope.get("rope_theta", float)) <= 1:
        raise rope.invalid("rope_theta", "above 1")
    plain = Rope(round(dims * share), theta, adjacent_pairs)
    plain = replace(plain, stretches=_stretches(rope, plain))
    if rope.get("rope_type", str) != "yarn":
        return plain, 1.0
    yarn, gain = _yarn(rope, config.positive("max_position_embeddings"))
    return replace(plain, yarn=yarn), gain


def read_sections(config: Fields) -> tuple[int, ...]:
    """M-RoPE's. GGUF lists a fourth, which is empty."""
    rope = _settings(config)
    sections = rope.get("mrope_section", list, [11, 11, 10])[:3]
    if len(sections) < 3 or any(type(pairs) is not int or pairs < 0 for pairs in sections):
        raise rope.invalid("mrope_section", "three counts of pairs")
    return tuple(sections)


def _settings(config: Fields) -> Fields:
    """Model cards tell users to add `rope_scaling`, also to a file that has `rope_parameters`."""
    values: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": config.get("rope_theta", float, 10_000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", float, 1.0),
    }
    for key in ("rope_parameters", "rope_scaling"):
        given = Fields(config.path, config.get(key, dict, {}))
        if "full_attention" in given:  # by the kind of layer
            given = given.section("full_attention")
        given = given.with_defaults(rope_type=given.values.get("type"))
        values |= {name: value for name, value in given.values.items() if value is not None}
        untyped = "rope_type" not in given and values["rope_type"] == "default"
        if untyped and given.get("factor", float, 1.0) != 1:
            raise config.invalid(key, 'given a rope_type, such as "yarn", for its factor')
    if (key := "original_max_position_embeddings") in config:  # transformers prefers this one
        values[key] = config.values[key]
    return Fields(config.path, values)


def _stretches(rope: Fields, plain: Rope) -> tuple[float, ...]:
    """Llama 3 slows the pairs that turn rarely in its original context. GGUF lists by how much."""
    if rope.get("rope_type", str) != "llama3":
        listed = rope.get("rope_freqs", list, [])
        sound = all(isinstance(value, float) and 0 < value < math.inf for value in listed)
        if not sound or len(listed) not in (0, plain.dims // 2):
            raise rope.invalid("rope_freqs", "a positive factor for each pair")
        return tuple(listed)
    if plain.dims > _MOST_DIMS:
        raise unsupported(rope.path, f"heads of more than {_MOST_DIMS} values")
    few, many = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    if many <= few:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    turns = rope.positive("original_max_position_embeddings") * frequencies(plain) / (2 * math.pi)
    kept = np.clip((turns - few) / (many - few), 0, 1)
    return tuple((1 / (kept + (1 - kept) / _factor(rope))).tolist())


def _factor(rope: Fields) -> float:
    if (factor := rope.get("factor", float)) < 1:
        raise rope.invalid("factor", "at least 1")
    return factor


def _yarn(rope: Fields, context: int) -> tuple[Yarn, float]:
    factor = _factor(rope)

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(factor)

    mscale, all_dims = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    for key in ("mscale", "mscale_all_dim", "beta_fast", "beta_slow"):
        if rope.get(key, float, 0.0) < 0:
            raise rope.invalid(key, "zero or more")
    amplitude = gain(mscale) / gain(all_dims) if mscale and all_dims else gain(1)
    yarn = Yarn(
        factor,
        rope.positive("original_max_position_embeddings", context),
        rope.get("beta_fast", float, 0.0) or Yarn.beta_fast,
        rope.get("beta_slow", float, 0.0) or Yarn.beta_slow,
        rope.get("attention_factor", float, amplitude),
        rope.get("truncate", bool, True),
    )
    return yarn, gain(all_dims) ** 2


def rope_from_gguf(rope: Fields) -> dict[str, Any]:
    rope.require("scaling.type", "none", "yarn")
    rope.require("scale_linear", 0, 1)
    rope.require("scaling.attn_factor", 1)
    rope.require("scaling.yarn_ext_factor", 1)
    values: dict[str, Any] = {"rope_theta": rope.get("freq_base", float, 10_000.0)}
    if "dimension_sections" in rope:
        values["mrope_section"] = rope.get("dimension_sections", list)
    scaling = rope.under("scaling")
    if scaling.get("type", str, "none") == "none":
        scaling.require("factor", 0, 1)  # without a type, a factor means linear scaling
        return values
    optional = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
    # The converter also puts `attn_factor` under this key, as for DeepSeek-R1-0528-Qwen3-8B. That
    # is below 1 and no amplitude, and both transformers and llama.cpp ignore it.
    if scaling.get("yarn_attn_factor", float, 0.0) >= 1:
        optional["attention_factor"] = "yarn_attn_factor"
    return {
        **values,
        "rope_type": "yarn",
        "truncate": scaling.get("yarn_truncate", bool, True),
        "factor": scaling.get("factor", float),
        "original_max_position_embeddings": scaling.positive("original_context_length"),
        **{name: scaling.get(key, float) for name, key in optional.items() if key in scaling},
    }
