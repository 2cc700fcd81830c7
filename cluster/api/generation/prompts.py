"""From any kind of prompt to the tokens and images that the model gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from moeray.cluster.api.errors import ApiError, ContextExceeded
from moeray.cluster.api.images.placeholders import PlacedPicture, Placeholders
from moeray.cluster.api.images.store import Lease
from moeray.cluster.api.model import SPARE_BYTES, ModelCard, text_bytes
from moeray.cluster.api.order import Prompt
from moeray.cluster.text import ChatFormat, ChatPrompt, Conversation, Tokenizer
from moeray.cluster.text.fill_in import FillIn
from moeray.cluster.text.tokenizer import FarTooLong
from moeray.workers.engine.messages import Opening
from moeray.workers.errors import UserError


@dataclass(frozen=True)
class Rendered:
    tokens: list[int]
    opening: Opening = "answering"
    pictures: Sequence[PlacedPicture] = ()  # none is decoded yet


class ServedModel:
    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.tokenizer = Tokenizer(card.vocabulary, SPARE_BYTES + text_bytes(card.longest))
        self.chat = ChatFormat(self.tokenizer, card.chat_template)
        self._placeholders = card.vision and Placeholders(card.vision, self.tokenizer, card.context)

    def require_served(self, name: str | None) -> None:
        served = self.card.name
        if name and name not in (served, *self.card.aliases):
            why = f"The model {name[:200]!r} is not served here. Ask for {served!r}."
            raise ApiError(404, why, param="model", code="model_not_found")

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
                chat = self.chat.prompt(self.card.defaults.fill(prompt), longest)
                return self._expanded(chat, prompt.cache_salt, any_length)
            if isinstance(prompt, FillIn):
                return Rendered(prompt.tokens(self.tokenizer, longest))
            if isinstance(prompt, str):
                self.tokenizer.refuse_hopeless([prompt], longest)
                return Rendered(self.tokenizer.encode(prompt, add_bos))
        except FarTooLong:
            raise _too_long(None, self.card.longest) from None
        return Rendered(list(prompt))

    def _expanded(self, chat: ChatPrompt, salt: str, any_length: bool) -> Rendered:
        if not (self._placeholders and chat.pictures):
            return Rendered(chat.tokens, chat.opening)
        entries, length = self._placeholders.measure(chat, salt)
        context = self.card.context  # a prompt with images is never shifted
        if length >= (text_bytes(context) if any_length else context):
            raise _too_long(length, context)
        tokens, pictures = self._placeholders.expand(chat, entries)
        return Rendered(tokens, chat.opening, pictures)

    def fitting(self, tokens: Sequence[int], scored: bool = False) -> Sequence[int]:
        """Raises unless the model knows these tokens, and they leave room for a reply."""
        if not tokens:
            raise UserError("The prompt is empty. Send at least one token.")
        longest = self.card.context if scored else self.card.longest  # a shift would drop scores
        if len(tokens) >= longest:
            raise _too_long(len(tokens), longest)
        self.require_known(tokens)
        return tokens

    def require_known(self, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.card.vocab_size:
                raise UserError(
                    f"Token id {token} is unknown. Use 0 to {self.card.vocab_size - 1}."
                )


def _too_long(tokens: int | None, longest: int) -> ContextExceeded:
    why = (
        f"This model's maximum context length is {longest} tokens, reply included, but the "
        f"prompt has {tokens or 'far more'}. Shorten it, or raise --max-context."
    )
    return ContextExceeded(why, tokens, longest)
