"""A conversation as gpt-oss's template wants it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from moeray.cluster.text.arguments import dumps
from moeray.cluster.text.conversation import Turn
from moeray.cluster.text.harmony.headers import COMMENTARY, MESSAGE, NEXT
from moeray.cluster.text.parts import Json, Tool
from moeray.cluster.text.rendering.history import History
from moeray.cluster.text.rendering.template import Verbatim


class HarmonyHistory(History):
    def inputs(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> tuple[list[Json], Json]:
        return super().inputs(list(_one_call_each(turns)), list(map(_printable, tools)))

    def _message(self, turn: Turn, earlier_calls: int) -> Json:
        message = super()._message(turn, earlier_calls) | {"thinking": turn.thought or None}
        if turn.thought and turn.content and "tool_calls" in message:
            # The template refuses a preamble beside a thought. This writes both as the model did.
            thought, preamble = self._quote(turn.thought), self._quote(turn.content)
            both = Verbatim(thought + NEXT + COMMENTARY + MESSAGE + preamble)
            message |= {"thinking": both, "content": ""}
        return message


def _one_call_each(turns: Sequence[Turn]) -> Iterator[Turn]:
    """The template shows only a turn's first call, and names each result after it."""
    waiting: list[Turn] = []
    for turn in turns:
        if turn.calls:
            waiting = [Turn("assistant", calls=[call]) for call in reversed(turn.calls[1:])]
        yield replace(turn, calls=turn.calls[:1]) if turn.calls else turn
        if turn.role == "tool" and waiting:
            yield waiting.pop()


def _printable(tool: Tool) -> Tool:
    """Beside a list of choices, the template fails on a default that is not a string."""

    def mended(schema: Any) -> Any:
        has_choices = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
        if has_choices and not isinstance(schema.get("default", ""), str):
            return {**schema, "default": dumps(schema["default"])}
        return schema

    root = tool.parameters or {}
    if not isinstance(described := root.get("properties"), Mapping):
        return tool
    described = {key: mended(schema) for key, schema in described.items()}
    return replace(tool, parameters={**root, "properties": described})
