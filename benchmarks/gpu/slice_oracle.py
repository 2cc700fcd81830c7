"""transformers in float32 on `v3-slice`, whose experts are too large to be held as floats."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import transformers
from torch.nn.functional import silu

from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.matrix import Matrix
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.expert_shard import ExpertShard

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


def reference_logprobs(
    checkpoint: Checkpoint, shard: ExpertShard, ops: CudaOps, tokens: Sequence[int]
) -> np.ndarray:
    """Routed experts are unpacked on use by our lookup kernel, which the tests hold to `gguf`."""

    def floats(name: str) -> torch.Tensor:
        return torch.from_numpy(checkpoint.tensors[name].floats()).squeeze(0).to(ops.device)

    def unpacked(matrix: Matrix) -> torch.Tensor:
        out = ops.zeros((matrix.rows, matrix.columns))
        ops.embed(ops.place(matrix), torch.arange(matrix.rows, device=ops.device).int(), 1, out)
        return out

    def experts(
        layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            gate, up, down = map(unpacked, shard.slice(layer, expert)[1:])
            out += (weights * (ids == expert)).sum(1, True) * (
                (silu(x @ gate.T) * (x @ up.T)) @ down.T
            )
        return out

    spec = checkpoint.spec
    config = transformers.DeepseekV3Config(  # the defaults are V3's
        vocab_size=spec.vocab_size,
        num_hidden_layers=spec.layers,
        first_k_dense_replace=0,
        n_routed_experts=spec.routing.experts,
        max_position_embeddings=spec.max_context,
        rope_parameters={"rope_type": "yarn", "rope_theta": 10_000.0, **YARN},
    )
    with torch.device("meta"):
        model = transformers.DeepseekV3ForCausalLM(config).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(ops.device)
    state = {
        "model.embed_tokens.weight": floats("token_embd"),
        "model.norm.weight": floats("output_norm"),
        "lm_head.weight": floats("output"),
    }
    for index, layer in enumerate(model.model.layers):
        layer.mlp.experts = torch.nn.Module()
        layer.mlp.experts.forward = partial(experts, index)
        ours, theirs = f"blk.{index}.", f"model.layers.{index}."
        state |= {theirs + NAMES[name]: floats(ours + name) for name in NAMES}
        keys = floats(f"{ours}attn_k_b").view(128, 512, 128).mT
        values = floats(f"{ours}attn_v_b").view(128, 128, 512)
        state[f"{theirs}self_attn.kv_b_proj.weight"] = torch.cat([keys, values], 1).flatten(0, 1)
    model.load_state_dict(state, assign=True)
    with torch.inference_mode():
        logits = model(torch.tensor([tokens], device=ops.device)).logits[0]
    return logits.log_softmax(-1).cpu().numpy()
