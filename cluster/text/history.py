"""A conversation as one template wants its messages.

Templates differ in what they can render. Each is tried once, and what it lacks is made up for.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from moeray.cluster.text.arguments import arguments_of, dumps
from moeray.cluster.text.call_writer import write_calls
from moeray.cluster.text.conversation import Turn
from moeray.cluster.text.dialects import HERMES, dialect_of
from moeray.cluster.text.parts import Call, Json, Tool
from moeray.cluster.text.template import Arguments, ChatTemplate, Verbatim
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.errors import UserError

_EXAMPLE = Call("tool_name", '{"parameter": "value"}')


class History:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._quote = tokenizer.quote
        native = dialect_of(template.source)
        self.dialect = native or HERMES  # which a model without one is asked to use

        question = {"role": "user", "content": "@a"}
        answer = {"role": "assistant", "content": "@b"}
        calling = answer | {"tool_calls": [_for_template(Call("@c", "{}", "0"))]}
        result = {"role": "tool", "content": "@d", "tool_call_id": "0"}
        late = [question, answer, {"role": "system", "content": "@c"}, question | {"content": "@d"}]
        tools = [Tool("@c", None, None).for_template()]
        self._lists_tools = bool(native) and self._shows([question], "c", tools=tools)
        self._writes_calls = bool(native) and self._shows([question, calling, result], "abcd")
        self._has_results = self._shows([question, answer, result], "abd") or self._writes_calls
        self._has_late_system = self._shows(late, "abcd")

    def inputs(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> tuple[list[Json], Any]:
        """The template's `messages` and `tools`."""
        turns = _results_in_order(turns)
        if "$index" in self.dialect.body:
            turns = _numbered(turns)
        if not self._has_late_system:
            turns = _system_joined(turns)
        messages, calls = [], 0
        for turn in turns:
            messages.append(self._message(turn, calls))
            calls += len(turn.calls)
        has_system = bool(turns) and turns[0].role == "system"
        if tools and not self._lists_tools:
            return self._instructed(messages, has_system, self._describe(tools)), None
        if tools and has_system and self.dialect.reminder:
            messages = self._instructed(messages, has_system, self.dialect.reminder)
        return messages, [tool.for_template() for tool in tools] or None

    def _message(self, turn: Turn, earlier_calls: int) -> Json:
        if turn.role == "tool" and not self._has_results:
            return {"role": "user", "content": f"<tool_response>\n{turn.content}\n</tool_response>"}
        message: Json = {
            "role": turn.role,
            "content": turn.content,
            "name": turn.name,
            "reasoning_content": turn.thought,
            "tool_call_id": turn.call_id,
        }
        calls = list(map(self._as_written, turn.calls))
        if calls and self._writes_calls:
            message["tool_calls"] = list(map(_for_template, calls))
        elif calls:
            calls = [Call(self._quote(c.name), self._quote(c.arguments)) for c in calls]
            written = write_calls(self.dialect, calls, earlier_calls)
            message["content"] = Verbatim(self._quote(turn.content) + written)
        return message

    def _as_written(self, call: Call) -> Call:
        """Clients respace arguments. Only where a reader gives out the model's text is it kept."""
        if self.dialect.enveloped or self.dialect.parameter:
            return replace(call, arguments=dumps(arguments_of(call)))
        return call

    def _describe(self, tools: Sequence[Tool]) -> str:
        functions = [tool.for_template()["function"] for tool in tools]
        listing = "".join(
            f"### {f['name']}\nDescription: {f['description']}\n\n"
            f"Parameters: {json.dumps(f['parameters'], ensure_ascii=False)}\n\n"
            for f in functions
        )
        return (
            f"## Tools\nYou have access to the following tools:\n\n{self._quote(listing)}"
            f"To call tools, use exactly this format:\n{write_calls(self.dialect, [_EXAMPLE])}"
        )

    def _instructed(self, messages: list[Json], has_system: bool, text: str) -> list[Json]:
        if has_system:
            text = f"{self._quote(messages[0]['content'])}\n\n{text}"
        return [{"role": "system", "content": Verbatim(text)}, *messages[has_system:]]

    def _shows(self, messages: Sequence[Json], letters: str, **variables: Any) -> bool:
        """Whether the prompt has these probes, in order."""
        try:
            prompt = self._template.render(messages, **variables)
        except UserError:
            return False
        places = [prompt.find(f"@{letter}") for letter in letters]
        return min(places) >= 0 and places == sorted(places)


def _for_template(call: Call) -> Json:
    values = arguments_of(call)
    arguments = Arguments(values, call.arguments if values else "{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _results_in_order(turns: Sequence[Turn]) -> list[Turn]:
    """Most templates write no ids, so only its place says which call a result answers."""
    ordered: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role == "tool" and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].calls)}
            run.sort(key=lambda turn: places.get(turn.call_id or "", len(places)))
        ordered += run
    return ordered


def _numbered(turns: Sequence[Turn]) -> list[Turn]:
    """Kimi copies the form of the ids in its history, and only its own form names a function."""
    numbered, count = [], 0
    ids: dict[str | None, str] = {}
    for turn in turns:
        calls = []
        for call in turn.calls:
            ids[call.id] = f"functions.{call.name}:{count}"
            calls.append(replace(call, id=ids[call.id]))
            count += 1
        numbered.append(replace(turn, calls=calls, call_id=ids.get(turn.call_id, turn.call_id)))
    return numbered


def _system_joined(turns: Sequence[Turn]) -> list[Turn]:
    """A template that moved a late system message to the top would lose the whole cached prefix."""
    joined: list[Turn] = []
    for turn in turns:
        if turn.role != "system" or not joined:
            joined.append(turn)
        elif joined[-1].role == "assistant":
            joined.append(replace(turn, role="user"))
        else:
            joined[-1] = replace(joined[-1], content=f"{joined[-1].content}\n\n{turn.content}")
    return joined
