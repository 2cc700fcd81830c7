"""The SHA-256 chain that names a page by every token up to its end.

The pool holds one model, so its keys cover only the salt and the tokens. A store is shared, so
there each key is bound to the model's seed. A change here orphans every stored block.
"""

import hashlib
import struct
from collections.abc import Sequence


def root_key(salt: str) -> bytes:
    return hashlib.sha256(b"moeray salt\0" + salt.encode(errors="surrogatepass")).digest()


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(before + struct.pack(f"<{len(tokens)}I", *tokens)).digest()


def image_digest(shape: Sequence[int], pixels: bytes) -> bytes:
    digest = hashlib.sha256(b"moeray image\0" + struct.pack(f"<{len(shape)}I", *shape))
    digest.update(pixels)
    return digest.digest()


def stored_key(seed: bytes, key: bytes) -> bytes:
    return hashlib.sha256(seed + key).digest()


def snapshot_key(page: bytes) -> bytes:
    """That of the snapshot which follows the page with this key."""
    return hashlib.sha256(b"moeray snapshot\0" + page).digest()
