"""GLM-4.5, 4.6 and 4.7. GLM-4.7-Flash is built like DeepSeek instead."""

from typing import Any

from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    every_layer,
)
from moeray.workers.checkpoints.families.feed_forward import (
    shared_and_routed,
    shared_and_routed_from_gguf,
)
from moeray.workers.checkpoints.families.grouped import grouped, grouped_from_gguf
from moeray.workers.checkpoints.files import Fields


def design(config: Fields) -> Design:
    config = config.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5)
    attention = grouped(
        config,
        bias=config.get("attention_bias", bool, False),
        norm="each" if config.get("use_qk_norm", bool, False) else None,
        partial_rope=True,
    )
    return assemble(config, every_layer(config, attention), shared_and_routed(config))


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    return {
        **grouped_from_gguf(keys),
        **shared_and_routed_from_gguf(keys, biased=True),
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm" in tensors,
    }


GLM = Family(
    model_types=("glm4_moe",),
    gguf_architectures=("glm4moe",),
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names={"post_attention_norm": "ffn_norm"},
)
