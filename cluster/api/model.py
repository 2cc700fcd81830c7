"""The model as clients know it: its name, its limits and its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from moeray.cluster.text import Conversation
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.context_shift import longest_request
from moeray.workers.spec import ModelSpec, VisionSpec

SPARE_BYTES = 1 << 20
BYTES_PER_TOKEN = 32  # several times what text takes, even escaped


def text_bytes(context: int) -> int:
    """The most in a request. It follows the context, so that nobody waits for a hopeless prompt."""
    return SPARE_BYTES + BYTES_PER_TOKEN * context


@dataclass(frozen=True)
class Defaults:
    """The server's, for what a request leaves out. They come before the checkpoint's."""

    sampling: Mapping[str, float] = field(default_factory=dict)  # named as in `Sampling`
    max_tokens: int | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    effort: str | None = None

    def fill(self, chat: Conversation) -> Conversation:
        if chat.thinking_budget is None:
            chat = replace(chat, thinking_budget=self.thinking_budget)
        if chat.thinks is None:
            return replace(chat, thinking=self.thinking, effort=self.effort)
        wants_effort = chat.thinks and not chat.effort and self.effort != "none"
        return replace(chat, effort=self.effort) if wants_effort else chat


@dataclass(frozen=True)
class ModelCard:
    """Plain data, so that it can be sent to the router."""

    name: str
    context: int
    vocab_size: int
    vocabulary: Vocabulary
    chat_template: str | None = None  # in place of the vocabulary's
    shifts: bool = False  # whether the engine makes room in a full context
    aliases: tuple[str, ...] = ()  # further names
    defaults: Defaults = Defaults()
    vision: VisionSpec | None = None
    why_no_vision: str = ModelSpec.why_no_vision

    @property
    def longest(self) -> int:
        """The most tokens in a request, reply included."""
        return longest_request(self.context, self.shifts)
