"""gpt-oss: a sliding window in every other layer, sinks, and biases everywhere."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moeray.workers.checkpoints.families.family import (
    Design,
    Family,
    Tensors,
    assemble,
    layer_count,
)
from moeray.workers.checkpoints.families.feed_forward import clamped, routed, routed_from_gguf
from moeray.workers.checkpoints.families.grouped import grouped, grouped_from_gguf
from moeray.workers.checkpoints.files import Fields, unsupported
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.models.mixers.sliding import SlidingSpec
from moeray.workers.models.weights import FLOAT_FORMATS

_KINDS = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
# Some tools save `_blocks` twice.
_EXPERTS = re.compile(r"(.*\.mlp)\.experts\.(gate_up|down)_proj(?:_blocks(?=_))?(|_\w+)")
_ENDS = {"_blocks": "exps.weight", "_scales": "exps.weight_scale"}


def design(config: Fields) -> Design:
    config = config.with_defaults(head_dim=64, rms_norm_eps=1e-5, rope_theta=150_000)
    if "rope_scaling" not in config:
        config = config.with_defaults(rope_parameters=_YARN | {"truncate": False})
    biased, layers = config.get("attention_bias", bool, True), layer_count(config)
    full = replace(grouped(config, bias=biased), sinks=True, output_bias=biased)
    sliding = SlidingSpec(**vars(full), window=config.positive("sliding_window", 128))
    kinds = config.get("layer_types", list, [*_KINDS] * layers)[:layers]
    if len(kinds) < layers or any(kind not in _KINDS for kind in kinds):
        raise config.invalid("layer_types", "sliding or full attention, for each layer")
    gain = config.get("swiglu_alpha", float, 1.702)
    experts = replace(
        routed(config, "intermediate_size", "softmax"),
        biased=True,
        activation=replace(clamped(config, 7), gain=gain, shift=1.0),
    )
    mixers = [sliding if kind == _KINDS[0] else full for kind in kinds]
    return assemble(config.without("sliding_window"), mixers, experts)


def convert(config: Fields, saved: Tensors) -> tuple[Fields, dict[str, StoredTensor]]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in saved.items():
        if match := _EXPERTS.fullmatch(name):
            parts = _expert_parts(config, tensor, match[2], match[3])
            tensors |= {f"{match[1].removesuffix('.mlp')}.ffn_{n}": part for n, part in parts}
        else:
            tensors[name] = tensor
    return config, tensors


def _expert_parts(
    config: Fields, stack: StoredTensor, matrix: str, end: str
) -> Iterator[tuple[str, StoredTensor]]:
    """Gate's and up's rows take turns. Unquantized experts are transposed."""

    def apart(tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
        if matrix == "down":
            return [("down", tensor)]
        return [("gate", tensor.alternate_rows(0)), ("up", tensor.alternate_rows(1))]

    values, floats = stack.rows * stack.columns, stack.format in FLOAT_FORMATS
    inputs = config.positive("intermediate_size" if matrix == "down" else "hidden_size")
    if end in _ENDS and not floats:
        columns = -(-inputs // 2) if end == "_blocks" else stack.columns
        stack = replace(stack, rows=values // max(columns, 1), columns=columns)
        yield from ((f"{part}_{_ENDS[end]}", tensor) for part, tensor in apart(stack))
    elif end == "_bias" and floats:
        column = replace(stack, rows=values, columns=1)
        yield from ((f"{part}_biases", tensor.transposed()) for part, tensor in apart(column))
    elif not end and floats:
        for expert, first in enumerate(range(0, stack.rows, inputs)):
            own = stack.row_range(first, min(first + inputs, stack.rows)).transposed()
            yield from ((f"{part}_exps.{expert}", tensor) for part, tensor in apart(own))
    else:
        raise unsupported(stack.path, f"{stack.format} values in experts' {matrix}_proj{end}")


def config_from_gguf(keys: Fields, tensors: Tensors) -> dict[str, Any]:
    """Older files do not say that YaRN's ramp is not rounded."""
    keys.require("attention.sliding_window_pattern", 2)
    width = keys.positive("expert_feed_forward_length")
    rest = keys.without("attention.sliding_window").with_defaults(
        **{"feed_forward_length": width, "rope.scaling.yarn_truncate": False}
    )
    own = {"intermediate_size": width, "sliding_window": keys.positive("attention.sliding_window")}
    return grouped_from_gguf(rest) | routed_from_gguf(keys) | own


GPT_OSS = Family(
    model_types=("gpt_oss",),
    gguf_architectures=("gpt-oss",),
    design=design,
    config_from_gguf=config_from_gguf,
    tensor_names={
        "post_attention_norm": "ffn_norm",
        **{f"ffn_{part}_exps.bias": f"ffn_{part}_biases" for part in ("gate", "up", "down")},
        "self_attn.sinks": "attn_sinks",
        "self_attn.o_proj.bias": "attn_output.bias",
        "mlp.router": "ffn_gate_inp",
        "mlp.router.bias": "ffn_gate_inp.bias",
    },
    convert=convert,
)
