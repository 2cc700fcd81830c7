"""The SHA-256 chain that names a page by every token up to its end.

The pool holds one model, so its keys cover only the salt, the tokens and the images. A store is
shared, so there each key is bound to the model's seed. A change here orphans every stored block.
"""

import hashlib
import struct
from collections.abc import Iterable, Sequence

from moeray.kernels.ops import PAGE_TOKENS


def root_key(salt: str) -> bytes:
    return hashlib.sha256(b"moeray salt\0" + salt.encode(errors="surrogatepass")).digest()


def page_key(before: bytes, tokens: Sequence[int], marks: bytes = b"") -> bytes:
    return hashlib.sha256(before + struct.pack(f"<{len(tokens)}I", *tokens) + marks).digest()


def image_marks(tower: bytes, images: Iterable[tuple[int, bytes]]) -> dict[int, bytes]:
    """By page, for the images that begin in it. It takes the start and the digest of each."""
    marks: dict[int, bytes] = {}
    for start, digest in images:
        place, offset = divmod(start, PAGE_TOKENS)
        marks[place] = marks.get(place, tower) + struct.pack("<I", offset) + digest
    return marks


def embeddings_key(root: bytes, tower: bytes, digest: bytes) -> bytes:
    return hashlib.sha256(b"moeray embeddings\0" + root + tower + digest).digest()


def image_digest(shape: Sequence[int], pixels: bytes) -> bytes:
    digest = hashlib.sha256(b"moeray image\0" + struct.pack(f"<{len(shape)}I", *shape))
    digest.update(pixels)
    return digest.digest()


def stored_key(seed: bytes, key: bytes) -> bytes:
    return hashlib.sha256(seed + key).digest()


def snapshot_key(page: bytes) -> bytes:
    """That of the snapshot which follows the page with this key."""
    return hashlib.sha256(b"moeray snapshot\0" + page).digest()
