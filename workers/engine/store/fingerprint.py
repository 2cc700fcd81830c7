"""The seed of a model's cache keys: everything but the tokens that decides its KV values."""

import hashlib
import json
import logging
from concurrent.futures import Future
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import xxhash

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.engine.store.background import Background
from moeray.workers.machine.private_files import write_private

# Raise this when KV values change meaning or precision: a new page layout, quantizer or rope.
NUMERICS_VERSION = 1

log = logging.getLogger(__name__)


def start_key_seed(
    checkpoint: Checkpoint,
    cache_dir: Path,
    *,
    quantize: str | None,
    device: str = "cpu",
    **unusual: object,
) -> Future[bytes]:
    """Compute the seed in the background. Started before the load, it shares the load's reads.

    `unusual` has only settings that are off their defaults, so a new one orphans no block.
    """

    def key_seed() -> bytes:
        facts = {
            "weights": [file_digest(path, cache_dir / "fingerprints") for path in checkpoint.files],
            "spec": _without_defaults(checkpoint.spec),
            "numerics": NUMERICS_VERSION,
            "page_tokens": PAGE_TOKENS,
            "quantize": quantize,
            "device": device,
            **unusual,
        }
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()

    thread = Background("fingerprint")
    seed = thread.submit(key_seed)
    thread.close()
    return seed


def _without_defaults(value: Any) -> Any:
    """So that a field added to the spec, with a default, leaves stored blocks in use."""
    if not is_dataclass(value):
        return value
    return {
        field.name: _without_defaults(given)
        for field in fields(value)
        if (given := getattr(value, field.name)) != field.default
    }


def file_digest(path: Path, memos: Path) -> str:
    """A hash of every byte, since a fine-tune may differ in few. Remembered until a write."""
    with path.open("rb") as file:
        identity = (str(path.resolve()), *Stamp.of(file.fileno()))
        memo = memos / hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        try:
            if len(remembered := memo.read_bytes()) == xxhash.xxh3_128().digest_size:
                return remembered.hex()
        except OSError:
            pass
        digest = xxhash.xxh3_128()
        # Large pieces, because the thread must win the interpreter's lock back after each.
        piece = memoryview(bytearray(16 << 20))
        while count := file.readinto(piece):
            digest.update(piece[:count])
    try:
        write_private(memo, [digest.digest()])
    except OSError as error:
        log.warning("%s will be hashed again at the next start: %s", path, error)
    return digest.hexdigest()
