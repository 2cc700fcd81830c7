"""The model as clients know it: its name, its limits and its text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from moeray.cluster.api.images.placeholders import Placed, Placeholders
from moeray.cluster.api.images.store import Lease
from moeray.cluster.api.order import DeferredTool, Order, Prompt
from moeray.cluster.text import ChatFormat, ChatPrompt, Conversation, Tokenizer
from moeray.cluster.text.fill_in import FillIn
from moeray.cluster.text.tokenizer import FarTooLong
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.context_shift import longest_request
from moeray.workers.engine.messages import Opening
from moeray.workers.errors import UserError
from moeray.workers.spec import ModelSpec, VisionSpec

SPARE_BYTES = 1 << 20
BYTES_PER_TOKEN = 32  # several times what text takes, even escaped


def text_bytes(context: int) -> int:
    """The most in a request. It follows the context, so that nobody waits for a hopeless prompt."""
    return SPARE_BYTES + BYTES_PER_TOKEN * context


class ContextExceeded(UserError):
    """Agents recognise this one, and shorten their history."""

    def __init__(self, tokens: int | None, longest: int) -> None:
        """`tokens` is None if they were too many to count."""
        super().__init__(
            f"This model's maximum context length is {longest} tokens, reply included, but the "
            f"prompt has {tokens or 'far more'}. Shorten it, or raise --max-context."
        )
        # The prompt's, and the most that would do.
        self.sizes = (tokens, longest - 1) if tokens else None


class NotServed(UserError):
    param = "model"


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


@dataclass(frozen=True)
class Rendered:
    tokens: list[int]
    opening: Opening = "answering"
    pictures: Sequence[Placed] = ()  # none is decoded yet


class ServedModel:
    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.tokenizer = Tokenizer(card.vocabulary, SPARE_BYTES + text_bytes(card.longest))
        self.chat = ChatFormat(self.tokenizer, card.chat_template)
        self._placeholders = card.vision and Placeholders(card.vision, self.tokenizer, card.context)

    def require_served(self, name: str | None) -> None:
        served = self.card.name
        if name and name not in (served, *self.card.aliases):
            raise NotServed(f"The model {name[:200]!r} is not served here. Ask for {served!r}.")

    def encode(self, order: Order) -> tuple[list[int], Lease]:
        prompt = self.render(order.prompt, add_bos=order.add_bos)
        return list(self.fitting(prompt.tokens)), self.images(prompt)

    def images(self, prompt: Rendered) -> Lease:
        """It can take seconds: keep it off the event loop."""
        if not (self._placeholders and prompt.pictures):
            return Lease()
        return self._placeholders.decode(prompt.pictures)

    def render(self, prompt: Prompt, any_length: bool = False, add_bos: bool = True) -> Rendered:
        """Gives up on one far past the context. It can take seconds: keep it off the event loop."""
        longest = None if any_length else self.card.longest
        try:
            if isinstance(prompt, Conversation):
                deferred = {tool.name for tool in prompt.tools if isinstance(tool, DeferredTool)}
                chat = self.chat.prompt(self.card.defaults.fill(prompt), longest, deferred)
                return self._expanded(chat, prompt.cache_salt, any_length)
            if isinstance(prompt, FillIn):
                return Rendered(prompt.tokens(self.tokenizer, longest))
            if isinstance(prompt, str):
                self.tokenizer.refuse_hopeless([prompt], longest)
                return Rendered(self.tokenizer.encode(prompt, add_bos))
        except FarTooLong:
            raise ContextExceeded(None, self.card.longest) from None
        return Rendered(list(prompt))

    def _expanded(self, chat: ChatPrompt, salt: str, any_length: bool) -> Rendered:
        if not (self._placeholders and chat.pictures):
            return Rendered(chat.tokens, chat.opening)
        entries, length = self._placeholders.measure(chat, salt)
        context = self.card.context  # a prompt with images is never shifted
        if length >= (text_bytes(context) if any_length else context):
            raise ContextExceeded(length, context)
        tokens, pictures = self._placeholders.expand(chat, entries)
        return Rendered(tokens, chat.opening, pictures)

    def fitting(self, tokens: Sequence[int], scored: bool = False) -> Sequence[int]:
        """Raises unless the model knows these tokens, and they leave room for a reply."""
        if not tokens:
            raise UserError("The prompt is empty. Send at least one token.")
        longest = self.card.context if scored else self.card.longest  # a shift would drop scores
        if len(tokens) >= longest:
            raise ContextExceeded(len(tokens), longest)
        self.require_known(tokens)
        return tokens

    def require_known(self, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.card.vocab_size:
                raise UserError(
                    f"Token id {token} is unknown. Use 0 to {self.card.vocab_size - 1}."
                )
