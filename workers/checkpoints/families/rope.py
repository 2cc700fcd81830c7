"""Rope settings, in the spellings of transformers 4, transformers 5 and GGUF."""

import math
from typing import Any

from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.spec import Rope, Yarn


def read_rope(config: Fields, dims: int, adjacent_pairs: bool) -> tuple[Rope, float]:
    """The rope, and the factor by which YaRN multiplies MLA's scores."""
    values = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    rope = Fields(config.path, {"rope_type": values.get("type"), **values})
    rope.require("rope_type", "default", "yarn")
    rope.require("truncate", True)
    for fields in (rope, config):
        fields.require("partial_rotary_factor", 1)
    theta = rope.get("rope_theta", float, config.get("rope_theta", float, 10_000.0))
    if theta <= 1:
        raise (rope if "rope_theta" in rope else config).invalid("rope_theta", "above 1")
    if rope.get("rope_type", str, "default") == "default":
        return Rope(dims, theta, adjacent_pairs), 1.0

    if (factor := rope.get("factor", float)) < 1:
        raise rope.invalid("factor", "at least 1")

    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(factor)

    mscale, all_dims = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    for key in ("mscale", "mscale_all_dim", "beta_fast", "beta_slow"):
        if rope.get(key, float, 0.0) < 0:
            raise rope.invalid(key, "zero or more")
    amplitude = gain(mscale) / gain(all_dims) if mscale and all_dims else gain(1)
    yarn = Yarn(
        factor,
        rope.positive(
            "original_max_position_embeddings", config.positive("max_position_embeddings")
        ),
        rope.get("beta_fast", float, 0.0) or Yarn.beta_fast,
        rope.get("beta_slow", float, 0.0) or Yarn.beta_slow,
        rope.get("attention_factor", float, amplitude),
    )
    return Rope(dims, theta, adjacent_pairs, yarn), gain(all_dims) ** 2


def rope_from_gguf(rope: Fields) -> dict[str, Any]:
    rope.require("scaling.type", "none", "yarn")
    rope.require("scaling.attn_factor", 1)
    rope.require("scaling.yarn_ext_factor", 1)
    rope.require("scaling.yarn_truncate", True)
    values: dict[str, Any] = {"rope_theta": rope.get("freq_base", float, 10_000.0)}
    scaling = rope.under("scaling")
    if scaling.get("type", str, "none") == "none":
        scaling.require("factor", 0, 1)  # without a type, a factor means linear scaling
        return values
    optional = {
        "beta_fast": "yarn_beta_fast",
        "beta_slow": "yarn_beta_slow",
        "attention_factor": "yarn_attn_factor",
    }
    return {
        **values,
        "rope_type": "yarn",
        "factor": scaling.get("factor", float),
        "original_max_position_embeddings": scaling.positive("original_context_length"),
        **{name: scaling.get(key, float) for name, key in optional.items() if key in scaling},
    }
