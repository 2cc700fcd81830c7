"""DeepSeek V4: windows beside compressed rows, and residual streams that mix."""

from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families import hyper_connections, sparse
from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    common_config,
    layer_count,
    norm_eps,
)
from moeray.workers.checkpoints.families.feed_forward import FeedForward, clamped, limit_from_gguf
from moeray.workers.checkpoints.families.rope import read_rope
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.models.mixers.compressed import CompressedSpec
from moeray.workers.models.mixers.row_indexer import RowIndexerSpec
from moeray.workers.spec import Rope, Routing

_SLIDING, _SPARSE = "sliding_attention", "compressed_sparse_attention"
_GROUPS = {_SLIDING: 0, _SPARSE: 4, "heavily_compressed_attention": 128}
_ROOT_OF_SOFTPLUS = 4  # as GGUF numbers it


def design(config: Fields) -> Design:
    window, compressed = attention(config, normed_queries=True)
    compressed = replace(compressed, biased=True)
    indexed = replace(compressed, overlaps=True, indexer=indexer(config, compresses=True))
    rates = Fields(config.path, config.get("compress_rates", dict, {}))
    mixers = [
        window
        if kind == _SLIDING
        else replace(
            indexed if kind == _SPARSE else compressed, group=rates.positive(kind, _GROUPS[kind])
        )
        for kind in _layer_kinds(config)
    ]
    streams = hyper_connections.hyper_connections(config, "learned")
    experts = feed_forward(config, _token_layers(config))
    found = assemble(config.without("sliding_window"), mixers, experts, streams=streams)
    return replace(found, mtp_mixer=replace(window, first=1))


def attention(config: Fields, normed_queries: bool) -> tuple[CompressedSpec, CompressedSpec]:
    """For layers with only a window, and for those with compressed rows, whose rope differs."""
    config.require("attention_bias", False)
    config.require("num_key_value_heads", 1)
    heads, groups = config.positive("num_attention_heads"), config.positive("o_groups")
    if heads % groups:
        raise config.invalid("o_groups", f"a divisor of {heads}")
    plain, stretched = _ropes(config)
    window = CompressedSpec(
        heads=heads,
        dims=config.positive("head_dim"),
        query_rank=config.positive("q_lora_rank"),
        output_groups=groups,
        output_rank=config.positive("o_lora_rank"),
        window=config.positive("sliding_window"),
        rope=plain,
        norm_eps=norm_eps(config),
        normed_queries=normed_queries,
    )
    if plain.dims > (most := min(window.dims, config.positive("index_head_dim"))):
        raise config.invalid("qk_rope_head_dim", f"at most {most}")
    return window, replace(window, rope=stretched)


def indexer(config: Fields, compresses: bool) -> RowIndexerSpec:
    sizes = (config.positive(f"index_{key}") for key in ("n_heads", "head_dim", "topk"))
    heads, dims, top = sizes
    return RowIndexerSpec(heads, dims, top, compresses)


def feed_forward(config: Fields, token_layers: int = 0) -> FeedForward:
    config.require("scoring_func", "sqrtsoftplus")
    config.require("gate_temp", 1)
    routing = Routing(
        experts=config.positive("n_routed_experts"),
        active=config.positive("num_experts_per_tok"),
        scoring="sqrtsoftplus",
        normalize=config.get("norm_topk_prob", bool, True),
        scale=config.get("routed_scaling_factor", float, 1.5),
        token_layers=token_layers,
    )
    width = config.positive("moe_intermediate_size")
    shared = width * config.count("n_shared_experts", 1)
    return FeedForward(routing, width, shared, activation=clamped(config, 10))


def _ropes(config: Fields) -> tuple[Rope, Rope]:
    """Only the second has YaRN, and without its amplitude. transformers saves the two apart."""
    given = Fields(config.path, config.get("rope_parameters", dict, {}))
    theta = given.get("rope_theta", float, config.get("rope_theta", float, 10_000.0))
    main, compress = {"rope_theta": theta}, given.values
    if "main" in given:
        main, compress = given.get("main", dict), given.get("compress", dict)
    else:
        compress = compress | {"rope_theta": config.get("compress_rope_theta", float, 160_000.0)}

    def read(source: Fields, settings: dict[str, Any]) -> Rope:
        own = {"attention_factor": 1.0} | settings | {"partial_rotary_factor": 1}
        source = Fields(config.path, source.values | {"rope_parameters": own})
        return read_rope(source, config.positive("qk_rope_head_dim"), adjacent_pairs=True)[0]

    return read(config.without("rope_scaling"), main), read(config, compress)


def _layer_kinds(config: Fields) -> list[str]:
    layers, key = layer_count(config), "layer_types"
    if key in config:
        kinds = config.get(key, list)
    else:
        key, named = "compress_ratios", {str(group): kind for kind, group in _GROUPS.items()}
        kinds = [named.get(str(group)) for group in config.get(key, list)]
    if len(kinds) < layers or any(kind not in tuple(_GROUPS) for kind in kinds[:layers]):
        raise config.invalid(key, "a window, or groups of 4 or 128, for each layer")
    return kinds[:layers]


def _token_layers(config: Fields) -> int:
    if "mlp_layer_types" in config:  # any other order shows as a missing tensor
        return config.get("mlp_layer_types", list).count("hash_moe")
    return min(config.count("num_hash_layers", 3), layer_count(config))


def convert(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    def usual(name: str) -> str:
        weight = name.removesuffix(".scale") + ".weight"
        return f"{weight}_scale" if name.endswith(".scale") and weight in saved else name

    return config, {usual(name): tensor for name, tensor in saved.items()}


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    """Some files count an MTP layer that they do not hold."""
    keys.require("expert_gating_func", _ROOT_OF_SOFTPLUS)
    attending, width = keys.under("attention"), keys.positive("expert_feed_forward_length")
    rest = keys.without("attention.sliding_window").with_defaults(feed_forward_length=width)
    if not any(name.endswith("nextn.enorm") for name in tensors):
        rest = rest.without("nextn_predict_layers")
    return {
        **common_config(rest),
        **hyper_connections.hyper_connections_from_gguf(keys),
        **sparse.indexer_from_gguf(keys),
        "head_dim": attending.positive("key_length"),
        "qk_rope_head_dim": keys.positive("rope.dimension_count"),
        "q_lora_rank": attending.positive("q_lora_rank"),
        "o_groups": attending.positive("output_group_count"),
        "o_lora_rank": attending.positive("output_lora_rank"),
        "sliding_window": attending.positive("sliding_window"),
        "compress_ratios": attending.get("compress_ratios", list),
        "compress_rope_theta": attending.get("compress_rope_freq_base", float),
        "num_hash_layers": keys.count("hash_layer_count"),
        "moe_intermediate_size": width,
        "n_routed_experts": keys.positive("expert_count"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "num_experts_per_tok": keys.positive("expert_used_count"),
        "norm_topk_prob": keys.get("expert_weights_norm", bool),
        "routed_scaling_factor": keys.get("expert_weights_scale", float),
        "swiglu_limit": limit_from_gguf(keys),
    }


_HEAD = "fn", "base", "scale"
_COMPRESSOR = {"wkv": "kv", "wgate": "gate", "ape": "ape", "norm": "norm"}
_ATTENTION = {"wq_a": "q_a", "q_norm": "q_a_norm", "wq_b": "q_b", "wkv": "kv", "attn_sink": "sinks"}
_ATTENTION |= {"kv_norm": "kv_a_norm", "norm": "kv_a_norm", "wo_a": "output_a", "wo_b": "output_b"}
_SHARED = {"w1": "gate", "w3": "up", "w2": "down"}
TENSOR_NAMES = {
    **{f"attn.{name}": f"attn_{ours}" for name, ours in _ATTENTION.items()},
    **{f"attn.compressor.{n}": f"attn_compressor_{to}" for n, to in _COMPRESSOR.items()},
    **{f"attn.indexer.compressor.{n}": f"indexer_compressor_{to}" for n, to in _COMPRESSOR.items()},
    "attn.indexer.wq_b": "indexer.attn_q_b",
    "attn.indexer.weights_proj": "indexer.proj",
    "ffn.gate": "ffn_gate_inp",
    "ffn.gate.bias": "exp_probs_b",
    **dict.fromkeys(("ffn.gate.bias_vl", "exp_probs_b_vl.bias"), "exp_probs_b_vl"),
    "ffn.gate.tid2eid": "ffn_gate_tid2eid",
    **{f"ffn.shared_experts.{name}": f"ffn_{ours}_shexp" for name, ours in _SHARED.items()},
    # Under `mtp.`:
    **{name: f"nextn.{name}" for name in ("e_proj", "h_proj", *(f"hc_head_{n}" for n in _HEAD))},
    "norm": "nextn.shared_head_norm",
    "emb.tok_emb": "nextn.embed_tokens",
    "head": "nextn.shared_head_head",
    # Outside the layers:
    "model.embed": "token_embd",
    "model.head": "output",
    **{f"model.hc_head{gap}{part}": f"output_hc_{part}" for part in _HEAD for gap in ("_", ".hc_")},
}
DEEPSEEK_V4 = Family(
    model_types=("deepseek_v4",),
    gguf_architectures=("deepseek4",),
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names=TENSOR_NAMES,
    convert=convert,
    mtp_file_names={f"output_hc_{part}": f"nextn.hc_head_{part}" for part in _HEAD},
)
