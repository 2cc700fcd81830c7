"""DeepSeek V4.1: a few layers make the compressed rows that all read, and tables add n-grams."""

from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families import deepseek_v4, engram
from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    layer_count,
)
from moeray.workers.checkpoints.families.hyper_connections import hyper_connections
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.models.mixers.compressed import CompressedSpec
from moeray.workers.models.mixers.row_indexer import Candidates


def design(config: Fields) -> Design:
    config.require("num_hash_layers", 0)
    return assemble(
        config.without("sliding_window"),
        _mixers(config),
        deepseek_v4.feed_forward(config),
        streams=hyper_connections(config, "lagging"),
        tables=engram.tables(config),
    )


def _mixers(config: Fields) -> list[CompressedSpec]:
    window, compressed = deepseek_v4.attention(config, normed_queries=False)
    indexer, layers = deepseek_v4.indexer(config, compresses=False), layer_count(config)
    groups = config.get("compress_ratios", list)[:layers]
    if len(groups) < layers or any(group not in (0, 1, 2) for group in groups):
        raise config.invalid("compress_ratios", "0, 1 or 2, for each layer")
    making, choosing = (config.get(f"{part}_source_layer_ids", list) for part in ("kv", "index"))
    mixers, source = [], None
    for layer, group in enumerate(map(int, groups)):
        source = layer if layer in making else source
        if not group:
            mixers.append(window)
            continue
        if source is None or groups[source] != group or source not in choosing:
            raise config.invalid("kv_source_layer_ids", f"an indexing layer like layer {layer}")
        among = _candidates(config, layer, source, choosing)
        own = replace(indexer, shared=layer not in choosing, candidates=among)
        reads = source if source < layer else None
        mixers.append(replace(compressed, group=group, source=reads, indexer=own))
    return mixers


def _candidates(config: Fields, layer: int, source: int, choosing: list[Any]) -> Candidates | None:
    key = "candidate_source_layer_id"
    if not 0 <= (first := config.get(key, int, -1)) <= layer:
        return None
    if first < source or first not in choosing:
        raise config.invalid(key, "an indexing layer, after which no layer makes rows")
    blocks, size = config.positive("candidate_topk_blocks"), config.positive("candidate_block_size")
    return Candidates(blocks, size, chosen_here=layer == first)


def convert(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    return engram.convert(*deepseek_v4.convert(config, saved))


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    indexer = keys.under("attention.indexer")
    return {
        **deepseek_v4.config_from_gguf(keys, tensors),
        **engram.config_from_gguf(keys),
        "kv_source_layer_ids": keys.get("attention.kv_source_layers", list),
        "index_source_layer_ids": indexer.get("source_layers", list),
        "candidate_source_layer_id": indexer.get("candidate_source_layer", int, -1),
        "candidate_topk_blocks": indexer.count("candidate_top_k_blocks"),
        "candidate_block_size": indexer.count("candidate_block_size"),
    }


DEEPSEEK_V41 = Family(
    model_types=("deepseek_v41", "deepseek_v41_text"),
    gguf_architectures=("deepseek41",),
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names={
        **deepseek_v4.TENSOR_NAMES,
        **engram.TENSOR_NAMES,
        "attn.indexer.wk": "indexer.attn_k",
        "attn.indexer.k_norm": "indexer.k_norm",
    },
    convert=convert,
    complete=engram.complete,
)
