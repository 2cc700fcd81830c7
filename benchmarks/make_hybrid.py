"""Write a few layers of a model with delta nets as a GGUF with random weights, for speed only.

The shapes and types are those of a Q4_K_M file. The vocabulary is cut as much as the layers are.

    qwen35-slice       eight layers of Qwen3.5-35B-A3B (4 GB)
    flash-next-slice   four layers of Qwen3.8-Flash-Next, and a hundredth of its table (7 GB)
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gguf import GGMLQuantizationType as Q

from benchmarks.make_model import Tensor, new_writer, write_random

KV_HEADS, HEAD, KEY_HEADS, STATE, TAPS = 2, 256, 16, 128, 4
STREAMS, RANK, INDEX_HEADS, INDEX_DIMS = 4, 320, 4, 128
TABLE_HEADS, TABLE_ROWS, TABLE_DIMS, TABLE_LAYER = 16, 200_003, 160, 1

Tensors = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    vocab: int
    heads: int
    value_heads: int
    experts: int
    experts_used: int
    expert_width: int

    @property
    def flash(self) -> bool:
        return self.architecture == "qwen4exp"


SHAPES = {
    "qwen35-slice": Shape("qwen35moe", 8, 2048, 49_664, 16, 32, 256, 8, 512),
    "flash-next-slice": Shape("qwen4exp", 4, 2560, 20_736, 24, 48, 512, 10, 640),
}


def mixer(s: Shape, attends: bool) -> Tensors:
    if attends:
        indexer = {
            "indexer.q_proj": (INDEX_HEADS * INDEX_DIMS, s.hidden),
            "indexer.k_proj": (INDEX_DIMS, s.hidden),
            **dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (INDEX_DIMS,)),
        }
        return {
            "attn_q": (2 * s.heads * HEAD, s.hidden),
            **dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD, s.hidden)),
            "attn_output": (s.hidden, s.heads * HEAD),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (HEAD,)),
            **(indexer if s.flash else {}),
        }
    channels, values = (2 * KEY_HEADS + s.value_heads) * STATE, s.value_heads * STATE
    return {
        "attn_qkv": (channels, s.hidden),
        "attn_gate": (values, s.hidden),
        "ssm_conv1d": (channels, TAPS),
        **dict.fromkeys(("ssm_dt.bias", "ssm_a"), (s.value_heads,)),
        **dict.fromkeys(("ssm_beta", "ssm_alpha"), (s.value_heads, s.hidden)),
        "ssm_norm": (STATE,),
        "ssm_out": (s.hidden, values),
    }


def stream_gates(s: Shape, name: str) -> Tensors:
    wide = STREAMS * s.hidden
    reading = {f"{name}_norm": (wide,), f"{name}_down": (RANK, wide), f"{name}_up": (wide, RANK)}
    return reading | ({} if name == "output_hc" else {f"{name}_inject": (STREAMS, wide)})


def layer_tensors(s: Shape, layer: int) -> Tensors:
    own = mixer(s, attends=layer % 4 == 3)
    if s.flash:
        own |= stream_gates(s, "hc_attn") | stream_gates(s, "hc_ffn")
    else:
        own |= dict.fromkeys(("attn_norm", "post_attention_norm"), (s.hidden,))
    if s.flash and layer == TABLE_LAYER:
        wide, dims = STREAMS * s.hidden, TABLE_HEADS * TABLE_DIMS
        own |= {"ple_key": (wide, dims), "ple_value": (s.hidden, dims), "ple_conv1d": (wide, TAPS)}
        own |= {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
    own |= {"ffn_gate_inp": (s.experts, s.hidden), "ffn_gate_inp_shexp": (s.hidden,)}
    for kind, lead in (("exps", (s.experts,)), ("shexp", ())):
        own |= {f"ffn_{part}_{kind}": (*lead, s.expert_width, s.hidden) for part in ("gate", "up")}
        own[f"ffn_down_{kind}"] = (*lead, s.hidden, s.expert_width)
    return {f"blk.{layer}.{name}": shape for name, shape in own.items()}


def tensors(s: Shape) -> Iterator[Tensor]:
    shapes: Tensors = dict.fromkeys(("token_embd", "output"), (s.vocab, s.hidden))
    if s.flash:
        shapes |= stream_gates(s, "output_hc")
        shapes["per_layer_token_embd"] = TABLE_HEADS * TABLE_ROWS, TABLE_DIMS
    else:
        shapes["output_norm"] = (s.hidden,)
    for layer in range(s.layers):
        shapes |= layer_tensors(s, layer)
    for name, shape in shapes.items():
        kind = (
            Q.Q6_K if name.endswith(("attn_v", "output")) and "attn_output" not in name else Q.Q4_K
        )
        if len(shape) == 1 or name.endswith(("conv1d", "gate_inp", "inject")):
            kind = Q.F32
        elif shape[-1] % 256:
            kind = Q.Q5_0
        yield name + ("" if name.endswith(("ssm_a", ".bias")) else ".weight"), shape, kind


def settings(s: Shape) -> dict[str, Any]:
    common = {
        "block_count": s.layers,
        "context_length": 262_144,
        "embedding_length": s.hidden,
        "attention.head_count": s.heads,
        "attention.head_count_kv": KV_HEADS,
        **dict.fromkeys(("attention.key_length", "attention.value_length"), HEAD),
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.expert_width,
        "expert_shared_feed_forward_length": s.expert_width,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": STATE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": s.value_heads,
        "ssm.inner_size": s.value_heads * STATE,
        "full_attention_interval": 4,
    }
    flash = {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": RANK,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_DIMS,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * (layer % 4 == 3) for layer in range(s.layers)],
        "embedding_length_per_layer_input": TABLE_DIMS,
        "ple.layers": [TABLE_LAYER],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": TABLE_HEADS // 2,
        "ple.conv_kernel": TAPS,
        "ple.eos_token_id": 1,
        "ple.layer_multipliers": [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071],
        "ple.head_offsets": [TABLE_ROWS * head for head in range(TABLE_HEADS)],
        "ple.head_vocab_sizes": [TABLE_ROWS - 2 * head for head in range(TABLE_HEADS)],
    }
    return common | (flash if s.flash else {})


def write(path: str, name: str) -> None:
    s = SHAPES[name]
    write_random(new_writer(path, s.architecture, settings(s), s.vocab), [*tensors(s)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out")
    args = parser.parse_args()
    write(args.out, args.shape)


if __name__ == "__main__":
    main()
