"""A conversation to a prompt, with all that its reply has to be steered and read by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.conversation import Conversation, Turn, merged
from moeray.cluster.text.dialects import HARMONY, THOUGHT, dialect_of
from moeray.cluster.text.harmony.channels import Channels
from moeray.cluster.text.harmony.history import HarmonyHistory
from moeray.cluster.text.limits import check_schemas
from moeray.cluster.text.parts import Call, Json, Tool
from moeray.cluster.text.pictures import Picture, indices_in
from moeray.cluster.text.reading.reader import Reader
from moeray.cluster.text.rendering.abilities import KEEP_THOUGHTS, Abilities
from moeray.cluster.text.rendering.efforts import nearest_effort
from moeray.cluster.text.rendering.history import History
from moeray.cluster.text.rendering.template import ChatTemplate
from moeray.cluster.text.rendering.turn_order import arranged
from moeray.cluster.text.rendering.turns import TurnEncoder
from moeray.cluster.text.reply_form import ReplyForm
from moeray.cluster.text.tags import Tags
from moeray.cluster.text.tokenizer import FarTooLong, Tokenizer
from moeray.workers.engine.messages import Guidance, Opening
from moeray.workers.errors import UserError

_MANY_TURNS = 500  # fewer are rendered anyway, so that a refusal can give their exact size


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    opening: Opening
    pictures: Sequence[Picture] = ()  # in order; the template has written one token for each


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._turns = TurnEncoder(tokenizer)
        self._template = ChatTemplate(tokenizer, template)
        self._history, self._form = _history_and_form(self._template, tokenizer)
        self.dialect = self._history.dialect

    def prompt(self, chat: Conversation, longest: int | None = None) -> ChatPrompt:
        """Raises FarTooLong for one that is well past `longest` tokens."""
        # With `tool_choice: none` the tools stay if they can, which keeps the prompt cached.
        shown = chat.tools if self._form.can_forbid_calls else chat.callable_tools
        tools = [tool for tool in shown if not tool.deferred]
        turns, begun = _apart_from_reply(chat)
        check_schemas((tool.parameters for tool in tools), enforced=False)
        variables = _variables(chat, self._history.can)
        keeps = all(variables[name] == on for name, on in KEEP_THOUGHTS.items())
        opens = bool(variables.get("add_generation_prompt", True))
        turns = arranged(turns, self._history.can, keeps, opens)
        if longest and len(turns) > _MANY_TURNS and self._fewest_tokens(turns) > longest:
            raise FarTooLong  # some templates go through the whole history for each result
        text, indices = self._rendered(turns, tools, variables)
        text, opening = self._form.opened(text, chat, begun)
        tokens = self._turns.encode(text, chat.cache_salt, longest)
        pictures = [chat.pictures[index] for index in indices]
        return ChatPrompt(self._tokenizer.with_bos(tokens), opening, pictures)

    def guidance(self, chat: Conversation, opening: Opening) -> Guidance | None:
        return self._form.guidance(chat, opening)

    def first_thought(self, tokens: Sequence[int]) -> int:
        """Its position, or 0. Many templates drop thoughts once the user has written again."""
        return self._form.first_thought(tokens)

    def banned(self, chat: Conversation) -> list[int]:
        """Tokens that need a `logit_bias` of minus infinity."""
        return self._form.banned(chat)

    def reader(
        self, chat: Conversation, opening: Opening, stop: Sequence[str], **options: Any
    ) -> Reader:
        """`options` are those of `Reader`."""
        parser, stand_ins = self._form.parser(chat, opening, options.get("keep_control", False))
        return Reader(self._tokenizer, stop, parser, stand_ins, chat.choice.parallel, **options)

    def _rendered(
        self, turns: Sequence[Turn], tools: Sequence[Tool], variables: Json
    ) -> tuple[str, list[int]]:
        """With the indices of the pictures in it."""
        messages, listed = self._history.inputs(turns, tools)
        indices = [index for message in messages for index in indices_in(message["content"])]
        if indices:
            messages = list(map(self._history.illustrated, messages))
        return self._template.quoted(messages, **{**listed, **variables}), indices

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
            return len(self._tokenizer.encode(self._rendered([*turns, question], (), {})[0]))

        base = size(1) + 2  # a text may share a token with the template at each end
        return size(1, 1) - base, size(2) - base


def _history_and_form(template: ChatTemplate, tokenizer: Tokenizer) -> tuple[History, ReplyForm]:
    if dialect_of(template.source) is HARMONY:
        return HarmonyHistory(template, tokenizer), Channels(HARMONY, tokenizer)
    history = History(template, tokenizer)
    return history, Tags(history.dialect, tokenizer, template.source)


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


def _variables(chat: Conversation, can: Abilities) -> Json:
    variables: Json = dict(KEEP_THOUGHTS)
    if chat.thinks is not None:
        variables |= {"thinking": chat.thinks, "enable_thinking": chat.thinks}
    if chat.effort and chat.thinks:
        variables["reasoning_effort"] = nearest_effort(chat.effort, can.efforts)
    elif chat.thinks is False and not can.switches_thinking and "low" in can.efforts:
        variables["reasoning_effort"] = "low"  # or it would do its thinking in the answer
    return {**variables, **chat.variables}
