"""A named prefix's record, format 1. It is JSON, in the cache folder and in an export."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.keys import image_marks, page_key, snapshot_key, stored_key
from moeray.workers.errors import UserError

NAME_CHARACTERS = 200

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


def checked_name(name: str) -> str:
    if not (0 < len(name) <= NAME_CHARACTERS and name.isprintable()):
        raise UserError(f"Give the prefix a name of 1 to {NAME_CHARACTERS} printable characters.")
    return name


class NamedSnapshot(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    pages: int = Field(gt=0)  # that it follows
    block_bytes: int = Field(gt=0)


class NamedImages(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    tower: Digest
    digests: list[tuple[Annotated[int, Field(ge=0)], Digest]]  # each with its image's start

    def marks(self) -> dict[int, bytes]:
        images = ((start, bytes.fromhex(digest)) for start, digest in self.digests)
        return image_marks(bytes.fromhex(self.tower), images)


class Prefix(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    format: Literal[1] = 1
    name: Annotated[str, AfterValidator(checked_name)]
    model: str  # for people; the seed decides which servers can use it
    seed: Digest  # of the model's keys
    root: Digest  # of the chain: a hash of the salt
    tokens: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(min_length=PAGE_TOKENS)
    block_bytes: int = Field(gt=0)
    pinned: bool = False
    snapshot: NamedSnapshot | None = Field(default=None, exclude_if=lambda given: given is None)
    images: NamedImages | None = Field(default=None, exclude_if=lambda given: given is None)

    @model_validator(mode="after")
    def _holds_its_snapshot(self) -> "Prefix":
        if self.snapshot and self.snapshot.pages * PAGE_TOKENS > len(self.tokens):
            raise ValueError("the snapshot lies beyond the tokens")
        return self

    def sizes(self) -> dict[bytes, int]:
        """The key and the bytes of each of its blocks: the pages in order, then any snapshot."""
        keys = self.block_keys()
        sizes = dict.fromkeys(keys, self.block_bytes)
        if self.snapshot:
            sizes[snapshot_key(keys[self.snapshot.pages - 1])] = self.snapshot.block_bytes
        return sizes

    def block_keys(self) -> list[bytes]:
        """One for each full page."""
        key, keys, marks = bytes.fromhex(self.root), [], self.images.marks() if self.images else {}
        for place in range(len(self.tokens) // PAGE_TOKENS):
            page = self.tokens[place * PAGE_TOKENS : (place + 1) * PAGE_TOKENS]
            key = page_key(key, page, marks.get(place, b""))
            keys.append(stored_key(bytes.fromhex(self.seed), key))
        return keys
