"""YaRN's `beta_fast` for a GGUF that lacks it. Kimi K2 and K2.5 differ in it, and in no shape."""

import re

from moeray.workers.checkpoints.files import Fields
from moeray.workers.errors import UserError

SHAPE = 384, 64  # experts and heads
_K2, _K2_5 = 1.0, 32.0
# Each value, with a name and a token that show it. K2.5 comes first, since it is also called K2.
# It gave one of K2's reserved ids to its placeholder for images.
_SIGNS = (
    (_K2_5, r"k2[- .]?[5-9]\b(?!\.\d|[- ]bit)", "<|media_pad|>"),
    (_K2, r"k2($|[- ](instruct|thinking|base|0[0-9]{3}))", "<|reserved_token_163605|>"),
)
_NAME_KEYS = ("name", "basename", "base_model.0.name", "base_model.0.repo_url")
_FIRST_K2_EPS = 1e-6  # K2.5 has 1e-5, which does not rule out K2's later releases


def beta_fast(metadata: Fields, shape: tuple[int, int], norm_eps: float) -> float | None:
    """None if it is no Kimi. One whose experts were pruned has another shape."""
    names = [metadata.under("general").get(key, str, "").replace("_", " ") for key in _NAME_KEYS]
    named = any("kimi" in name.lower() for name in names)
    if not (shape == SHAPE or named or metadata.get("tokenizer.ggml.pre", str, "") == "kimi-k2"):
        return None
    tokens = metadata.get("tokenizer.ggml.tokens", list, [])
    for value, pattern, token in _SIGNS:
        if token in tokens or any(re.search(pattern, name, re.I) for name in names):
            return value
    if round(norm_eps, 9) == _FIRST_K2_EPS:
        return _K2
    raise UserError(
        f"{metadata.path} lacks rope.scaling.yarn_beta_fast, which is 1 for Kimi K2 and 32 for "
        "K2.5, and nothing else in it says which model it is. Use a newer conversion, or name "
        "the model in a copy that replaces this file: gguf-new-metadata --general-name 'Kimi K2.5' "
        "(or 'Kimi K2') FILE COPY."
    )
