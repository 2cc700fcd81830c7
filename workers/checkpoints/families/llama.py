"""Llama 3, and the dense models built like it, such as SmolLM2."""

from typing import Any

from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    every_layer,
)
from moeray.workers.checkpoints.families.feed_forward import dense
from moeray.workers.checkpoints.families.grouped import grouped, grouped_from_gguf
from moeray.workers.checkpoints.files import Fields, damaged


def design(config: Fields) -> Design:
    return assemble(config, every_layer(config, grouped(config)), dense(config))


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    keys.require("expert_count", 0)  # Mixtral's files also name this architecture
    config = grouped_from_gguf(keys)
    if (stretches := tensors.get("rope_freqs")) is not None:
        pairs = config["head_dim"] // 2
        if (stretches.rows, stretches.columns) != (1, pairs):
            raise damaged(stretches.path, f"rope_freqs does not hold {pairs} values")
        config["rope_parameters"]["rope_freqs"] = stretches.floats()[0].tolist()
    return config | {"rope_interleave": True}  # the converter reorders queries' and keys' rows


LLAMA = Family(("llama",), ("llama",), design, config_from_gguf)
