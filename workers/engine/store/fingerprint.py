"""The seed of a model's cache keys: everything but the tokens that decides its KV values."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import xxhash

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.checkpoints.stored import StoredTensor
from moeray.workers.engine.store.background import Background
from moeray.workers.engine.store.facts import model_facts
from moeray.workers.machine.private_files import write_private
from moeray.workers.spec import Facts, unless_default

# Raise this when KV values change meaning or precision: a new page layout, quantizer or rope.
NUMERICS_VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Numerics:
    """The settings that change a model's KV values."""

    quantize: Quantize = None
    kv_dtype: KvDtype = "bf16"
    on_gpu: bool = False
    # Under --deterministic, rounding counts too:
    invariant_isa: str | None = None
    expert_slices: int = 1
    hosted_experts: bool = False

    def facts(self) -> Facts:
        """Format 1, as in facts.py."""
        facts: Facts = {"quantize": self.quantize, "device": "cuda" if self.on_gpu else "cpu"}
        if self.invariant_isa:
            hosted = ["hosted"] if self.hosted_experts else []
            facts["invariant"] = [self.invariant_isa, self.expert_slices, *hosted]
        return facts | unless_default(kv_dtype=(self.kv_dtype, "bf16"))


def start_key_seed(checkpoint: Checkpoint, cache_dir: Path, numerics: Numerics) -> Future[bytes]:
    """Compute the seed in the background. Started before the load, it shares the load's reads."""

    def key_seed() -> bytes:
        memos = cache_dir / "fingerprints"
        facts = {
            "weights": [file_digest(path, memos, checkpoint.table) for path in checkpoint.files],
            "spec": model_facts(checkpoint.spec),
            "numerics": NUMERICS_VERSION,
            "page_tokens": PAGE_TOKENS,
            **numerics.facts(),
        }
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()

    thread = Background("fingerprint")
    seed = thread.submit(key_seed)
    thread.close()
    return seed


def file_digest(path: Path, memos: Path, table: Sequence[StoredTensor] = ()) -> str:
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
            start = file.tell() - count
            if any(s.path == path and 0 <= start - s.offset <= s.nbytes - count for s in table):
                # The load never reads these, and they would crowd out its huge pages.
                os.posix_fadvise(file.fileno(), start, count, os.POSIX_FADV_DONTNEED)
    try:
        write_private(memo, [digest.digest()])
    except OSError as error:
        log.warning("%s will be hashed again at the next start: %s", path, error)
    return digest.hexdigest()
