"""The multi-token prediction layer that some checkpoints keep after the model's own."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from moeray.workers.checkpoints.families.family import Design
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.errors import UserError


def has_mtp_layer(design: Design, found: Mapping[str, StoredTensor]) -> bool:
    """Settings cannot tell: many conversions drop the tensors and still count the layer."""
    return f"blk.{design.spec.layers}.nextn.enorm" in found


def with_mtp_layer(source: Path, design: Design, found: Mapping[str, StoredTensor]) -> Design:
    spec = design.spec
    if not has_mtp_layer(design, found):
        raise UserError(
            f"--speculate mtp needs a multi-token prediction layer, and {source} has none after "
            f"its {spec.layers} layers. Only DeepSeek V3, GLM-4.5, Qwen3-Next and their successors "
            "publish one, some only another kind of drafter, and many conversions drop it. Use a "
            "checkpoint that keeps it, put its mtp-*.gguf beside a GGUF, or use --speculate ngram."
        )
    mixers = *spec.mixers, design.mtp_mixer or spec.mixers[0]
    dense_layers = spec.dense_layers + (not spec.expert_layers)
    return replace(design, spec=replace(spec, mixers=mixers, dense_layers=dense_layers, mtp=True))
