"""The sampling that a checkpoint asks for, in generation_config.json or in GGUF's metadata."""

import math
from typing import Any, NamedTuple

from moeray.workers.checkpoints.files import Fields


class _Setting(NamedTuple):
    gguf_key: str | None
    kind: type
    least: float
    most: float


# Named as in `Sampling`, with the ranges that a request has.
_SETTINGS = {
    "temperature": _Setting("temp", float, 0, 2),
    "top_p": _Setting("top_p", float, 0, 1),
    "top_k": _Setting("top_k", int, -1, 2**31 - 1),
    "min_p": _Setting("min_p", float, 0, 1),
    "repetition_penalty": _Setting("penalty_repeat", float, 0.001, math.inf),
    "presence_penalty": _Setting(None, float, -2, 2),
    "frequency_penalty": _Setting(None, float, -2, 2),
}
# What transformers or llama.cpp would apply and moeray does not, with the value that does nothing.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "max_new_tokens": None,
    "min_new_tokens": 0,
    "mirostat": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_last_n": -1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
    "xtc_probability": 0,
}


def folder_sampling(generation: Fields) -> dict[str, Any]:
    found = {name: _read(generation, name, name) for name in _SETTINGS if name in generation}
    return found if generation.get("do_sample", bool, True) else found | {"temperature": 0.0}


def gguf_sampling(sampling: Fields) -> dict[str, Any]:
    """Rounding undoes float32 storage, so that a top_p of 0.95 is that again."""
    return {
        name: round(_read(sampling, setting.gguf_key, name), 6)
        for name, setting in _SETTINGS.items()
        if setting.gguf_key and setting.gguf_key in sampling
    }


def not_applied(settings: Fields) -> tuple[str, ...]:
    return tuple(
        key
        for key, idle in _NOT_APPLIED.items()
        if key in settings and settings.get(key, object) != idle
    )


def _read(settings: Fields, key: str, name: str) -> Any:
    _, kind, least, most = _SETTINGS[name]
    value: Any = settings.get(key, kind)
    if not least <= value <= most:
        wanted = f"from {least} to {most}" if most < math.inf else f"at least {least}"
        raise settings.invalid(key, wanted)
    return value
