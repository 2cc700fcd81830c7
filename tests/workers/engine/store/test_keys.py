import json
import math
import os
import shutil
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest

from moeray.cluster.planning.numerics import numerics_of
from moeray.cluster.settings import DeploySettings
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.stamp import Stamp
from moeray.workers.engine.keys import page_key, root_key, snapshot_key, stored_key
from moeray.workers.engine.store import fingerprint
from moeray.workers.engine.store.facts import model_facts
from moeray.workers.errors import UserError
from moeray.workers.models.step import Capacity
from moeray.workers.vision.tiles import capped
from tests.support.families import FAMILIES, HYBRIDS, STATEFUL
from tests.support.mtp import MtpReference
from tests.support.running import load, make_threads
from tests.workers.engine.fakes import SPEC

# For each test model: its seed and the arrays of its blocks, in the first release that ran it.
STORED = json.loads(Path(__file__).with_name("format-1.json").read_text())


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(bytes(100_000))
    return path


def seed_for(path, spec=SPEC, expert_workers_here=0, **flags):
    settings = DeploySettings(model=str(path), **flags)
    checkpoint = settings.trades.apply(Checkpoint((path,), spec, {}))
    numerics = numerics_of(settings, "avx2", expert_workers_here)
    return fingerprint.start_key_seed(checkpoint, path.parent / "cache", numerics).result(30)


def test_keys_are_those_of_blocks_already_on_users_disks():
    key = page_key(page_key(root_key("salt"), range(64)), range(64, 128))
    assert stored_key(bytes(32), key).hex()[:32] == "02e5813eef309f16c07147af0d6f12de"
    assert snapshot_key(key).hex()[:32] == "f30db55d410751586aacb0cf1b26253e"


@pytest.mark.parametrize("name", STORED)
def test_each_family_has_the_seed_and_the_arrays_of_stored_blocks(models, weights, name):
    family, _, form = name.partition(" ")
    if form == "mtp":
        path = MtpReference(family).save(weights.parent / "mtp")
    else:
        path = models.gguf(family) if form else models.folder(family)
    checkpoint, _ = open_checkpoint(path, form == "mtp")
    model = load(checkpoint, make_threads(), Capacity(1, 64))
    page = model.read_page(0) | (
        {"snapshot": model.read_snapshot(0)} if checkpoint.spec.has_sequence_state else {}
    )
    arrays = {key: f"{a.dtype} {'x'.join(map(str, a.shape))}" for key, a in page.items()}
    assert [seed_for(weights, checkpoint.spec).hex()[:32], arrays] == STORED[name]


def test_every_family_has_a_stored_seed():
    assert STORED.keys() >= {name + form for name in FAMILIES | HYBRIDS for form in ("", " gguf")}
    assert STORED.keys() >= {*STATEFUL, "v4.1"}


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ({"quantize": "q8"}, "d1c8a04e65a8d28d363346704edd9fa6"),
        ({"quantize": "q4"}, "aa8bbbe5f3dfa14f47b846b5eff535b3"),
        ({"kv_dtype": "q8"}, "14ec252c441d7c47f161bbb995fae43e"),
        ({"device": "cuda"}, "718fc350faa2add0b93c92009dc959f3"),
        ({"deterministic": True}, "16d51fb9cde820d9b0c1f0464f6a6719"),
        ({"deterministic": True, "expert_workers_here": 2}, "4b4f9bc7407fcaa262e718fb57265f9a"),
        ({"deterministic": True, "expert_hosts": True}, "853fb7dddcf6c83b834a0b2abf746a5a"),
        (
            {"experts_per_token": 3, "expert_scale": 1.5, "deferred_experts": 1},
            "943795facfe639a579c9b07db8cc30c6",
        ),
        ({"threads": 1, "expert_workers_here": 2, "max_context": 100}, STORED["v3"][0]),
    ],
)
def test_each_setting_has_the_seed_of_stored_blocks(models, weights, flags, stored):
    spec = open_checkpoint(models.folder("v3"))[0].spec
    assert seed_for(weights, spec, **flags).hex()[:32] == stored


def altered(value):
    """Copies that differ in one setting each, at any depth."""
    if is_dataclass(value):
        for field in fields(value):
            if field.name in ("sections", "why_no_vision"):  # which change nothing for text
                continue
            own = getattr(value, field.name)
            for other in altered(own) if own or field.name != "tables" else ():
                yield replace(value, **{field.name: other})
    elif isinstance(value, tuple):
        yield from ((*value[:-1], last) for last in (altered(value[-1]) if value else [1.0]))
    elif value == math.inf or isinstance(value, bytes):
        yield value + b"1234" if isinstance(value, bytes) else 1.0
    elif isinstance(value, bool | int | float | str):
        yield not value if isinstance(value, bool) else value + type(value)(1)


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, *STATEFUL, "v4.1"])
def test_no_setting_of_a_model_is_missing_from_its_facts(models, family):
    spec = open_checkpoint(models.folder(family))[0].spec
    others = list(altered(spec))
    assert len(others) > 25
    assert [other for other in others if model_facts(other) == model_facts(spec)] == []


def test_the_seed_follows_content_and_not_the_path(weights):
    copy = shutil.copy(weights, weights.with_name("copy.gguf"))
    assert seed_for(copy) == seed_for(weights)


def test_one_changed_byte_changes_the_seed_even_with_the_old_date(weights):
    before, status = seed_for(weights), weights.stat()
    while weights.stat().st_ctime_ns == status.st_ctime_ns:  # the file clock is coarse
        weights.write_bytes(bytes(54_321) + b"\1" + bytes(45_678))
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert seed_for(weights) != before


def test_new_numerics_change_the_seed(weights, monkeypatch):
    before = seed_for(weights)
    monkeypatch.setattr(fingerprint, "NUMERICS_VERSION", -1)
    assert seed_for(weights) != before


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


def test_a_towers_identity_covers_its_own_file_and_settings_but_not_its_sizing(models, weights):
    checkpoint = open_checkpoint(models.folder("qwen3.5-vision"))[0]
    spec, vision = checkpoint.spec, checkpoint.spec.vision

    def identity(**changes):
        tower = replace(checkpoint.tower, stamps={weights: Stamp.of(weights)})
        changed = replace(checkpoint, tower=tower, spec=replace(spec, **changes))
        return fingerprint.tower_identity(changed, weights.parent / "cache")

    first, attends = identity(), next(mixer for mixer in spec.mixers if mixer.ropes())
    assert first.hex()[:32] == "40997bd4d75cca83c1cae37d6af380b9"  # as on users' disks
    assert identity(vision=capped(vision, 20)) == first
    turned = replace(attends, rope=replace(attends.rope, sections=(12, 10, 10)))
    others = [identity(vision=replace(vision, mean=(0, 0, 0))), identity(mixers=(turned,))]
    weights.write_bytes(bytes(99_999) + b"\1")
    assert len({first, *others, identity()}) == 4


def test_a_tower_whose_file_is_gone_says_so(models, weights):
    checkpoint = open_checkpoint(models.folder("qwen3.5-vision"))[0]
    tower = replace(checkpoint.tower, stamps={weights: Stamp.of(weights)})
    weights.unlink()
    with pytest.raises(UserError, match="has changed since the server started"):
        fingerprint.tower_identity(replace(checkpoint, tower=tower), weights.parent / "cache")
