"""Comparing checkpoints across formats, which spell the same model differently."""

from dataclasses import asdict

import numpy as np
import pytest

from moeray.workers.models.mixers.grouped import GroupedSpec


def assert_same_spec(found, expected) -> None:
    assert _settings(found) == {  # GGUF holds float32
        key: pytest.approx(value) if isinstance(value, float | tuple) else value
        for key, value in _settings(expected).items()
    }


def assert_same_weights(found, expected) -> None:
    ours, theirs = _weights(found), _weights(expected)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not np.array_equal(ours[name], theirs[name])] == []


def _settings(spec) -> dict:
    def flat(values, prefix):
        for key, value in values.items():
            if isinstance(value, dict):
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    values = asdict(spec)
    values["mixers"] = dict(enumerate(values["mixers"]))
    settings = dict(flat(values, ""))
    del settings["architecture"]
    for layer, mixer in enumerate(spec.mixers):
        if isinstance(mixer, GroupedSpec):
            del settings[f"mixers.{layer}.rope.adjacent_pairs"]  # `_weights` accounts for it
    return settings


def _weights(checkpoint) -> dict[str, np.ndarray]:
    """With one latent up-projection, and the rows of grouped attention in adjacent pairs."""
    spec, attention = checkpoint.spec, checkpoint.spec.mixers[0]
    weights = {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}
    for layer in (f"blk.{index}.attn_" for index in range(spec.layers)):
        if f"{layer}k_b" in weights:
            keys = weights.pop(f"{layer}k_b").reshape(attention.heads, attention.kv_rank, -1)
            values = weights.pop(f"{layer}v_b").reshape(attention.heads, -1, attention.kv_rank)
            both = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
            weights[f"{layer}kv_b"] = both.reshape(-1, attention.kv_rank)
        elif f"{layer}k" in weights and not attention.rope.adjacent_pairs:
            for name in (f"{layer}q", f"{layer}k"):
                halves = weights[name].reshape(-1, 2, attention.head_dims // 2, spec.hidden)
                weights[name] = halves.swapaxes(1, 2).reshape(-1, spec.hidden)
    return weights
