"""What a chat template can render, found by trying it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from moeray.cluster.text.dialects import THINK, THOUGHT, dialect_of
from moeray.cluster.text.parts import Json, Tool
from moeray.cluster.text.pictures import IMAGE_PART
from moeray.cluster.text.rendering.efforts import known_efforts
from moeray.cluster.text.rendering.template import Arguments, ChatTemplate
from moeray.workers.errors import UserError

# Templates' names for keeping earlier turns' thoughts. Dropping them would lose the cached prefix.
KEEP_THOUGHTS = {"clear_thinking": False, "drop_thinking": False, "preserve_thinking": True}

_SYSTEM = {"role": "system", "content": "@s"}
_QUESTION = {"role": "user", "content": "@a"}
_ANSWER = {"role": "assistant", "content": "@b"}
_FUNCTION = {"name": "@c", "arguments": Arguments({}, "{}")}
_CALLING = _ANSWER | {"tool_calls": [{"id": "0", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "@d", "tool_call_id": "0"}
_FURTHER = {"role": "user", "content": "@e"}


def shows_pictures(template: ChatTemplate, placeholder: str) -> bool:
    try:
        return template.render([_QUESTION | {"content": [IMAGE_PART]}]).count(placeholder) == 1
    except UserError:
        return False


class Abilities:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        dialect = dialect_of(template.source)
        shows, native = self._shows, bool(dialect)
        tools = [Tool("@c", None, None).for_template()]
        self.lists_tools = native and shows([_QUESTION], "c", tools=tools)
        self.writes_calls = native and shows([_QUESTION, _CALLING, _RESULT], "abcd")
        self.has_results = self.writes_calls or shows([_QUESTION, _ANSWER, _RESULT], "abd")
        self.has_system = "@s" in self._prompt([_SYSTEM, _QUESTION])
        self.has_late_system = shows([_QUESTION, _ANSWER, _SYSTEM, _FURTHER], "abse")
        self.repeats_roles = shows([_QUESTION, _FURTHER], "ae")

        opened, bare = (self._prompt([_QUESTION], add_generation_prompt=on) for on in (True, False))
        cue = opened.removeprefix(bare) if opened.startswith(bare) else ""
        cue = cue.partition(THINK)[0].partition(THOUGHT)[0].strip()  # what begins each reply
        greeted = self._prompt([_ANSWER, _FURTHER]).partition("@b")
        answered = self._prompt([_QUESTION, _ANSWER]).partition("@b")
        unasked = self._prompt([_SYSTEM])
        self.starts_unasked = bool(unasked and greeted[1]) and cue in unasked and cue in greeted[0]
        self.goes_on_unasked = bool(answered[1]) and cue in answered[2]

        # Whether text after results may be a turn of its own, when told to keep thoughts or not.
        told = {True: KEEP_THOUGHTS, False: {name: not on for name, on in KEEP_THOUGHTS.items()}}
        self.keeps_thoughts = {on: self._keeps_thoughts(told[on]) for on in told}

        self.switches_thinking = self._asked(True) != self._asked(False)
        self.efforts = (dialect and dialect.efforts) or known_efforts(
            template.source, lambda level: self._asked(True, reasoning_effort=level)
        )

    @cached_property
    def picture_for_results(self) -> str:
        """What it writes for a user's picture, if it cannot write a tool's."""
        parts = [{"type": "text", "text": "@f"}, IMAGE_PART, {"type": "text", "text": "@g"}]

        def between(*messages: Json) -> str:
            prompt = self._prompt([*messages[:-1], messages[-1] | {"content": parts}])
            return prompt.partition("@f")[2].partition("@g")[0]

        asked, answered = between(_QUESTION), between(_QUESTION, _CALLING, _RESULT)
        return "" if asked.strip() in answered else asked

    def _asked(self, thinks: bool, **variables: Any) -> str:
        return self._prompt([_QUESTION], thinking=thinks, enable_thinking=thinks, **variables)

    def _keeps_thoughts(self, switches: dict[str, bool]) -> bool:
        reply = (_CALLING if self.writes_calls else _ANSWER) | {"reasoning_content": "@t"}
        loop = [_QUESTION, reply, _RESULT if self.has_results else _RESULT | {"role": "user"}]
        before, after = (
            self._prompt(messages, thinking=True, enable_thinking=True, **switches)
            for messages in (loop, [*loop, _FURTHER])
        )
        return after.startswith(before.partition("@d")[0]) and "@e" in after

    def _shows(self, messages: Sequence[Json], letters: str, **variables: Any) -> bool:
        """Whether the prompt has these probes, in order."""
        prompt = self._prompt(messages, **variables)
        places = [prompt.find(f"@{letter}") for letter in letters]
        return min(places) >= 0 and places == sorted(places)

    def _prompt(self, messages: Sequence[Json], **variables: Any) -> str:
        try:
            return self._template.render(messages, **variables)
        except UserError:
            return ""
