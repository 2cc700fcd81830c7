"""Write some layers of a model with mixing streams as a GGUF with random weights, for speed only.

The vocabulary is cut as much as the layers are.

    v4-slice        two layers of DeepSeek V4-Flash, typed as llama.cpp's converter does (7 GB)
    glm-5.3-slice   four layers of GLM-5.3-Flash at Q4_K_M, with half of their experts (9 GB)
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Q

from benchmarks.make_model import Tensor, new_writer, write_random

HIDDEN, HEADS, EXPERT_WIDTH, STREAMS, INDEX_DIMS = 4096, 64, 2048, 4, 128
Shapes = dict[str, tuple[int, ...]]


class Header(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    vocab: int
    tensors: list[Tensor]


@dataclass(frozen=True)
class V4:
    groups: tuple[int, ...]  # of each layer's compressed rows
    vocab: int
    token_layers: int = 0
    experts = 256

    def header(self) -> Header:
        layers = len(self.groups)
        settings = _settings(layers, self.experts, 6, 1.5) | {
            "attention.head_count_kv": 1,
            **dict.fromkeys(("attention.key_length", "attention.value_length"), 512),
            "attention.q_lora_rank": 1024,
            "attention.sliding_window": 128,
            "attention.output_group_count": 8,
            "attention.output_lora_rank": 1024,
            "attention.compress_ratios": [*self.groups],
            "attention.compress_rope_freq_base": 160_000.0,
            "attention.indexer.head_count": 64,
            "attention.indexer.top_k": 512,
            "rope.dimension_count": 64,
            "rope.freq_base": 10_000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 65_536,
            "rope.scaling.yarn_beta_fast": 32.0,
            "rope.scaling.yarn_beta_slow": 1.0,
            "expert_gating_func": 4,
            "hash_layer_count": self.token_layers,
        }
        shapes = _ends(self.vocab) | _connection("output_hc", STREAMS)
        for layer, group in enumerate(self.groups):
            own = self._attention(group) | _norms_and_connections() | _experts(self.experts)
            if layer < self.token_layers:
                own["ffn_gate_tid2eid"] = self.vocab, 6
                del own["exp_probs_b.bias"]
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
        return Header("deepseek4", settings, self.vocab, [*_typed(shapes, self._type)])

    @staticmethod
    def _attention(group: int) -> Shapes:
        shapes: Shapes = {
            "attn_sinks": (HEADS,),
            "attn_q_a": (1024, HIDDEN),
            "attn_q_a_norm": (1024,),
            "attn_q_b": (HEADS * 512, 1024),
            "attn_kv": (512, HIDDEN),
            "attn_kv_a_norm": (512,),
            "attn_output_a": (8 * 1024, HEADS * 512 // 8),
            "attn_output_b": (HIDDEN, 8 * 1024),
        }
        compressors = {"attn_compressor": 512} if group else {}
        if sparse := group == 4:
            compressors["indexer_compressor"] = INDEX_DIMS
            shapes |= {"indexer.attn_q_b": (64 * INDEX_DIMS, 1024), "indexer.proj": (64, HIDDEN)}
        for name, dims in compressors.items():
            width = dims * (1 + sparse)
            shapes |= {f"{name}_{part}": (width, HIDDEN) for part in ("kv", "gate")}
            shapes |= {f"{name}_ape": (group, width), f"{name}_norm": (dims,)}
        return shapes

    @staticmethod
    def _type(name: str) -> Q:
        if name.endswith(("token_embd", ".proj", "gate_inp")) or name == "output":
            return Q.BF16
        special = {"_exps": Q.MXFP4, "compressor": Q.BF16, "tid2eid": Q.I32}
        return next((kind for part, kind in special.items() if part in name), Q.Q8_0)


@dataclass(frozen=True)
class Glm:
    layers: int
    vocab: int
    experts: int
    dense_layers: int = 0

    def header(self) -> Header:
        attends = [int(layer % 4 == 3) for layer in range(self.layers)]
        settings = _settings(self.layers, self.experts, 8, 2.5) | {
            "feed_forward_length": 12_288,
            "leading_dense_block_count": self.dense_layers,
            "attention.head_count_kv": attends,
            "attention.layer_norm_epsilon": 1e-6,
            "attention.q_lora_rank": 1536,
            **{f"attention.{key}": 512 for key in ("kv_lora_rank", "key_length", "value_length")},
            **{f"attention.{part}_length_mla": 256 for part in ("key", "value")},
            "attention.indexer.head_count": 32,
            "attention.indexer.top_k": 2048,
            "attention.indexer.kpool": 4,
            "attention.indexer.kpool_select_tail": True,
            "rope.dimension_count": 0,
            "ssm.conv_kernel": 4,
            "kda.head_dim": 128,
            "kda.gate_lower_bound": -5.0,
            "expert_gating_func": 2,
        }
        shapes = _ends(self.vocab)
        for layer in range(self.layers):
            own = (self._attention() if attends[layer] else self._kda()) | _norms_and_connections()
            own |= _mlp("", (), 12_288) if layer < self.dense_layers else _experts(self.experts)
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
        return Header("glm5-next", settings, self.vocab, [*_typed(shapes, self._type)])

    @staticmethod
    def _kda() -> Shapes:
        wide = HEADS * 128
        return {
            **{f"attn_{part}": (wide, HIDDEN) for part in "qkv"},
            **{f"ssm_conv1d_{part}": (wide, 1, 4) for part in "qkv"},
            **{f"ssm_{part}_a": (128, HIDDEN) for part in "fg"},
            **{f"ssm_{part}_b": (wide, 128) for part in "fg"},
            "ssm_beta": (HEADS, HIDDEN),
            "ssm_a": (HEADS,),
            "ssm_dt.bias": (wide,),
            "ssm_norm": (128,),
            "attn_output": (HIDDEN, wide),
        }

    @staticmethod
    def _attention() -> Shapes:
        return {
            "attn_q_a": (1536, HIDDEN),
            "attn_q_a_norm": (1536,),
            "attn_q_b": (HEADS * 256, 1536),
            "attn_kv_a_mqa": (512, HIDDEN),
            "attn_kv_a_norm": (512,),
            "attn_k_b": (HEADS, 512, 256),
            "attn_v_b": (HEADS, 256, 512),
            "attn_output": (HIDDEN, HEADS * 256),
            "indexer.attn_q_b": (32 * INDEX_DIMS, 1536),
            **dict.fromkeys(("indexer.attn_k", "indexer_compressor_gate"), (INDEX_DIMS, HIDDEN)),
            **dict.fromkeys(("indexer.k_norm", "indexer.k_norm.bias"), (INDEX_DIMS,)),
            "indexer.proj": (32, HIDDEN),
            "indexer_compressor_ape": (4, INDEX_DIMS),
        }

    @staticmethod
    def _type(name: str) -> Q:
        """`llama-quantize` spares this family's small matrices."""
        if name.endswith(("gate_inp", "compressor_gate")):
            return Q.F32
        if "indexer" in name or "ssm_" in name:
            return Q.BF16
        if name.endswith(("_q_a", "_q_b")):
            return Q.Q8_0
        return Q.Q6_K if name == "output" else Q.Q4_K


SLICES: dict[str, V4 | Glm] = {"v4-slice": V4((4, 128), 6016), "glm-5.3-slice": Glm(4, 13_824, 144)}
FULL_SIZE: dict[str, V4 | Glm] = {
    "v4-flash": V4((0, 0, *[4, 128] * 20, 4), 129_280, token_layers=3),
    "glm-5.3-flash": Glm(45, 154_880, 288, dense_layers=3),
}


def _settings(layers: int, experts: int, active: int, scale: float) -> dict[str, Any]:
    return {
        "block_count": layers,
        "context_length": 1 << 20,
        "embedding_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.key_length": INDEX_DIMS,
        "expert_count": experts,
        "expert_used_count": active,
        "expert_shared_count": 1,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_weights_scale": scale,
        "expert_weights_norm": True,
        **dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), [10.0] * layers),
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
    }


def _ends(vocab: int) -> Shapes:
    return {"token_embd": (vocab, HIDDEN), "output": (vocab, HIDDEN), "output_norm": (HIDDEN,)}


def _connection(name: str, weights: int) -> Shapes:
    scales = 1 if weights == STREAMS else 3
    parts = {"fn": (weights, STREAMS * HIDDEN), "base": (weights,), "scale": (scales,)}
    return {f"{name}_{part}": shape for part, shape in parts.items()}


def _norms_and_connections() -> Shapes:
    norms: Shapes = dict.fromkeys(("attn_norm", "ffn_norm"), (HIDDEN,))
    return norms | _connection("hc_attn", 24) | _connection("hc_ffn", 24)


def _mlp(suffix: str, lead: tuple[int, ...], width: int) -> Shapes:
    inner = {f"ffn_{part}{suffix}": (*lead, width, HIDDEN) for part in ("gate", "up")}
    return inner | {f"ffn_down{suffix}": (*lead, HIDDEN, width)}


def _experts(count: int) -> Shapes:
    router: Shapes = {"ffn_gate_inp": (count, HIDDEN), "exp_probs_b.bias": (count,)}
    return router | _mlp("_exps", (count,), EXPERT_WIDTH) | _mlp("_shexp", (), EXPERT_WIDTH)


def _typed(shapes: Shapes, matrix_type: Callable[[str], Q]) -> Iterator[Tensor]:
    for name, shape in shapes.items():
        exact = len(shape) == 1 or name.endswith(("_fn", "_ape")) or "conv1d" in name
        suffix = "" if name.endswith(("ssm_a", ".bias")) else ".weight"
        yield name + suffix, shape, Q.F32 if exact else matrix_type(name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shape", choices=SLICES)
    parser.add_argument("out")
    args = parser.parse_args()
    architecture, settings, vocab, tensors = SLICES[args.shape].header()
    write_random(new_writer(args.out, architecture, settings, vocab), tensors)


if __name__ == "__main__":
    main()
