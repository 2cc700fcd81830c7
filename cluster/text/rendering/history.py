"""A conversation as one template wants its messages.

Templates differ in what they can render. What one lacks is made up for.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.arguments import arguments_of, dumps
from moeray.cluster.text.conversation import Turn
from moeray.cluster.text.dialects import HERMES, dialect_of
from moeray.cluster.text.parts import Call, Json, Tool
from moeray.cluster.text.pictures import MARK, as_template_parts, between_marks
from moeray.cluster.text.rendering import typescript
from moeray.cluster.text.rendering.abilities import Abilities
from moeray.cluster.text.rendering.call_writer import write_calls
from moeray.cluster.text.rendering.template import Arguments, ChatTemplate, Verbatim
from moeray.cluster.text.tokenizer import Tokenizer

_EXAMPLE = Call("tool_name", '{"parameter": "value"}')


class History:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._quote = tokenizer.quote
        self._declares = typescript.VARIABLE in template.source
        self.dialect = dialect_of(template.source) or HERMES  # which any other is asked to use
        self.can = Abilities(template)

    def inputs(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> tuple[list[Json], Json]:
        """The template's messages, and its variables for tools. Calls have to be `paired`."""
        if "$index" in self.dialect.body:
            turns = _numbered(turns)
        messages, calls = [], 0
        for turn in turns:
            checkpoint()
            messages.append(self._message(turn, calls))
            calls += len(turn.calls)
        has_system = bool(turns) and turns[0].role == "system"
        if tools and not self.can.lists_tools:
            messages, tools = self._instructed(messages, has_system, self._describe(tools)), ()
        elif tools and has_system and self.dialect.reminder:
            messages = self._instructed(messages, has_system, self.dialect.reminder)
        if not self.can.has_system:
            messages = [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
        if not self.can.repeats_roles:
            messages = self._alternating(messages)
        variables: Json = {"tools": [tool.for_template() for tool in tools] or None}
        if self._declares:
            variables[typescript.VARIABLE] = typescript.declarations(tools)
        return messages, variables

    def illustrated(self, message: Json) -> Json:
        """One of `inputs`' messages, with pictures in place of its marks."""
        if not MARK.search(content := message["content"]):
            return message
        if message["role"] == "tool" and (written := self.can.picture_for_results):
            quoted = between_marks(self._quote, content)
            return message | {"content": Verbatim(MARK.sub(lambda _: written, quoted))}
        return message | {"content": as_template_parts(content)}

    def _message(self, turn: Turn, earlier_calls: int) -> Json:
        if turn.role == "tool" and not self.can.has_results:
            return {"role": "user", "content": f"<tool_response>\n{turn.content}\n</tool_response>"}
        message: Json = {
            "role": turn.role,
            "content": turn.content,
            "name": turn.name,
            "reasoning_content": turn.thought,
            "tool_call_id": turn.call_id,
        }
        calls = list(map(self._as_written, turn.calls))
        if calls and self.can.writes_calls:
            message["tool_calls"] = list(map(_for_template, calls))
        elif calls:
            calls = [Call(self._quote(c.name), self._quote(c.arguments)) for c in calls]
            written = write_calls(self.dialect, calls, earlier_calls)
            message["content"] = Verbatim(self._quote(turn.content) + written)
        return message

    def _as_written(self, call: Call) -> Call:
        """Clients respace arguments. Only where a reader gives out the model's text is it kept."""
        checkpoint()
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

    def _alternating(self, messages: list[Json]) -> list[Json]:
        joined: list[Json] = []
        for role, group in groupby(messages, lambda message: message["role"]):
            run = list(group)
            if role == "user":
                texts = (message["content"] for message in run)
                quote = partial(between_marks, self._quote)
                quoted = (t if isinstance(t, Verbatim) else quote(t) for t in texts)
                run = [run[0] | {"content": Verbatim("\n\n".join(quoted))}]
            joined += run
        return joined


def _for_template(call: Call) -> Json:
    checkpoint()
    values = arguments_of(call)
    arguments = Arguments(values, call.arguments if values else "{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _numbered(turns: Sequence[Turn]) -> list[Turn]:
    """Kimi copies the form of the ids in its history, and only its own form names a function."""
    ids: list[str] = []
    numbered, results = [], 0
    for turn in turns:
        calls = []
        for call in turn.calls:
            checkpoint()
            ids.append(f"functions.{call.name}:{len(ids)}")
            calls.append(replace(call, id=ids[-1]))
        numbered.append(
            replace(turn, calls=calls, call_id=ids[results] if turn.role == "tool" else None)
        )
        results += turn.role == "tool"
    return numbered
