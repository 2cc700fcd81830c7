"""MiniMax M2."""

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
    config.require("scoring_func", "sigmoid")
    dims = config.positive("head_dim", 128)
    share = config.positive("rotary_dim", dims) / dims
    config = config.with_defaults(head_dim=dims, partial_rotary_factor=share, rope_theta=5e6)
    attention = grouped(config, norm="all", partial_rope=True)
    return assemble(
        config, every_layer(config, attention), routed(config, "intermediate_size", "sigmoid")
    )


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    keys.require("expert_gating_func", 2)
    return grouped_from_gguf(keys) | routed_from_gguf(keys)


MINIMAX = Family(
    model_types=("minimax_m2",),
    gguf_architectures=("minimax-m2",),
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names={
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.e_score_correction_bias": "exp_probs_b",
        "mlp.e_score_correction_bias": "exp_probs_b",  # as transformers 5 names it in memory
    },
)
