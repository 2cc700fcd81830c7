"""A template writes one token for a picture. The model takes one for each part of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from moeray.cluster.api.images.store import Entry, Lease, Store
from moeray.cluster.offload import checkpoint
from moeray.cluster.text import ChatPrompt, Tokenizer
from moeray.cluster.text.pictures import Picture
from moeray.workers.errors import UserError
from moeray.workers.spec import VisionSpec


@dataclass(frozen=True)
class PlacedPicture:
    picture: Picture
    entry: Entry
    starts: Sequence[int]  # of its tiles, in the prompt


class Placeholders:
    def __init__(self, spec: VisionSpec, tokenizer: Tokenizer, context: int) -> None:
        self._store = Store(spec, context)
        self._encode = cache(partial(tokenizer.encode, add_bos=False))  # a model has few such texts
        [self._token] = self._encode(spec.placeholder)

    def measure(self, prompt: ChatPrompt, salt: str) -> tuple[list[Entry], int]:
        """Its pictures, and its length with them, from their headers alone."""
        if (written := prompt.tokens.count(self._token)) != len(prompt.pictures):
            raise UserError(
                f"The chat template shows {written} of these {len(prompt.pictures)} images. "
                "Send them in user messages, or give another --chat-template."
            )
        entries, length = [], len(prompt.tokens) - written
        for picture in prompt.pictures:
            checkpoint()
            entries.append(entry := self._store.look_up(picture, salt))
            length += sum(entry.tokens) + sum(len(self._encode(text)) for text in entry.texts)
        return entries, length

    def expand(
        self, prompt: ChatPrompt, entries: Sequence[Entry]
    ) -> tuple[list[int], list[PlacedPicture]]:
        tokens: list[int] = []
        placed, done = [], 0
        for picture, entry in zip(prompt.pictures, entries, strict=True):
            checkpoint()
            at, starts = prompt.tokens.index(self._token, done), []
            tokens += prompt.tokens[done:at] + self._encode(entry.texts[0])
            for count, text in zip(entry.tokens, entry.texts[1:], strict=True):
                starts.append(len(tokens))
                tokens += [self._token] * count + self._encode(text)
            placed.append(PlacedPicture(picture, entry, starts))
            done = at + 1
        return tokens + prompt.tokens[done:], placed

    def decode(self, placed: Sequence[PlacedPicture]) -> Lease:
        lease, entries = self._store.lease([(each.picture, each.entry) for each in placed])
        for each, entry in zip(placed, entries, strict=True):
            for start, tile in zip(each.starts, entry.tiles, strict=True):
                lease.images.append(replace(tile, start=start))
        return lease
