"""IBM Granite MoE."""

from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    every_layer,
)
from moeray.workers.checkpoints.families.feed_forward import routed, routed_from_gguf
from moeray.workers.checkpoints.families.grouped import grouped, grouped_from_gguf
from moeray.workers.checkpoints.files import Fields


def design(config: Fields) -> Design:
    attention = replace(grouped(config), scale=config.get("attention_multiplier", float, 1.0))
    return assemble(
        config,
        every_layer(config, attention),
        # A softmax over the best logits equals the best of a softmax, normalized.
        routed(config, "intermediate_size", "softmax"),
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        residual_scale=config.get("residual_multiplier", float, 1.0),
        logit_scale=1 / (config.get("logits_scaling", float, 1.0) or 1.0),
    )


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    config = grouped_from_gguf(keys) | routed_from_gguf(keys)
    return config | {
        "rope_interleave": True,  # the converter reorders the rows of queries and keys
        "attention_multiplier": keys.get("attention.scale", float, config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
        "residual_multiplier": keys.get("residual_scale", float, 1.0),
        "logits_scaling": keys.get("logit_scale", float),
    }


GRANITE = Family(
    model_types=("granitemoe",),
    gguf_architectures=("granitemoe",),
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names={
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        # The same, as transformers 5 names them in memory.
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
    },
)
