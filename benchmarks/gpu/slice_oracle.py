"""transformers in float32 on `v3-slice`, whose experts are too large to be held as floats."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import silu

from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.matrix import Matrix, unpack
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.experts.shard import ExpertShard

NAMES = {
    "attn_norm": "input_layernorm.weight",
    "attn_q_a": "self_attn.q_a_proj.weight",
    "attn_q_a_norm": "self_attn.q_a_layernorm.weight",
    "attn_q_b": "self_attn.q_b_proj.weight",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa.weight",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm.weight",
    "attn_output": "self_attn.o_proj.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "ffn_gate_inp": "mlp.gate.weight",
    "exp_probs_b": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}": f"mlp.shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")},
}
YARN = {
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
CHUNK_KEYS = 2048


def attend_with_past(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: None, scaling: float, **__: object
) -> tuple[Tensor, None]:
    """In chunks, because the keys and values of a long past would not fit at once."""
    causal = torch.full((key.shape[2],) * 2, -torch.inf, device=key.device).triu(1)
    scores = query @ key.mT * scaling + causal
    level, out = scores.logsumexp(-1, True), scores.softmax(-1) @ value
    for first in range(0, len(module.past), CHUNK_KEYS):
        latent, turned = module.past[None, None, first : first + CHUNK_KEYS].split([512, 64], -1)
        key, value = module.expand_kv(latent, torch.cat([turned[..., ::2], turned[..., 1::2]], -1))
        scores = query @ key.mT * scaling
        higher = level.logaddexp(scores.logsumexp(-1, True))
        level, out = higher, out * (level - higher).exp() + (scores - higher).exp() @ value
    return out.transpose(1, 2), None


transformers.AttentionInterface.register("with_past", attend_with_past)


class Oracle:
    """Routed experts are unpacked on use by our lookup kernel, which the tests hold to `gguf`."""

    def __init__(self, checkpoint: Checkpoint, shard: ExpertShard, ops: CudaOps) -> None:
        self._checkpoint, self._shard, self._ops = checkpoint, shard, ops
        spec, floats = checkpoint.spec, self._floats
        heads = spec.mixers[0].heads
        config = transformers.DeepseekV3Config(  # the other defaults are V3's
            vocab_size=spec.vocab_size,
            hidden_size=spec.hidden,
            num_hidden_layers=spec.layers,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            q_lora_rank=spec.mixers[0].query_rank,
            first_k_dense_replace=0,
            n_routed_experts=spec.routing.experts,
            num_experts_per_tok=spec.routing.active,
            moe_intermediate_size=checkpoint.tensors["blk.0.ffn_down"].columns,
            max_position_embeddings=spec.max_context,
            rope_parameters={"rope_type": "yarn", "rope_theta": 10_000.0, **YARN},
            attn_implementation="with_past",
        )
        with torch.device("meta"):
            self._model = model = transformers.DeepseekV3ForCausalLM(config).eval()
        model.model.rotary_emb = type(model.model.rotary_emb)(config).to(ops.device)
        state = {
            "model.embed_tokens.weight": floats("token_embd"),
            "model.norm.weight": floats("output_norm"),
            "lm_head.weight": floats("output"),
        }
        for index, layer in enumerate(model.model.layers):
            layer.mlp.experts = torch.nn.Module()
            layer.mlp.experts.forward = partial(self._experts, index)
            ours, theirs = f"blk.{index}.", f"model.layers.{index}."
            state |= {theirs + NAMES[name]: floats(ours + name) for name in NAMES}
            keys = floats(f"{ours}attn_k_b").view(heads, 512, 128).mT
            values = floats(f"{ours}attn_v_b").view(heads, 128, 512)
            state[f"{theirs}self_attn.kv_b_proj.weight"] = torch.cat([keys, values], 1).flatten(
                0, 1
            )
        model.load_state_dict(state, assign=True)

    def logprobs(self, tokens: Sequence[int], past: np.ndarray) -> np.ndarray:
        """`past` holds the cached rows before `tokens`: [layers, positions, 576]."""
        device = self._ops.device
        for layer, rows in zip(self._model.model.layers, past, strict=True):
            layer.self_attn.past = torch.from_numpy(rows).to(device)
        ids = torch.tensor([tokens], device=device)
        positions = past.shape[1] + torch.arange(len(tokens), device=device)[None]
        with torch.inference_mode():
            logits = self._model(ids, position_ids=positions, use_cache=False).logits[0]
        return logits.log_softmax(-1).cpu().numpy()

    def _floats(self, name: str) -> Tensor:
        values = self._checkpoint.tensors[name].floats()
        return torch.from_numpy(values).squeeze(0).to(self._ops.device)

    def _unpacked(self, matrix: Matrix) -> Tensor:
        ops = self._ops
        if ops.device.type == "cpu":  # the interpreter would take minutes
            return torch.from_numpy(unpack(matrix))
        out = ops.zeros((matrix.rows, matrix.columns))
        ops.embed(ops.place(matrix), torch.arange(matrix.rows, device=ops.device).int(), 1, out)
        return out

    def _experts(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            [batch] = self._shard.batches(layer, [expert])
            gate, up, down = map(self._unpacked, batch[expert])
            shares = (weights * (ids == expert)).sum(1, True)
            out += shares * ((silu(x @ gate.T) * (x @ up.T)) @ down.T)
        return out
