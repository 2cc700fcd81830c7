"""GLM-5.3-Flash: KDA, with sparse MLA in every fourth layer, and residual streams that mix."""

from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families import deepseek, hyper_connections, sparse
from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    common_config,
    norm_eps,
)
from moeray.workers.checkpoints.families.feed_forward import (
    clamped,
    limit_from_gguf,
    shared_and_routed,
    shared_and_routed_from_gguf,
)
from moeray.workers.checkpoints.families.qwen_next import ATTENDING, RECURRENT, interleave
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.models.mixers import pooled_latent
from moeray.workers.models.mixers.kda import KdaSpec
from moeray.workers.models.mixers.latent import LatentSpec
from moeray.workers.models.mixers.pooled import PooledIndexerSpec
from moeray.workers.models.mixers.sparse import INDEXER_TENSORS
from moeray.workers.spec import Rope

_DEFAULTS = {"rms_norm_eps": 1e-5, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
_NO_ROPE = Rope(0, 10_000.0, adjacent_pairs=True)
# The published names of KDA's settings, within `linear_attn_config`.
_KDA_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


def design(config: Fields) -> Design:
    config = config.with_defaults(**_DEFAULTS)
    config.require("mhc", True)
    config.require("qk_rope_head_dim", 0)
    dense = deepseek.latent_with(config, _NO_ROPE)
    mixers = interleave(config, _kda(config), _sparse(config, dense))
    experts = replace(shared_and_routed(config), activation=clamped(config, 10))
    streams = replace(hyper_connections.hyper_connections(config, "mean"), in_mtp=False)
    found = assemble(config, mixers, experts, streams=streams)
    # The MTP layer's rows lie one position late, which would split its groups. It attends to all.
    spares = *INDEXER_TENSORS, pooled_latent.GATE, pooled_latent.BIASES
    return replace(found, mtp_mixer=dense, mtp_spares=spares)


def _kda(config: Fields) -> KdaSpec:
    published = Fields(config.path, config.get("linear_attn_config", dict, {}))
    given = {ours: published.values[key] for key, ours in _KDA_KEYS.items() if key in published}
    if "gate_lower_bound" not in published:
        published.require("safe_gate", True)
    # A null here means decays without a floor, so it does not count as absent.
    own = Fields(config.path, {"linear_lower_bound": -5.0} | config.values | given)
    if (floor := own.get("linear_lower_bound", float, 0.0)) >= 0:
        raise own.invalid("linear_lower_bound", "below zero")
    heads, dims = own.positive("linear_num_heads", 64), own.positive("linear_head_dim", 128)
    taps = own.positive("linear_conv_kernel_dim", 4)
    return KdaSpec(heads, heads, dims, taps, norm_eps(config), silu_gate=False, decay_floor=floor)


def _sparse(config: Fields, dense: LatentSpec) -> pooled_latent.PooledLatentSpec:
    config.positive("q_lora_rank")  # the indexer's queries come from that latent
    config.require("index_kpool_always_select_tail", True)
    config.require("index_topk_freq", 0, 1)
    config.require("index_topk_pattern")
    if any(kind != "full" for kind in config.get("indexer_types", list, [])):
        raise config.invalid("indexer_types", "full for each layer")
    group = config.positive("index_kpool")
    top, rest = divmod(config.positive("index_topk"), group)
    if rest:
        raise config.invalid("index_topk", f"a multiple of {group}")
    heads, dims = config.positive("index_n_heads"), config.positive("index_head_dim")
    indexer = PooledIndexerSpec(heads, dims, group, top)
    return pooled_latent.PooledLatentSpec(**vars(dense), indexer=indexer)


def convert(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    decays = {n: replace(t, conversion="minus exp") for n, t in saved.items() if "A_log" in n}
    return config, {**saved, **decays}


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    indexer, config = keys.under("attention.indexer"), common_config(keys)
    attends = keys.get("attention.head_count_kv", list)
    return {
        **config,
        **shared_and_routed_from_gguf(keys, biased=True),
        **hyper_connections.hyper_connections_from_gguf(keys),
        **sparse.indexer_from_gguf(keys),
        "indexer_types": ["full" if own else "shared" for own in indexer.get("types", list, [])],
        "index_kpool": indexer.positive("kpool"),
        "index_kpool_always_select_tail": indexer.get("kpool_select_tail", bool, True),
        "swiglu_limit": limit_from_gguf(keys),
        "layer_types": [ATTENDING[0] if heads else RECURRENT for heads in attends],
        "linear_num_heads": config["num_attention_heads"],
        "linear_head_dim": keys.positive("kda.head_dim"),
        "linear_conv_kernel_dim": keys.positive("ssm.conv_kernel"),
        "linear_lower_bound": keys.get("kda.gate_lower_bound", float),
        "q_lora_rank": keys.positive("attention.q_lora_rank"),
        "kv_lora_rank": keys.positive("attention.kv_lora_rank"),
        "qk_rope_head_dim": keys.count("rope.dimension_count"),
        "qk_nope_head_dim": keys.positive("attention.key_length_mla"),
        "v_head_dim": keys.positive("attention.value_length_mla"),
    }


_DECAY = {"f_a_proj": "ssm_f_a", "f_b_proj": "ssm_f_b", "A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
_TENSOR_NAMES = {
    **sparse.TENSOR_NAMES,
    **hyper_connections.TENSOR_NAMES,
    **{f"self_attn.{at}{name}": to for name, to in _DECAY.items() for at in ("", "forget_gate.")},
    **{f"self_attn.{part}_conv1d": f"ssm_conv1d_{part}" for part in "qkv"},
    **{f"self_attn.g_{part}_proj": f"ssm_g_{part}" for part in "ab"},
    "self_attn.conv1d": "ssm_conv1d",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
    "self_attn.indexer.index_kpool_compress_gate": pooled_latent.GATE,
    "self_attn.indexer.index_kpool_compress_ape": pooled_latent.BIASES,
}
GLM_FLASH = Family(
    ("glm5_next_text",), ("glm5-next", "glm5next"), design, config_from_gguf, _TENSOR_NAMES, convert
)
