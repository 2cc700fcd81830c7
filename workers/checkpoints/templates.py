"""Where a checkpoint keeps its chat template."""

from moeray.workers.checkpoints.files import Fields, read_text

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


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


def _joined(default: str, tool_use: str) -> str | None:
    """Some models have another template for requests with tools. The pluses keep white space."""
    if not (default and tool_use):
        return default or tool_use or None
    # Jinja drops one newline at a template's end.
    first, second = (text.removesuffix("\n") for text in (tool_use, default))
    return "{% if tools +%}" + first + "{%+ else +%}" + second + "{%+ endif %}"
