"""The grammar that holds a reply to a constraint or to tool calls, in llguidance's Lark."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from moeray.cluster.offload import checkpoint
from moeray.cluster.text import schemas
from moeray.cluster.text.conversation import Constraint, Conversation
from moeray.cluster.text.dialects import FIELD, Dialect, frame
from moeray.cluster.text.enforceable import FORMATS, enforceable, string_patterns
from moeray.cluster.text.limits import (
    MAX_GRAMMAR_CHARACTERS,
    check_constraint,
    check_schemas,
    too_large,
)
from moeray.cluster.text.parts import Tool
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.engine.messages import Guidance
from moeray.workers.errors import UserError

# With no line breaks, a model that wants one after `{` settles for `{}`. With any number of them,
# one that is kept from what it wants to say pads without end.
_SPACING = {"whitespace_pattern": r"\n[ \t]{0,64}| "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r'/[^\n<>"]+/'
# What a dialect that writes each parameter by itself, and strings bare, can be held to.
_IDLE = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_IDLE |= {"readOnly", "writeOnly", "nullable", "contentEncoding", "contentMediaType"}
_IDLE |= {"contentSchema"}
_SHARED = {"$defs", "definitions"}
_OF_OBJECTS = _IDLE | _SHARED | {"type", "properties", "required", "additionalProperties"}
_OF_STRINGS = _IDLE | {"type", "enum", "const", "anyOf", "$ref"}
_OF_ONE_STRING = {"pattern", "minLength", "maxLength", "format"}


@dataclass(frozen=True)
class Demands:
    """What a request asks of its reply."""

    tools: Sequence[Tool]  # those that it may call
    required: bool  # it has to
    constraint: Constraint | None  # on an answer
    narrowed: bool  # to some of the tools in the prompt

    @property
    def text_is_free(self) -> bool:
        return not self.required and self.constraint is None

    @property
    def need_grammar(self) -> bool:
        return not self.text_is_free or self.narrowed or any(map(self.holds, self.tools))

    def holds(self, tool: Tool) -> bool:
        """A schema fixes the order of keys, so a tool that did not ask for it is left alone."""
        return self.required or tool.strict


def demands_of(chat: Conversation) -> Demands:
    """Raises UserError for those that cannot be met."""
    choice, tools = chat.choice, chat.callable_tools
    required = choice.mode == "required"
    if required and not tools:
        raise UserError("tool_choice requires a call, but the request has no function tools.")
    if unknown := set(choice.names) - {tool.name for tool in chat.tools}:
        raise UserError(f"tool_choice names {min(unknown)[:200]!r}, which is not among the tools.")
    tools = [tool for tool in tools if not choice.names or tool.name in choice.names]
    constraint = None if required else chat.constraint
    demands = Demands(tools, required, constraint, bool(choice.names))
    if chat.continued and not demands.text_is_free:
        raise UserError("A continued message cannot be held to a schema or to a tool call.")
    held = [tool.parameters for tool in tools if demands.holds(tool)]
    check_schemas([*held, constraint and constraint.kind == "json" and constraint.value], True)
    return demands


def text_guidance(constraint: Constraint) -> Guidance:
    """For a completion that is no chat, and so has no thought and no calls."""
    return Guidance(f"start: {_expression(constraint)}")


def _expression(constraint: Constraint) -> str:
    check_constraint(constraint)
    value = constraint.value
    match constraint.kind:
        case "json":
            return _json(enforceable(value, strict=True), strict=True)
        case "regex":
            return _regex(value)
        case "choice":
            return " | ".join(map(lark_text, value))
        case "grammar":
            try:
                return f"%lark {{\n{any_to_lark(value)}\n}}"
            except Exception as error:
                raise UserError(f"The grammar is neither GBNF nor Lark: {error}") from None


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def _json(schema: Mapping[str, Any], strict: bool) -> str:
    options = _SPACING if strict else _SPACING | _LENIENT
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


class Rules:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer, demands: Demands) -> None:
        self._lines: list[str] = []
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._demands = demands
        self._size = 0

    def grammar(self, start: str) -> str:
        """The whole of it, for this expression."""
        self._spend(start)
        return "\n".join([f"start: {start}", *self._lines])

    def answer(self) -> str:
        constraint = self._demands.constraint
        return self.add(_expression(constraint)) if constraint else ANY_TEXT

    def json(self, schema: Mapping[str, Any], strict: bool) -> str:
        return self.add(_json(schema, strict))

    def calls(self, parallel: bool) -> str:
        """Where text is free, any may come before and after, and the calls may be left out."""
        dialect, tools, after_text = self._dialect, self._demands.tools, self._demands.text_is_free
        before, between, after = frame(dialect)
        starts = [before]
        if dialect.other_start:
            starts.append(before.replace(dialect.start, dialect.other_start))
        start = " | ".join(map(self._text_until if after_text else self.literal, starts))
        body = self.add(" | ".join(map(self._body, tools)))
        more = f"({self.literal(between)} {body})*" if parallel else ""
        calls = f"({start}) {body} {more} {self.literal(after)}"
        return f"({calls})* {ANY_TEXT}" if after_text else calls

    def arguments(self, tool: Tool) -> str:
        if not self._demands.holds(tool):
            return self._any_arguments
        tool = replace(tool, parameters=enforceable(tool.parameters or {}, tool.strict))
        return self._tagged(tool) if self._dialect.parameter else self._object(tool)

    def _body(self, tool: Tool) -> str:
        arguments = self.arguments(tool)
        if blank := self._dialect.no_parameters:
            arguments += f" {lark_text(blank)}?"
        fields = {"name": lark_text(tool.name), "index": "/[0-9]{1,6}/", "arguments": arguments}
        return self._filled(self._dialect.body, fields)

    @cached_property
    def _any_arguments(self) -> str:
        if self._dialect.parameter is None:
            return self.json({"type": "object"}, strict=False)
        opening, _, closing = self._dialect.parameter.partition("$value")
        opener = self._filled(opening, {"key": _ANY_KEY, "string": '("true" | "false")'})
        return self.add(f"{opener} {self._text_until(closing)}") + "*"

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
        described = schemas.properties(root)
        required = [k for b in schemas.branches(root, root) for k in schemas.listed(b, "required")]
        if tool.strict:
            self._require_none(tool, {k for k in root.keys() - _OF_OBJECTS if k[:2] != "x-"})
            missing = set(map(str, required)) - described.keys()
            self._require_none(tool, [f"the undescribed {key}" for key in missing])
        if not described:
            others = schemas.others(root)
            if others and isinstance(others, Mapping):
                return f"({self._parameter(_ANY_KEY, others, tool)})*"
            is_open = root and "properties" not in root if others is None else others is not False
            return self._any_arguments if is_open else ""
        for key, schema in described.items():
            parameter = self._parameter(lark_text(key), schema, tool)
            steps.append(f"({parameter}){'' if key in required else '?'}")
        return " ".join(steps)

    def _parameter(self, key: str, schema: Any, tool: Tool) -> str:
        """`key` is an expression."""
        root = tool.parameters or {}
        opening, _, closing = (self._dialect.parameter or "").partition("$value")

        def form(value: str, is_string: bool) -> str:
            fields = {"key": key, "string": lark_text(json.dumps(is_string))}
            return f"{self._filled(opening, fields)} {value}"

        kinds, end = schemas.types(schema, root) or {"string"}, self.literal(closing)
        if "string" not in kinds:
            return form(f"{self.json(_apart(schema, root), tool.strict)} {end}", False)
        text = self._strict_text(schemas.branches(schema, root), tool) if tool.strict else ANY_TEXT
        if tool.strict:
            self._require_none(tool, [f"string or {kind}" for kind in kinds - {"string", "null"}])
        words = " | ".join(map(lark_text, schemas.words(schema, root)))
        forms = [form(f"({words}) {end}" if words else self._text_until(closing, text), True)]
        if others := sorted(kinds - {"string"}):
            forms.append(form(f"{self.json({'type': others}, strict=False)} {end}", False))
        return " | ".join(forms)

    def _strict_text(self, nodes: Sequence[Mapping[str, Any]], tool: Tool) -> str:
        """What a bare string may be. Of several kinds of string, that is the first."""
        keywords = {keyword for node in nodes for keyword in node if not keyword.startswith("x-")}
        self._require_none(tool, keywords - _OF_STRINGS - _OF_ONE_STRING)
        self._require_none(tool, {n["format"] for n in nodes if "format" in n} - FORMATS.keys())
        patterns = next(filter(None, map(string_patterns, nodes)), None)
        return f"({' & '.join(map(_regex, patterns))})" if patterns else ANY_TEXT

    def _require_none(self, tool: Tool, unenforced: Collection[str]) -> None:
        if unenforced:
            raise UserError(
                f"The strict tool {tool.name[:200]!r} uses {min(unenforced)[:200]}, which the "
                f"{self._dialect.name} call format cannot enforce. Remove that, or `strict`."
            )

    def _text_until(self, closing: str, text: str = ANY_TEXT) -> str:
        """Free text would swallow what follows it, so the two are one lexeme, up to a marker."""
        first, *rest = self._tokenizer.split(closing)
        name = f"TEXT_{len(self._lines)}"
        self._lines.append(f"{name}: {text} {'' if isinstance(first, int) else lark_text(first)}")
        if isinstance(first, int):
            return f"{name} {self.literal(closing)}"
        if rest:
            return f"{name} {self.literal(closing.removeprefix(first))}"
        return self.add(name, "[lazy]")

    def _filled(self, form: str, fields: Mapping[str, str]) -> str:
        pieces = enumerate(FIELD.split(form))
        return " ".join(fields[piece] if at % 2 else self.literal(piece) for at, piece in pieces)

    def literal(self, text: str) -> str:
        pieces = self._tokenizer.split(text)
        return " ".join(f"<[{p}]>" if isinstance(p, int) else lark_text(p) for p in pieces)

    def add(self, expression: str, attributes: str = "") -> str:
        self._spend(expression)
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {expression}")
        return name

    def _spend(self, expression: str) -> None:
        checkpoint()
        self._size += len(expression)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise too_large(f"{MAX_GRAMMAR_CHARACTERS:,} characters")


def _apart(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A parameter's schema, with the tool's inside it for its references to lead to."""
    reference = '"$ref": "#'
    if reference not in json.dumps(schema):
        return schema
    whole = json.dumps({**schema, "$defs": {"tool": root}})
    return json.loads(whole.replace(reference, f"{reference}/$defs/tool"))


def lark_text(text: str) -> str:
    """Lark takes no raw DEL in a string, nor a character in two escaped halves."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
