import os
import shutil
from dataclasses import dataclass, replace

import pytest

from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.engine.keys import page_key, root_key, stored_key
from moeray.workers.engine.store import fingerprint
from moeray.workers.spec import LatentAttention, ModelSpec, Rope, Routing, Yarn
from tests.workers.engine.fakes import SPEC


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(bytes(100_000))
    return path


def seed_for(path, spec=SPEC, **settings):
    checkpoint = Checkpoint((path,), spec, {})
    settings = {"quantize": None} | settings
    return fingerprint.start_key_seed(checkpoint, path.parent / "cache", **settings).result(30)


def test_keys_are_those_of_blocks_already_on_users_disks():
    key = page_key(page_key(root_key("salt"), range(64)), range(64, 128))
    assert stored_key(bytes(32), key).hex()[:32] == "02e5813eef309f16c07147af0d6f12de"


def test_the_seed_is_that_of_blocks_already_on_users_disks_also_with_a_new_field(weights):
    @dataclass(frozen=True)
    class Later(ModelSpec):
        context_shift: int = 0

    attention = LatentAttention(16, 0, 512, 128, 64, 128, 0.125)
    rope, routing = Rope(64, 1e4, True, Yarn(40.0, 4096)), Routing(64, 6, "softmax", False)
    for kind in (ModelSpec, Later):
        spec = kind("deepseek2", 1000, 2048, 27, 1, 163_840, 1e-6, attention, rope, routing)
        assert seed_for(weights, spec).hex()[:32] == "a203449cdd64aa5e4959fe9dc2c5bfe8"


def test_the_seed_follows_content_and_not_the_path(weights):
    copy = shutil.copy(weights, weights.with_name("copy.gguf"))
    assert seed_for(copy) == seed_for(weights)


def test_one_changed_byte_changes_the_seed_even_with_the_old_date(weights):
    before, status = seed_for(weights), weights.stat()
    while weights.stat().st_ctime_ns == status.st_ctime_ns:  # the file clock is coarse
        weights.write_bytes(bytes(54_321) + b"\1" + bytes(45_678))
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert seed_for(weights) != before


def test_whatever_changes_kv_values_changes_the_seed(weights, monkeypatch):
    seeds = [
        seed_for(weights),
        seed_for(weights, quantize="q8"),
        seed_for(weights, device="cuda"),
        seed_for(weights, replace(SPEC, rope=replace(SPEC.rope, theta=2))),
    ]
    monkeypatch.setattr(fingerprint, "NUMERICS_VERSION", -1)
    assert len({*seeds, seed_for(weights)}) == 5


def test_a_digest_is_remembered_unless_its_record_is_cut_short(weights):
    before = seed_for(weights)
    (memo,) = weights.parent.glob("cache/fingerprints/*")
    memo.write_bytes(bytes(16))
    assert seed_for(weights) != before
    memo.write_bytes(b"")
    assert seed_for(weights) == before


def test_a_folder_that_cannot_be_written_only_forgets(weights):
    (weights.parent / "cache").touch()
    forgotten = seed_for(weights)
    (weights.parent / "cache").unlink()
    assert seed_for(weights) == forgotten
