"""IBM Granite MoE."""

from collections.abc import Collection
from typing import Any

from moeray.workers.checkpoints.families.family import Design, Family, common_config, common_spec
from moeray.workers.checkpoints.families.rope import read_rope
from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.spec import GroupedAttention, Routing


def design(config: Fields) -> Design:
    heads = config.positive("num_attention_heads")
    kv_heads = config.positive("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of {heads}")
    dims = config.positive("head_dim", config.positive("hidden_size") // heads)
    rope, _ = read_rope(config, dims, config.get("rope_interleave", bool, False))
    spec = common_spec(
        config,
        dense_layers=0,
        attention=GroupedAttention(
            heads, kv_heads, dims, config.get("attention_multiplier", float, 1.0)
        ),
        rope=rope,
        # A softmax over the best logits equals the best of a softmax, normalized.
        routing=Routing(
            config.positive("num_local_experts"),
            config.positive("num_experts_per_tok"),
            "softmax",
            normalize=True,
        ),
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        residual_scale=config.get("residual_multiplier", float, 1.0),
        logit_scale=1 / (config.get("logits_scaling", float, 1.0) or 1.0),
    )
    tied = config.get("tie_word_embeddings", bool, False)
    return Design(spec, tied, expert_width=config.positive("intermediate_size"))


def config_from_gguf(keys: Fields, tensors: Collection[str]) -> dict[str, Any]:
    config = common_config(keys)
    heads = config["num_attention_heads"]
    dims = keys.positive("attention.key_length", config["hidden_size"] // heads)
    keys.require("rope.dimension_count", dims)
    return config | {
        "head_dim": dims,
        "num_key_value_heads": keys.positive("attention.head_count_kv", heads),
        "num_local_experts": keys.positive("expert_count"),
        "rope_interleave": True,  # the converter reorders the rows of queries and keys
        "attention_multiplier": keys.get("attention.scale", float, dims**-0.5),
        "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
        "residual_multiplier": keys.get("residual_scale", float, 1.0),
        "logits_scaling": keys.get("logit_scale", float),
    }


GRANITE = Family(
    model_types=("granitemoe",),
    gguf_architecture="granitemoe",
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
