"""A chat request, whichever API it came by."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.parts import Call, Tool
from moeray.cluster.text.pictures import Picture

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Turn:
    role: Role
    content: str = ""
    thought: str | None = None
    calls: Sequence[Call] = ()
    call_id: str | None = None  # the call that a tool's turn answers
    name: str | None = None


def merged(pieces: Iterable[Turn]) -> list[Turn]:
    """A reply may come back in several pieces, which were one turn."""
    turns: list[Turn] = []
    for role, group in groupby(pieces, lambda turn: turn.role):
        checkpoint()
        run = list(group)
        if role == "assistant" and len(run) > 1:
            content = "\n".join(turn.content for turn in run if turn.content)
            thought = "\n".join(turn.thought for turn in run if turn.thought) or None
            calls = [call for turn in run for call in turn.calls]
            run = [replace(run[0], content=content, thought=thought, calls=calls)]
        turns += run
    return turns


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] = ()  # those that a call is chosen from; empty for all
    parallel: bool = True


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON schema; a pattern; a list of texts; a grammar in GBNF or Lark


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()
    choice: ToolChoice = ToolChoice()
    constraint: Constraint | None = None  # on the answer
    effort: str | None = None  # "none" turns thinking off, and any other turns it on
    thinking: bool | None = None  # overrides `effort`; with neither, the template decides
    thinking_budget: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continued: bool = False  # the reply goes on from the last turn's text
    cache_salt: str = ""  # turns are remembered, tokenized, for those who bring the same one
    pictures: Sequence[Picture] = ()  # those that the marks in its turns stand for

    @property
    def thinks(self) -> bool | None:
        for name in ("enable_thinking", "thinking"):
            if isinstance(switch := self.variables.get(name), bool):
                return switch
        if self.thinking is None and self.effort:
            return self.effort != "none"
        return self.thinking

    @property
    def longest_thought(self) -> int | None:
        """A template with no switch for thinking is obeyed by ending the thought at once."""
        return 0 if self.thinks is False else self.thinking_budget

    @property
    def forbids_calls(self) -> bool:
        return bool(self.tools) and self.choice.mode == "none"

    @property
    def callable_tools(self) -> Sequence[Tool]:
        return () if self.choice.mode == "none" else self.tools
