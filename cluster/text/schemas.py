"""What a tool's JSON schema says about its parameters. A client's schema may be any JSON."""

from collections.abc import Mapping
from typing import Any

COMBINERS = ("anyOf", "oneOf", "allOf")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def listed(schema: Any, keyword: str) -> list[Any]:
    found = schema.get(keyword) if isinstance(schema, Mapping) else None
    return found if isinstance(found, list) else []


def branches(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """The schema, and all that it refers to or combines."""
    found: dict[int, Mapping[str, Any]] = {}
    waiting = [schema]
    while waiting:
        if not isinstance(node := waiting.pop(), Mapping) or id(node) in found:
            continue
        found[id(node)] = node
        waiting += [part for key in COMBINERS for part in listed(node, key)]
        if isinstance(reference := node.get("$ref"), str):
            target = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            waiting.append(target)
    return list(found.values())


def properties(schema: Any) -> dict[str, Any]:
    tables = (branch.get("properties") for branch in reversed(branches(schema, schema)))
    return {key: value for t in tables if isinstance(t, Mapping) for key, value in t.items()}


def others(schema: Any) -> Any:
    """The schema of the properties that are not described, or None if it gives none."""
    return schema.get("additionalProperties") if isinstance(schema, Mapping) else None


def constants(schema: Any, root: Any) -> list[Any]:
    nodes = branches(schema, root)
    named = [node["const"] for node in nodes if "const" in node]
    return named + [value for node in nodes for value in listed(node, "enum")]


def words(schema: Any, root: Any) -> list[str]:
    """The only strings that the schema allows, or none if it does not list them."""
    for node in branches(schema, root):
        is_open = not {"const", "enum", "$ref", *COMBINERS} & node.keys()
        if is_open and "string" in (types(node, root) or {"string"}):
            return []
    return [value for value in constants(schema, root) if isinstance(value, str)]


def types(schema: Any, root: Any) -> set[str]:
    """Empty if the schema does not say. Integers count as numbers."""
    nodes = branches(schema, root)
    names = [name for node in nodes for name in listed(node, "type") or [node.get("type")]]
    declared = {"number" if n == "integer" else n for n in names if isinstance(n, str)}
    return declared | set(map(type_of, constants(schema, root)))
