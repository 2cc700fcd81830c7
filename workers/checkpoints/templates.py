"""Where a checkpoint keeps its chat template, and what stands in for one that it lacks."""

import re

from moeray.workers.checkpoints.files import Fields, read_text

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
# The router has a template for these, by model type or GGUF architecture.
_FORMATS = {
    **dict.fromkeys(("deepseek_v4", "deepseek4"), "deepseek-v4"),
    **dict.fromkeys(("deepseek_v41", "deepseek41"), "deepseek-v4.1"),
}
_REVISED = re.compile(r"(?<![0-9a-f])(0731|0813)(?![0-9a-f])")  # and not part of a commit's hash


def folder_template(settings: Fields) -> str | None:
    """Files come before the entry in tokenizer_config.json."""
    paths = {name: settings.path.parent / file for name, file in TEMPLATE_FILES.items()}
    if paths["default"].exists():
        named = {name: read_text(path) for name, path in paths.items() if path.exists()}
    elif isinstance(listed := settings.values.get("chat_template"), list):
        entries = (Fields(settings.path, entry) for entry in listed if isinstance(entry, dict))
        named = {entry.get("name", str): entry.get("template", str) for entry in entries}
    else:
        named = {"default": settings.get("chat_template", str, "")}
    return _joined(named.get("default", ""), named.get("tool_use", ""))


def gguf_template(metadata: Fields) -> str | None:
    key = "tokenizer.chat_template"
    return _joined(metadata.get(key, str, ""), metadata.get(f"{key}.tool_use", str, ""))


def folder_format(config: Fields) -> str | None:
    """A hub's cache has the model's name two folders further up."""
    folder = config.path.parent
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    return _format(config.get("model_type", str, "").removesuffix("_text"), name)


def gguf_format(metadata: Fields) -> str | None:
    general = metadata.under("general")
    return _format(general.get("architecture", str, ""), general.get("name", str, ""))


def _format(kind: str, name: str) -> str | None:
    """V4-Flash-0731 and V4-Pro-0813 word their efforts differently, and no setting says so."""
    found = _FORMATS.get(kind)
    return f"{found}-0731" if found == "deepseek-v4" and _REVISED.search(name) else found


def _joined(default: str, tool_use: str) -> str | None:
    """Some models have another template for requests with tools. The pluses keep white space."""
    if not (default and tool_use):
        return default or tool_use or None
    # Jinja drops one newline at a template's end.
    first, second = (text.removesuffix("\n") for text in (tool_use, default))
    return "{% if tools +%}" + first + "{%+ else +%}" + second + "{%+ endif %}"
