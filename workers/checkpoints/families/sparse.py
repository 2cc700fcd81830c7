"""DeepSeek V3.2 and GLM-5: V3, with an indexer that chooses what each token attends to."""

from functools import partial
from typing import Any

from moeray.workers.checkpoints.families import deepseek
from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    layer_count,
)
from moeray.workers.checkpoints.families.feed_forward import shared_and_routed
from moeray.workers.checkpoints.files import Fields
from moeray.workers.models.mixers.sparse import IndexerSpec, SparseSpec

_GLM_5_2_CONTEXT = 1 << 20


def design(config: Fields, adjacent_pairs: bool) -> Design:
    config.positive("q_lora_rank")  # the indexer's queries come from that latent
    indexer = IndexerSpec(
        heads=config.positive("index_n_heads"),
        dims=config.positive("index_head_dim"),
        top=config.positive("index_topk"),
        adjacent_pairs=config.get("indexer_rope_interleave", bool, adjacent_pairs),
    )
    if indexer.dims < config.positive("qk_rope_head_dim"):
        raise config.invalid("index_head_dim", "at least qk_rope_head_dim")
    config, layers = deepseek.with_defaults(config), layer_count(config)
    latent, own = vars(deepseek.latent(config)), _choosing_layers(config, layers)
    mixers = [SparseSpec(**latent, indexer=indexer, shared=at not in own) for at in range(layers)]
    return assemble(config, mixers, shared_and_routed(config))


def _choosing_layers(config: Fields, layers: int) -> tuple[int, ...]:
    key = "indexer_types" if "indexer_types" in config else "index_topk_pattern"
    if key not in config:
        period = max(config.count("index_topk_freq"), 1)
        offset = config.positive("index_skip_topk_offset", 2)
        return tuple(i for i in range(layers) if max(i - offset + 1, 0) % period == 0)
    kinds = config.values[key] if isinstance(config.values[key], str) else config.get(key, list)
    own = tuple(i for i, kind in enumerate(kinds[:layers]) if kind in ("full", "F"))
    shared = sum(kind in ("shared", "S") for kind in kinds[:layers])
    if 0 not in own or len(own) + shared < layers:
        raise config.invalid(key, "full or shared for each layer, and full for the first")
    return own


def indexer_from_gguf(keys: Fields) -> dict[str, Any]:
    indexer = keys.under("attention.indexer")
    return {
        "index_n_heads": indexer.positive("head_count"),
        "index_head_dim": indexer.positive("key_length"),
        "index_topk": indexer.positive("top_k"),
    }


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    indexer = keys.under("attention.indexer")
    config = deepseek.config_from_gguf(keys, tensors) | indexer_from_gguf(keys)
    if "types" in indexer:
        config["indexer_types"] = ["F" if own else "S" for own in indexer.get("types", list)]
    return config


def glm_config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    """GLM-5.2's first files do not say which layers share. Only its context tells it apart."""
    config = config_from_gguf(keys, tensors)
    if config["max_position_embeddings"] >= _GLM_5_2_CONTEXT:
        config |= {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return config


TENSOR_NAMES = {
    **deepseek.DEEPSEEK.tensor_names,
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.k_norm.bias": "indexer.k_norm.bias",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
DEEPSEEK_V32 = Family(
    model_types=("deepseek_v32",),
    gguf_architectures=("deepseek32",),
    design=partial(design, adjacent_pairs=False),
    config_from_gguf=config_from_gguf,
    tensor_names=TENSOR_NAMES,
)
GLM_5 = Family(
    model_types=("glm_moe_dsa",),
    gguf_architectures=("glm-dsa",),
    design=partial(design, adjacent_pairs=True),
    config_from_gguf=glm_config_from_gguf,
    tensor_names=TENSOR_NAMES,
)
