"""A conversation to a prompt, with all that its reply has to be steered and read by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moeray.cluster.text.calls import CallReader
from moeray.cluster.text.conversation import Conversation
from moeray.cluster.text.dialects import THINK, THOUGHT, frame
from moeray.cluster.text.grammar import grammar_for
from moeray.cluster.text.history import History
from moeray.cluster.text.parser import ReplyParser
from moeray.cluster.text.reader import Reader
from moeray.cluster.text.template import ChatTemplate
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.engine.messages import Guidance, Opening
from moeray.workers.errors import UserError


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    opening: Opening


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, template)
        self._history = History(self._template, tokenizer)
        self.dialect = self._history.dialect
        self._calls = CallReader(self.dialect, tokenizer)

    def prompt(self, chat: Conversation) -> ChatPrompt:
        turns = chat.turns
        if chat.continued and not (turns and turns[-1].role == "assistant" and not turns[-1].calls):
            raise UserError("Only an assistant's message without tool calls can be continued.")
        messages, tools = self._history.inputs(turns[:-1] if chat.continued else turns, chat.tools)
        variables: dict[str, Any] = {"tools": tools}
        if chat.thinks is not None:
            variables |= {"thinking": chat.thinks, "enable_thinking": chat.thinks}
        if chat.effort and chat.thinks:
            variables["reasoning_effort"] = chat.effort
        text = self._template.quoted(messages, **{**variables, **chat.variables})
        opening = self._opening(text.rstrip())
        if chat.continued:
            text += THOUGHT * (opening == "thinking") + self._tokenizer.quote(turns[-1].content)
            opening = "answering"
        return ChatPrompt(self._tokenizer.encode(text, add_bos=False), opening)

    def guidance(self, chat: Conversation, opening: Opening) -> Guidance | None:
        may_think = opening != "answering"
        grammar = grammar_for(chat, self.dialect, self._tokenizer, may_think)
        if grammar and chat.continued:
            raise UserError("A continued message cannot be held to a schema or to a tool call.")
        # A template with no switch for thinking is obeyed by ending the thought at once.
        budget = 0 if chat.thinks is False else chat.thinking_budget
        if grammar is None and (budget is None or not may_think):
            return None
        start = self._tokenizer.marker_ids.get(THINK)
        end = self._tokenizer.encode(THOUGHT, add_bos=False)
        return Guidance(grammar, opening, budget, start, end)

    def banned(self, chat: Conversation) -> list[int]:
        """Tokens that need a `logit_bias` of minus infinity.

        With `tool_choice: none` the tools stay in the prompt, which keeps it cached.
        """
        if chat.callable_tools or not chat.tools:
            return []
        starts = (frame(self.dialect)[0], self.dialect.other_start or "")
        return [p for text in starts for p in self._tokenizer.split(text) if isinstance(p, int)]

    def reader(self, chat: Conversation, opening: Opening, stop: Sequence[str]) -> Reader:
        calls = self._calls if chat.callable_tools else None
        parser = ReplyParser(opening == "thinking", calls, chat.tools)
        stand_ins = calls.stand_ins if calls else None
        return Reader(self._tokenizer, stop, parser, stand_ins, chat.choice.parallel)

    def _opening(self, prompt: str) -> Opening:
        if prompt.endswith(THINK):
            return "thinking"
        knows_thoughts = THOUGHT in self._template.source
        return "free" if knows_thoughts and not prompt.endswith(THOUGHT) else "answering"
