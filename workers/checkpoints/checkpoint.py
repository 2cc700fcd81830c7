"""A checkpoint's header, in the same terms whatever its file format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError
from moeray.workers.spec import ModelSpec


@dataclass(frozen=True)
class StoredTower:
    """The tensors of `ModelSpec.vision`. towers/tensors.py lists them."""

    tensors: Mapping[str, StoredTensor]
    stamps: Mapping[Path, Stamp]  # of the files that hold them

    def require_unchanged(self) -> None:
        _require_unchanged(self.stamps.items())


@dataclass(frozen=True)
class Checkpoint:
    """Holds no weights, so it is read once and sent to every worker.

    Tensors have GGUF's names without `.weight`, and shapes already checked against `spec`:

        token_embd, output (equal to token_embd when tied)
        blk.L.  dense layer or shared experts:  ffn_gate, ffn_up, ffn_down,
                                                ffn_shared_gate (optional)
                routed experts:  ffn_gate_inp, exp_probs_b (optional), ffn_gate_tid2eid (optional),
                                 ffn_gate_exps.E, ffn_up_exps.E, ffn_down_exps.E
                their biases (optional):  ffn_gate_inp.bias, and for all the experts
                                          ffn_gate_biases, ffn_up_biases, ffn_down_biases

    The mixers, the residual, the n-gram table and the MTP layer declare the others.
    """

    files: tuple[Path, ...]  # those that hold weights
    spec: ModelSpec
    tensors: Mapping[str, StoredTensor]
    table: tuple[StoredTensor, ...] = ()  # the shards of all n-gram tables, which stay on disk
    stamps: tuple[Stamp, ...] = ()  # of each file, when its header was read
    tower: StoredTower | None = None  # a GGUF's is not in `files`
    unused_mtp: bool = False  # it has a multi-token prediction layer, which was not asked for

    @property
    def tied_head(self) -> bool:
        return self.tensors["output"] == self.tensors["token_embd"]

    def stamped(self) -> "Checkpoint":
        return replace(self, stamps=tuple(map(Stamp.of, self.files)))

    def require_unchanged(self) -> None:
        """A restarted worker would read another file's bytes at this header's offsets."""
        _require_unchanged(zip(self.files, self.stamps, strict=True))


def _require_unchanged(stamps: Iterable[tuple[Path, Stamp]]) -> None:
    for path, stamp in stamps:
        if not (path.exists() and stamp.matches(Stamp.of(path))):
            raise UserError(f"{path} has changed since the server started. Restart the server.")


def split_name(name: str) -> tuple[int | None, str]:
    """A tensor's layer, if it has one, and its name there."""
    if not name.startswith("blk."):
        return None, name
    _, layer, part = name.split(".", 2)
    return int(layer), part


def is_routed(name: str) -> bool:
    """Whether a tensor belongs to a routed expert."""
    return "_exps." in name
