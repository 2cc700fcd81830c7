"""How a reply is divided into thoughts, answers and calls: by tags, or by Harmony's channels."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from moeray.cluster.text.conversation import Conversation, Turn
from moeray.cluster.text.parts import Part
from moeray.workers.engine.messages import Guidance, Opening


class Parser(Protocol):
    """One reply's text to its parts, the same however the text is cut."""

    @property
    def thinking(self) -> bool: ...

    def push(self, text: str) -> list[Part]: ...

    def finish(self, cut_short: bool) -> list[Part]:
        """A call that was cut short is dropped."""


class ReplyForm(Protocol):
    @property
    def can_forbid_calls(self) -> bool:
        """If not, tools that may not be called have to be left out of the prompt."""

    def opened(self, prompt: str, chat: Conversation, begun: Turn | None) -> tuple[str, Opening]:
        """The template's quoted prompt, with as much of the reply as is settled."""

    def guidance(self, chat: Conversation, opening: Opening) -> Guidance | None: ...

    def banned(self, chat: Conversation) -> list[int]:
        """Tokens that need a `logit_bias` of minus infinity."""

    def first_thought(self, tokens: Sequence[int]) -> int:
        """Its position, or 0."""

    def parser(
        self, chat: Conversation, opening: Opening, keep_control: bool
    ) -> tuple[Parser, Mapping[int, str]]:
        """With the stand-ins that it needs for control tokens."""
