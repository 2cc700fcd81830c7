"""The APIs have more levels of reasoning effort than any one model knows."""

from collections.abc import Callable, Collection

# What stands in for a level that the model lacks, the first choice first.
_NEAREST = {
    "minimal": ("low",),
    "low": (),
    "medium": ("high",),
    "high": ("xhigh",),
    "xhigh": ("high",),
    "max": ("xhigh", "high"),
}


def known_efforts(source: str, prompt: Callable[[str], str]) -> set[str]:
    """A template refuses an unknown level, or takes it for its default, which may be the highest.

    `prompt` is what it makes of a level, or empty if it refuses that.
    """
    unknown = prompt("@x")
    return {
        level
        for level in _NEAREST
        if (text := prompt(level))
        and (text != unknown or f"'{level}'" in source or f'"{level}"' in source)
    }


def nearest_effort(level: str, known: Collection[str]) -> str:
    return next((near for near in (level, *_NEAREST.get(level, ())) if near in known), level)
