"""Tools that a client runs, and names only by their type. A model has to be told the rest."""

import re
from typing import Any

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.requests.foreign import note_once
from moeray.cluster.fields import Json
from moeray.cluster.text import Tool

COMPUTER_TOOLS = ("computer", "computer_use_preview", "computer_toolset", "browser_toolset")
_VERSION = re.compile(r"_\d{8}$")


def _takes(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _a(kind: str, description: str, **more: Any) -> Json:
    return {"type": kind, "description": description, **more}


def _one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


_TIMEOUT = _a("integer", "Milliseconds after which to give up.")
_EDITS = {
    "view_range": _a("array", "For view: the first and last line.", items={"type": "integer"}),
    "file_text": _a("string", "For create: the whole text."),
    "old_str": _a("string", "For str_replace: the exact text to replace. It must occur once."),
    "new_str": _a("string", "For str_replace: the text to put in its place."),
    "insert_line": _a("integer", "For insert: the line to insert after, or 0 for the top."),
    "insert_text": _a("string", "For insert: the text to insert."),
}
_EDIT_COMMANDS = ("view", "create", "str_replace", "insert")

CLIENT_TOOLS: dict[str, tuple[str, Json]] = {
    "shell": (
        "Run shell commands, and get their output.",
        _takes(
            "commands",
            commands=_a("array", "Command lines, run in order.", items={"type": "string"}),
            timeout_ms=_TIMEOUT,
            max_output_length=_a("integer", "The most characters of output to return."),
        ),
    ),
    "local_shell": (
        "Run a program, and get its output.",
        _takes(
            "command",
            command=_a("array", "The program and its arguments.", items={"type": "string"}),
            working_directory=_a("string", "Where to run it."),
            timeout_ms=_TIMEOUT,
        ),
    ),
    "apply_patch": (
        "Create, change or delete one file.",
        _takes(
            "type",
            "path",
            type=_one_of("create_file", "update_file", "delete_file"),
            path=_a("string", "The file."),
            diff=_a(
                "string",
                "To create: each line after a +. To update: hunks that begin with a line @@, "
                "whose lines begin with a space to stay, - to go, or + to be added.",
            ),
        ),
    ),
    "bash": (
        "Run a command in a bash session that keeps its state, and get its output.",
        _takes(
            command=_a("string", "The command line."),
            restart=_a("boolean", "Start a new session, in place of a command."),
        ),
    ),
    "text_editor": (
        "View a file or a directory, or create or edit a file.",
        _takes(
            "command",
            "path",
            command=_one_of(*_EDIT_COMMANDS),
            path=_a("string", "The file or directory."),
            **_EDITS,
        ),
    ),
    "memory": (
        "Read and keep notes in the directory /memories, which outlasts the conversation.",
        _takes(
            "command",
            command=_one_of(*_EDIT_COMMANDS, "delete", "rename"),
            path=_a("string", "A file or directory in /memories."),
            old_path=_a("string", "For rename: the present path."),
            new_path=_a("string", "For rename: the new path."),
            **_EDITS,
        ),
    ),
}


def tool_of_type(kind: str, name: str | None = None) -> Tool | None:
    """None for one that its maker's servers run, such as web search."""
    family = _VERSION.sub("", kind)
    if family in COMPUTER_TOOLS:
        why = f"tools: {kind} is known only to its maker's models. Offer it as a function instead."
        raise ApiError(400, why, param="tools")
    if family not in CLIENT_TOOLS:
        note_once("The hosted tool %r cannot run here, so the model is not told of it.", kind)
        return None
    description, schema = CLIENT_TOOLS[family]
    if kind in ("text_editor_20241022", "text_editor_20250124"):  # these insert `new_str`
        own = schema["properties"] | {"new_str": _a("string", "The text to put in, or to insert.")}
        schema = schema | {"properties": {k: v for k, v in own.items() if k != "insert_text"}}
    return Tool(name or family, description, schema)
