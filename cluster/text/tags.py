"""Replies that are one text, in which tags set a thought and calls apart."""

from collections.abc import Mapping, Sequence

from moeray.cluster.text.conversation import Conversation, Turn
from moeray.cluster.text.dialects import THINK, THOUGHT, Dialect, frame
from moeray.cluster.text.grammar import Rules, demands_of
from moeray.cluster.text.reading.call_reader import CallReader
from moeray.cluster.text.reading.parser import ReplyParser
from moeray.cluster.text.reply_form import Parser
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.engine.messages import Guidance, Opening


class Tags:
    """A `ReplyForm`."""

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer, template: str) -> None:
        self._dialect, self._tokenizer = dialect, tokenizer
        self._knows_thoughts = THINK in template or THOUGHT in template
        self._calls = CallReader(dialect, tokenizer)
        self._call_starts = self._markers_in(frame(dialect)[0])
        self._other_starts = self._markers_in(dialect.other_start or "")
        self.can_forbid_calls = bool(self._call_starts)

    def opened(self, prompt: str, chat: Conversation, begun: Turn | None) -> tuple[str, Opening]:
        opening, quote = self._opening(prompt.rstrip()), self._tokenizer.quote
        if not begun:
            return prompt, opening
        thought = (quote(begun.thought or "") + THOUGHT) * (opening == "thinking")
        return prompt + thought + quote(begun.content), "answering"

    def guidance(self, chat: Conversation, opening: Opening) -> Guidance | None:
        grammar, budget = self._grammar(chat), chat.longest_thought
        if grammar is None and (budget is None or opening == "answering"):
            return None
        start = self._tokenizer.marker_ids.get(THINK)
        end = self._tokenizer.encode(THOUGHT, add_bos=False)
        exits = list(self._calls.sure_starts) if chat.callable_tools else []
        return Guidance(grammar, opening, budget, start, end, exits)

    def banned(self, chat: Conversation) -> list[int]:
        return [*self._call_starts, *self._other_starts] if chat.forbids_calls else []

    def first_thought(self, tokens: Sequence[int]) -> int:
        start = self._tokenizer.marker_ids.get(THINK)
        return tokens.index(start) if start is not None and start in tokens else 0

    def parser(
        self, chat: Conversation, opening: Opening, keep_control: bool
    ) -> tuple[Parser, Mapping[int, str]]:
        calls = self._calls if chat.callable_tools else None
        trims = self._knows_thoughts and not chat.continued
        guided = bool(chat.choice.names) or any(tool.strict for tool in chat.tools)
        parser = ReplyParser(opening == "thinking", calls, chat.tools, trims, keep_control, guided)
        return parser, calls.stand_ins if calls else {}

    def _grammar(self, chat: Conversation) -> str | None:
        if not (demands := demands_of(chat)).need_grammar:
            return None
        rules = Rules(self._dialect, self._tokenizer, demands)
        replies = [rules.answer()] if demands.constraint else []
        if demands.tools:
            replies.append(rules.calls(chat.choice.parallel))
        # Line breaks follow a thought.
        gap = r"/\n{1,2}/? " if self._knows_thoughts and not demands.text_is_free else ""
        return rules.grammar(f"{gap}({' | '.join(replies)})")

    def _opening(self, prompt: str) -> Opening:
        if prompt.endswith(THINK):
            return "thinking"
        return "free" if self._knows_thoughts and not prompt.endswith(THOUGHT) else "answering"

    def _markers_in(self, text: str) -> list[int]:
        return [piece for piece in self._tokenizer.split(text) if isinstance(piece, int)]
