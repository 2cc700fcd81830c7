"""The markers with which a code model fills in the middle of a file."""

from collections.abc import Callable, Mapping
from typing import Any

# By the name of each marker's key in GGUF: `tokenizer.ggml.fim_pre_token_id`...
SPELLINGS = {
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<｜fim▁begin｜>", "<|code_prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<｜fim▁hole｜>", "<|code_suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<｜fim▁end｜>", "<|code_middle|>"),
    "fim_rep": ("<|repo_name|>", "<|fim_repo|>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
    "fim_pad": ("<|fim_pad|>", "<fim_pad>"),
}
OLDER_KEYS = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
# A middle ends as a document does, where a chat model's stop tokens may only end a turn.
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")


def fill_in_fields(id_of: Callable[[str], int | None], stated: Mapping[str, int]) -> dict[str, Any]:
    """Those of `Vocabulary`. `stated` has the ids that a GGUF names, which come first."""
    ids = {
        role: index
        for role, spellings in SPELLINGS.items()
        for index in map(id_of, reversed(spellings))
        if index is not None
    }
    ids |= {OLDER_KEYS.get(role, role): index for role, index in stated.items()}
    if None in (markers := tuple(map(ids.get, ("fim_pre", "fim_suf", "fim_mid")))):
        return {}
    stops = *map(ids.get, ("fim_rep", "fim_sep", "fim_pad")), *map(id_of, _DOCUMENT_ENDS)
    return {
        "fill_in": markers,
        "fill_in_extra": (ids.get("fim_rep"), ids.get("fim_sep")),
        "fill_in_stops": frozenset(stops) - {None},
    }
