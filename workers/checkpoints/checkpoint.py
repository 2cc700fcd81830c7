"""A checkpoint's header, in the same terms whatever its file format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError
from moeray.workers.spec import ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    """Holds no weights, so it is read once and sent to every worker.

    Tensors have GGUF's names without `.weight`, and shapes already checked against `spec`:

        token_embd, output_norm, output (equal to token_embd when tied)
        blk.L.  attn_norm, attn_output, ffn_norm
          grouped attention:  attn_q, attn_k, attn_v; as the spec says, their `.bias`
                              and attn_q_norm, attn_k_norm
          latent attention:   attn_q, or attn_q_a, attn_q_a_norm and attn_q_b;
                              attn_kv_a_mqa, attn_kv_a_norm;
                              attn_kv_b [heads * (nope + value), rank], or both
                              attn_k_b [heads * rank, nope] and attn_v_b [heads * value, rank]
          indexer.            attn_q_b, attn_k, k_norm, k_norm.bias, proj
          dense layer or shared experts:  ffn_gate, ffn_up, ffn_down
          routed experts:     ffn_gate_inp, exp_probs_b (optional),
                              ffn_gate_exps.E, ffn_up_exps.E, ffn_down_exps.E
          nextn.              eh_proj, enorm, hnorm, shared_head_norm, if the spec has `mtp`
    """

    files: tuple[Path, ...]  # those that hold weights
    spec: ModelSpec
    tensors: Mapping[str, StoredTensor]
    stamps: tuple[Stamp, ...] = ()  # of each file, when its header was read

    def stamped(self) -> "Checkpoint":
        return replace(self, stamps=tuple(map(Stamp.of, self.files)))

    def require_unchanged(self) -> None:
        """A restarted worker would read another file's bytes at this header's offsets."""
        for path, stamp in zip(self.files, self.stamps, strict=True):
            if not (path.exists() and stamp.matches(Stamp.of(path))):
                raise UserError(f"{path} has changed since the server started. Restart the server.")


def is_routed(name: str) -> bool:
    """Whether a tensor belongs to a routed expert."""
    return "_exps." in name
