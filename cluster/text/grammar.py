"""The grammar that holds a reply to a schema or to tool calls, in llguidance's Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from moeray.cluster.text import schemas
from moeray.cluster.text.calls import FIELD
from moeray.cluster.text.conversation import Conversation
from moeray.cluster.text.dialects import Dialect, frame
from moeray.cluster.text.parts import Tool
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.errors import UserError

# With free white space, a model that is kept from what it wants to say pads without end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}


def grammar_for(
    chat: Conversation, dialect: Dialect, tokenizer: Tokenizer, after_thought: bool
) -> str | None:
    choice, tools = chat.choice, chat.callable_tools
    if choice.mode == "required" and not tools:
        raise UserError("tool_choice requires a call, but the request has no function tools.")
    if unknown := set(choice.names) - {tool.name for tool in chat.tools}:
        raise UserError(f"tool_choice names {min(unknown)[:200]!r}, which is not among the tools.")
    if choice.mode != "required" and chat.schema is None:
        return None
    rules, replies = _Rules(dialect, tokenizer), []
    if choice.mode != "required" and chat.schema is not None:
        replies.append(rules.json(chat.schema, strict=True))
    if tools := [tool for tool in tools if not choice.names or tool.name in choice.names]:
        replies.append(rules.calls(tools, choice.parallel))
    gap = r"/\n{1,2}/? " if after_thought else ""
    return "\n".join([f"start: {gap}({' | '.join(replies)})", *rules.lines])


class _Rules:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._dialect = dialect
        self._tokenizer = tokenizer

    def json(self, schema: Mapping[str, Any], strict: bool) -> str:
        options = _SPACING if strict else _SPACING | _LENIENT
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def calls(self, tools: Sequence[Tool], parallel: bool) -> str:
        before, between, after = map(self._literal, frame(self._dialect))
        body = self._rule(" | ".join(map(self._body, tools)))
        return f"{before} {body} {f'({between} {body})*' if parallel else ''} {after}"

    def _body(self, tool: Tool) -> str:
        arguments = self._tagged(tool) if self._dialect.parameter else self._object(tool)
        fields = {"name": _text(tool.name), "index": "/[0-9]{1,6}/", "arguments": arguments}
        return self._filled(self._dialect.body, fields)

    def _object(self, tool: Tool) -> str:
        """A tool has no use for parameters that it does not list."""
        schema = {**(tool.parameters or {"properties": {}}), "type": "object"}
        own = schema.get("properties")
        if isinstance(own, dict) and len(schemas.branches(schema, schema)) == 1:
            required = schemas.listed(schema, "required")
            if all(isinstance(key, str) and key in own for key in required):
                schema.setdefault("additionalProperties", False)
        return self.json(schema, tool.strict)

    def _tagged(self, tool: Tool) -> str:
        root, steps = tool.parameters or {}, []
        required = [
            key for b in schemas.branches(root, root) for key in schemas.listed(b, "required")
        ]
        for key, schema in schemas.properties(root).items():
            steps.append(f"({self._parameter(key, schema, tool)}){'' if key in required else '?'}")
        return " ".join(steps)

    def _parameter(self, key: str, schema: Any, tool: Tool) -> str:
        root = tool.parameters or {}
        opening, _, closing = (self._dialect.parameter or "").partition("$value")
        is_text = "string" in (schemas.types(schema, root) or {"string"})
        fields = {"key": _text(key), "string": _text(json.dumps(is_text))}
        if not is_text:
            shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
            value = f"{self.json(shared | schema, tool.strict)} {self._literal(closing)}"
        elif words := [w for w in schemas.constants(schema, root) if isinstance(w, str)]:
            value = f"({' | '.join(map(_text, words))}) {self._literal(closing)}"
        else:
            value = self._text_until(closing)
        return f"{self._filled(opening, fields)} {value}"

    def _text_until(self, closing: str) -> str:
        """Free text would swallow what follows it, so the two are one lexeme, up to a marker."""
        first, *rest = self._tokenizer.split(closing)
        if isinstance(first, int):
            return f"/(?s:.+)/? {self._literal(closing)}"
        name = f"TEXT_{len(self.lines)}"
        self.lines.append(f"{name}: /(?s:.*)/ {_text(first)}")
        if rest:
            return f"{name} {self._literal(closing.removeprefix(first))}"
        return self._rule(name, "[lazy]")

    def _filled(self, form: str, fields: Mapping[str, str]) -> str:
        pieces = enumerate(FIELD.split(form))
        return " ".join(fields[piece] if at % 2 else self._literal(piece) for at, piece in pieces)

    def _literal(self, text: str) -> str:
        pieces = self._tokenizer.split(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else _text(p) for p in pieces)

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{attributes}: {expression}")
        return name


def _text(text: str) -> str:
    """Lark takes no raw DEL in a string, nor a character in two escaped halves."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
