"""The model as clients know it: its name, its limits and its text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.window import longest_request
from moeray.workers.errors import UserError


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


Prompt = str | Sequence[int] | Conversation


class ContextExceeded(UserError):
    """Agents recognise this one, and shorten their history."""


@dataclass(frozen=True)
class ModelCard:
    """Plain data, so that it can be sent to the router."""

    name: str
    context: int
    vocab_size: int
    vocabulary: Vocabulary
    chat_template: str | None = None  # in place of the vocabulary's
    shifts: bool = False  # whether the engine makes room in a full context

    @property
    def longest(self) -> int:
        """The most tokens in a request, reply included."""
        return longest_request(self.context, self.shifts)


class ServedModel:
    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.tokenizer = Tokenizer(card.vocabulary)
        self._template = ChatTemplate(self.tokenizer, card.chat_template)

    def encode(self, prompt: Prompt) -> Sequence[int]:
        """Tokens that the model knows, and that leave room for a reply."""
        if isinstance(prompt, Conversation):
            prompt = self._template.encode(prompt.messages, **prompt.variables)
        elif isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        if not prompt:
            raise UserError("The prompt is empty. Send at least one token.")
        if len(prompt) >= self.card.longest:
            raise ContextExceeded(
                f"This model's maximum context length is {self.card.longest} tokens, reply "
                f"included, but the prompt has {len(prompt)}. Shorten it, or raise --max-context."
            )
        self.require_known(prompt)
        return prompt

    def require_known(self, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.card.vocab_size:
                raise UserError(
                    f"Token id {token} is unknown. Use 0 to {self.card.vocab_size - 1}."
                )
