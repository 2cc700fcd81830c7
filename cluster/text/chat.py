"""A conversation to a prompt, with all that its reply has to be steered and read by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.abilities import KEEP_THOUGHTS
from moeray.cluster.text.call_reader import CallReader
from moeray.cluster.text.conversation import Conversation, Turn, merged
from moeray.cluster.text.dialects import THINK, THOUGHT, frame
from moeray.cluster.text.grammar import grammar_for
from moeray.cluster.text.history import History
from moeray.cluster.text.limits import check_schemas
from moeray.cluster.text.parser import ReplyParser
from moeray.cluster.text.parts import Call, Json, Tool
from moeray.cluster.text.reader import Reader
from moeray.cluster.text.template import ChatTemplate
from moeray.cluster.text.tokenizer import FarTooLong, Tokenizer
from moeray.cluster.text.turn_order import arranged
from moeray.cluster.text.turns import TurnEncoder
from moeray.workers.engine.messages import Guidance, Opening
from moeray.workers.errors import UserError

_MANY_TURNS = 500  # fewer are rendered anyway, so that a refusal can give their exact size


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
        turns, begun = _apart_from_reply(chat)
        check_schemas((tool.parameters for tool in chat.tools), enforced=False)
        variables = _variables(chat)
        keeps = all(variables[name] == on for name, on in KEEP_THOUGHTS.items())
        opens = bool(variables.get("add_generation_prompt", True))
        turns = arranged(turns, self._history.can, keeps, opens)
        if longest and len(turns) > _MANY_TURNS and self._fewest_tokens(turns) > longest:
            raise FarTooLong  # some templates go through the whole history for each result
        # Where no token can be banned, unwanted tools have to be hidden.
        text = self._rendered(
            turns, chat.tools if self._call_starts else chat.callable_tools, variables
        )
        opening, quote = self._opening(text.rstrip()), self._tokenizer.quote
        if begun:
            text += (quote(begun.thought or "") + THOUGHT) * (opening == "thinking")
            text, opening = text + quote(begun.content), "answering"
        tokens = self._turns.encode(text, chat.cache_salt, longest)
        return ChatPrompt(self._tokenizer.with_bos(tokens), opening)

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

    def first_thought(self, tokens: Sequence[int]) -> int:
        """Its position, or 0. Many templates drop thoughts once the user has written again."""
        start = self._tokenizer.marker_ids.get(THINK)
        return tokens.index(start) if start is not None and start in tokens else 0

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
        min_tokens: int = 0,
    ) -> Reader:
        calls = self._calls if chat.callable_tools else None
        trims = self._knows_thoughts and not chat.continued
        guided = bool(chat.choice.names) or any(tool.strict for tool in chat.tools)
        parser = ReplyParser(opening == "thinking", calls, chat.tools, trims, keep_control, guided)
        stand_ins = calls.stand_ins if calls else None
        return Reader(
            self._tokenizer,
            stop,
            parser,
            stand_ins,
            chat.choice.parallel,
            keep_control=keep_control,
            keep_stop=keep_stop,
            min_tokens=min_tokens,
        )

    def _rendered(self, turns: Sequence[Turn], tools: Sequence[Tool], variables: Json) -> str:
        messages, listed = self._history.inputs(turns, tools)
        return self._template.quoted(messages, **{**listed, **variables})

    def _fewest_tokens(self, turns: Sequence[Turn]) -> int:
        """A word takes a token at least. A template may drop thoughts, in either field."""
        (first_call, further_call), count = self._call_tokens, 0
        for turn in turns:
            checkpoint()
            count += len(turn.content.rpartition(THOUGHT)[2].split())
            count += first_call + further_call * (len(turn.calls) - 1) if turn.calls else 0
        return count

    @cached_property
    def _call_tokens(self) -> tuple[int, int]:
        """What the template adds for a reply's first call and its result, and for a further one."""

        def size(*replies: int) -> int:
            turns = [question := Turn("user", "a")]
            for calls in replies:
                turns += [
                    Turn("assistant", calls=[Call("f", "{}")] * calls),
                    *[Turn("tool")] * calls,
                ]
            return len(self._tokenizer.encode(self._rendered([*turns, question], (), {})))

        base = size(1) + 2  # a text may share a token with the template at each end
        return size(1, 1) - base, size(2) - base

    def _opening(self, prompt: str) -> Opening:
        if prompt.endswith(THINK):
            return "thinking"
        return "free" if self._knows_thoughts and not prompt.endswith(THOUGHT) else "answering"

    def _markers_in(self, text: str) -> list[int]:
        return [piece for piece in self._tokenizer.split(text) if isinstance(piece, int)]


def _apart_from_reply(chat: Conversation) -> tuple[Sequence[Turn], Turn | None]:
    """The history, and the beginning of the reply if that is given."""
    turns, end = chat.turns, len(chat.turns)
    if not chat.continued:
        return turns, None
    while end and turns[end - 1].role == "assistant" and not turns[end - 1].calls:
        end -= 1
    if end == len(turns):
        raise UserError("Only an assistant's message without tool calls can be continued.")
    return turns[:end], merged(turns[end:])[0]


def _variables(chat: Conversation) -> Json:
    variables: Json = dict(KEEP_THOUGHTS)
    if chat.thinks is not None:
        variables |= {"thinking": chat.thinks, "enable_thinking": chat.thinks}
    if chat.effort and chat.thinks:
        variables["reasoning_effort"] = chat.effort
    return {**variables, **chat.variables}
