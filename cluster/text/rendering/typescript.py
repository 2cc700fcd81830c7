"""Tools as TypeScript declarations, the form that Kimi K2.5 was trained on.

Its tokenizer's program makes them, and hands them to the template as `tools_ts_str`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.parts import Tool

VARIABLE = "tools_ts_str"
_STEP = "  "
_NUMBER_BOUNDS = ("maximum", "minimum")
_BOUNDS = {  # those that are shown, in a comment
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_BOUNDS,
    "integer": _NUMBER_BOUNDS,
    "array": ("maxItems", "minItems"),
}
_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}


def declarations(tools: Sequence[Tool]) -> str | None:
    """None if a schema has no such form. Kimi's template then shows all the tools as JSON."""
    try:
        functions = "\n".join(_Function(tool).text() for tool in tools)
    except (ValueError, TypeError, AttributeError):  # a client's schema may be any JSON
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n" if tools else None


class _Function:
    def __init__(self, tool: Tool) -> None:
        self._tool, self._root = tool, tool.parameters or {}
        self._shared = self._root.get("$defs") or {}
        self._is_recursive = False

    def text(self) -> str:
        argument = self._object(self._root, "")
        lines = [
            f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}"
            for name, schema in sorted(self._shared.items())
        ]
        if self._is_recursive:
            fields = {key: self._root.get(key, ()) for key in ("properties", "required")}
            lines.insert(0, f"interface parameters {self._object(fields, '', by_need=False)}")
            argument = "parameters"
        signature = f"type {self._tool.name} = (_: {argument}) => any;"
        return "\n".join([*lines, _comment(self._tool.description, "") + signature])

    def _type(self, schema: Any, indent: str) -> str:
        checkpoint()
        match schema:
            case bool():
                return "any" if schema else "null"
            case {"$ref": "#"}:
                self._is_recursive = True
                return "parameters"
            case {"$ref": path}:
                if (name := path.removeprefix("#/$defs/")) not in self._shared:
                    raise ValueError
                return name
            case {"anyOf": options}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": values}:
                return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in values)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                return self._array(schema.get("items") or True, indent)
            case {"type": kinds}:
                kinds = [kinds] if isinstance(kinds, str) else kinds
                return " | ".join(_NAMES.get(kind, kind) for kind in kinds)
        if schema != {}:
            raise ValueError
        return "any"

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _STEP
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _object(self, schema: Mapping[str, Any], indent: str, by_need: bool = True) -> str:
        """With `by_need`, the required fields come first."""
        inner, fields = indent + _STEP, []
        described, required = dict(schema.get("properties", ())), set(schema.get("required", ()))
        for key in sorted(described, key=lambda key: (by_need and key not in required, key)):
            notes = _notes(field := described[key], inner)
            if isinstance(field, Mapping) and (default := field.get("default")) is not None:
                shown = json.dumps(default, ensure_ascii=False, sort_keys=True)
                notes += f"{inner}// Default: {default if isinstance(default, bool) else shown}\n"
            fields.append(
                f"{notes}{inner}{key}{'?' * (key not in required)}: {self._type(field, inner)}"
            )
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            fields.append(f"{inner}[k: string]: {kind}")
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    if not isinstance(schema, Mapping):
        return ""
    kind = schema.get("type")
    is_plain = isinstance(kind, str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _BOUNDS.get(str(kind), ()) if is_plain else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + _comment(bounds, indent)


def _comment(text: str | None, indent: str) -> str:
    lines = text.split("\n") if text else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
