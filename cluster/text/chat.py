"""A conversation to a prompt, with all that its reply has to be steered and read by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moeray.cluster.text.call_reader import CallReader
from moeray.cluster.text.conversation import Conversation
from moeray.cluster.text.dialects import THINK, THOUGHT, frame
from moeray.cluster.text.grammar import grammar_for
from moeray.cluster.text.history import History
from moeray.cluster.text.limits import check_schemas
from moeray.cluster.text.parser import ReplyParser
from moeray.cluster.text.reader import Reader
from moeray.cluster.text.template import ChatTemplate
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.cluster.text.turns import TurnEncoder
from moeray.workers.engine.messages import Guidance, Opening
from moeray.workers.errors import UserError

# Templates' names for keeping earlier turns' thoughts. Dropping them would lose the cached prefix.
_KEEP_THOUGHTS = {"clear_thinking": False, "drop_thinking": False, "preserve_thinking": True}


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    opening: Opening


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._turns = TurnEncoder(tokenizer)
        self._template = ChatTemplate(tokenizer, template)
        self._knows_thoughts = THINK in self._template.source or THOUGHT in self._template.source
        self._history = History(self._template, tokenizer)
        self.dialect = dialect = self._history.dialect
        self._calls = CallReader(dialect, tokenizer)
        self._call_starts = self._markers_in(frame(dialect)[0])
        self._other_starts = self._markers_in(dialect.other_start or "")

    def prompt(self, chat: Conversation, longest: int | None = None) -> ChatPrompt:
        """Raises FarTooLong for one that is well past `longest` tokens."""
        turns, tools = chat.turns, chat.tools
        if chat.continued and not (turns and turns[-1].role == "assistant" and not turns[-1].calls):
            raise UserError("Only an assistant's message without tool calls can be continued.")
        check_schemas((tool.parameters for tool in tools), enforced=False)
        if not self._call_starts:  # no token can be banned, so unwanted tools have to be hidden
            tools = chat.callable_tools
        messages, listed = self._history.inputs(turns[:-1] if chat.continued else turns, tools)
        variables: dict[str, Any] = {"tools": listed, **_KEEP_THOUGHTS}
        if chat.thinks is not None:
            variables |= {"thinking": chat.thinks, "enable_thinking": chat.thinks}
        if chat.effort and chat.thinks:
            variables["reasoning_effort"] = chat.effort
        text = self._template.quoted(messages, **{**variables, **chat.variables})
        opening = self._opening(text.rstrip())
        if chat.continued:
            text += THOUGHT * (opening == "thinking") + self._tokenizer.quote(turns[-1].content)
            opening = "answering"
        return ChatPrompt(self._turns.encode(text, chat.cache_salt, longest), opening)

    def guidance(self, chat: Conversation, opening: Opening) -> Guidance | None:
        grammar = grammar_for(chat, self.dialect, self._tokenizer, self._knows_thoughts)
        # A template with no switch for thinking is obeyed by ending the thought at once.
        budget = 0 if chat.thinks is False else chat.thinking_budget
        if grammar is None and (budget is None or opening == "answering"):
            return None
        start = self._tokenizer.marker_ids.get(THINK)
        end = self._tokenizer.encode(THOUGHT, add_bos=False)
        exits = list(self._calls.sure_starts) if chat.callable_tools else []
        return Guidance(grammar, opening, budget, start, end, exits)

    def banned(self, chat: Conversation) -> list[int]:
        """Tokens that need a `logit_bias` of minus infinity.

        With `tool_choice: none` the tools stay in the prompt, which keeps it cached.
        """
        unwanted = chat.tools and not chat.callable_tools
        return [*self._call_starts, *self._other_starts] if unwanted else []

    def reader(
        self,
        chat: Conversation,
        opening: Opening,
        stop: Sequence[str],
        *,
        keep_control: bool = False,
        keep_stop: bool = False,
    ) -> Reader:
        calls = self._calls if chat.callable_tools else None
        trims = self._knows_thoughts and not chat.continued
        parser = ReplyParser(opening == "thinking", calls, chat.tools, trims, keep_control)
        stand_ins = calls.stand_ins if calls else None
        return Reader(
            self._tokenizer,
            stop,
            parser,
            stand_ins,
            chat.choice.parallel,
            keep_control=keep_control,
            keep_stop=keep_stop,
        )

    def _opening(self, prompt: str) -> Opening:
        if prompt.endswith(THINK):
            return "thinking"
        return "free" if self._knows_thoughts and not prompt.endswith(THOUGHT) else "answering"

    def _markers_in(self, text: str) -> list[int]:
        return [piece for piece in self._tokenizer.split(text) if isinstance(piece, int)]
