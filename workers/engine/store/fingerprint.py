"""The seed of a model's cache keys: everything but the tokens that decides its KV values."""

import hashlib
import json
import logging
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import xxhash

from moeray.kernels.kv import KvDtype
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.convoy import Convoy, Reader
from moeray.workers.checkpoints.quantize import Quantize
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.engine.store.background import in_background
from moeray.workers.engine.store.facts import image_facts, model_facts
from moeray.workers.machine.private_files import write_private
from moeray.workers.spec import Facts, unless_default

# Raise this when KV values change meaning or precision: a new page layout, quantizer or rope.
NUMERICS_VERSION = 1
TOWER_VERSION = 1  # the same, for the embeddings of images
MEMOS = "fingerprints"
PIECE_BYTES = 16 << 20  # the thread must win the interpreter's lock back after each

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


def start_key_seed(
    checkpoint: Checkpoint, cache_dir: Path, numerics: Numerics, reader: Reader | None = None
) -> Future[bytes]:
    """Compute the seed in the background. With a `reader`, it shares the load's reads."""

    def key_seed() -> bytes:
        with closing(reader or Convoy(checkpoint).readers[0]) as own:
            digests = [file_digest(path, cache_dir / MEMOS, own) for path in checkpoint.files]
        facts = {
            "weights": digests,
            "spec": model_facts(checkpoint.spec),
            "numerics": NUMERICS_VERSION,
            "page_tokens": PAGE_TOKENS,
            **numerics.facts(),
        }
        return _digest(facts)

    return in_background("fingerprint", key_seed)


def tower_identity(checkpoint: Checkpoint, cache_dir: Path) -> bytes:
    """What decides the values of images alone, and so is no part of the seed."""
    assert checkpoint.tower
    checkpoint.tower.require_unchanged()
    others = [path for path in checkpoint.tower.stamps if path not in checkpoint.files]
    digests = [file_digest(path, cache_dir / MEMOS) for path in others]
    checkpoint.tower.require_unchanged()  # or it was hashed while it changed
    facts = {"weights": digests, "spec": image_facts(checkpoint.spec), "numerics": TOWER_VERSION}
    return _digest(facts)


def _digest(facts: Facts) -> bytes:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def file_digest(path: Path, memos: Path, reader: Reader | None = None) -> str:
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
        piece = memoryview(bytearray(PIECE_BYTES))
        while count := file.readinto(piece):
            digest.update(piece[:count])
            if reader:
                reader.reach(path, file.tell())
    try:
        write_private(memo, [digest.digest()])
    except OSError as error:
        log.warning("%s will be hashed again at the next start: %s", path, error)
    return digest.hexdigest()
