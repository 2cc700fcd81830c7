import hashlib
import os
import random
import resource
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash

from moeray.cluster.cache import blockfile
from moeray.cluster.cache import store as store_module
from moeray.cluster.cache.store import DiskStore
from moeray.workers.engine.store.blocks import Block

SAMPLE = Path(__file__).with_name("format-1.block")
SAMPLE_BLOCK = Block(
    key=bytes(range(32)),
    parent=bytes(range(32, 64)),
    arrays={
        "kv": np.arange(2 * 64 * 3, dtype=np.uint16).reshape(2, 64, 3),
        "scales": np.array([0.5, -2, 3], np.float32),
    },
)


def chain(name):
    """A block for each letter. Chains share blocks as far as their names agree."""
    keys = [hashlib.sha256(name[: end + 1].encode()).digest() for end in range(len(name))]
    return [
        Block(key, parent, {"kv": np.frombuffer(key, np.uint16)})
        for key, parent in zip(keys, [None, *keys], strict=False)
    ]


def keys(name):
    return [block.key for block in chain(name)]


def files(folder):
    return list(folder.glob("blocks-1/*/*"))


def path_of(folder, key):
    return folder / "blocks-1" / key.hex()[:2] / key.hex()


BLOCK_BYTES = sum(map(len, blockfile.encode(chain("a")[0])))


def test_format_1_is_still_read_and_written(tmp_path):
    path = path_of(tmp_path, SAMPLE_BLOCK.key)
    path.parent.mkdir(parents=True)
    shutil.copy(SAMPLE, path)
    (block,) = DiskStore(tmp_path).load([SAMPLE_BLOCK.key])
    assert (block.key, block.parent) == (SAMPLE_BLOCK.key, SAMPLE_BLOCK.parent)
    assert list(block.arrays) == ["kv", "scales"]
    for name, array in SAMPLE_BLOCK.arrays.items():
        np.testing.assert_array_equal(block.arrays[name], array, strict=True)
    assert b"".join(blockfile.encode(SAMPLE_BLOCK)) == SAMPLE.read_bytes()


def test_every_flipped_or_missing_byte_is_noticed():
    data = SAMPLE.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(blockfile.DamagedBlock):
                blockfile.decode(damaged)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"KV\1", b"KV\2"),
        (b'"<u2"', b'">u2"'),
        (b'"<f4"', b'"<U1"'),
        (b"[2, 64", b"[1, 64"),
        (b"[2, 64", b"[9, 64"),
        (b"[3]]] ", b"[-1]]]"),
        (b"[3]]]", b"[3]] "),
    ],
)
def test_a_wrong_header_is_noticed_even_under_a_right_checksum(old, new):
    body = SAMPLE.read_bytes()[:-16].replace(old, new)
    with pytest.raises(blockfile.DamagedBlock, match=r"table|format"):
        blockfile.decode(body + xxhash.xxh3_128_digest(body))


def test_a_chain_is_found_as_far_as_it_was_saved(tmp_path):
    DiskStore(tmp_path).save(chain("abc"))
    store = DiskStore(tmp_path)
    assert [store.match(keys(name)) for name in ("abcd", "abx", "x", "")] == [3, 2, 0, 0]
    assert [block.arrays["kv"].tobytes() for block in store.load(keys("abcd"))] == keys("abc")


def test_a_block_under_another_name_is_a_miss(tmp_path):
    store = DiskStore(tmp_path)
    store.save(chain("abc"))
    shutil.copy(path_of(tmp_path, keys("a")[0]), path_of(tmp_path, keys("ab")[1]))
    assert len(store.load(keys("abc"))) == store.stats().damaged == 1
    store.save(chain("ab"))
    assert len(store.load(keys("abc"))) == store.stats().blocks == 3


def test_only_the_owner_can_read(tmp_path):
    DiskStore(tmp_path / "new" / "cache").save(chain("ab"))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_eviction_takes_the_leaf_unused_for_longest(tmp_path):
    store = DiskStore(tmp_path, 6 * BLOCK_BYTES)
    store.save(chain("abc") + chain("xyz"))
    store.match(keys("abc"))
    store.save(chain("pq"))
    assert [store.match(keys(name)) for name in ("abc", "xyz", "pq")] == [3, 1, 2]
    assert store.stats().evicted == 2


def test_a_chain_longer_than_the_cache_keeps_its_start(tmp_path):
    store = DiskStore(tmp_path, 3 * BLOCK_BYTES)
    store.save(chain("abcdefg"))
    assert store.match(keys("abcdefg")) == len(files(tmp_path)) == 3


def test_a_restart_keeps_the_order_of_use_and_applies_a_smaller_size(tmp_path):
    store = DiskStore(tmp_path)
    store.save(chain("abc") + chain("xyz"))
    store.match(keys("abc"))
    store = DiskStore(tmp_path, 4 * BLOCK_BYTES)
    assert [store.match(keys(name)) for name in ("abc", "xyz")] == [3, 1]


@pytest.mark.parametrize("seed", range(3))
def test_any_traffic_keeps_the_size_and_leaves_no_orphan(tmp_path, seed):
    rng, limit = random.Random(seed), 12 * BLOCK_BYTES
    store = DiskStore(tmp_path, limit)
    for _ in range(100):
        name = "".join(rng.choices("ab", k=rng.randint(1, 9)))
        store.match(keys(name[::-1]))
        store.save(chain(name))
        assert store.match(keys(name)) == len(name)
        blocks = [blockfile.decode(path.read_bytes()) for path in files(tmp_path)]
        assert len(blocks) * BLOCK_BYTES == store.stats().bytes <= limit
        assert {block.parent for block in blocks} <= {None, *(block.key for block in blocks)}
        if rng.random() < 0.1:
            store = DiskStore(tmp_path, limit)


def test_stores_that_share_a_folder_share_its_blocks_and_its_size(tmp_path):
    stores = [DiskStore(tmp_path, 40 * BLOCK_BYTES) for _ in range(2)]
    for turn in range(100):
        name = chr(turn) + "b"
        stores[turn % 2].save(chain(name))
        assert len(stores[1 - turn % 2].load(keys(name))) == 2
        assert len(files(tmp_path)) <= 40 + 6  # the other's writes since the last scan


def test_a_long_scan_holds_up_no_call_and_evicts_only_once_it_is_done(tmp_path, monkeypatch):
    DiskStore(tmp_path).save(chain("abc"))
    released, listed = threading.Event(), store_module._listed
    monkeypatch.setattr(store_module, "SCAN_WAIT_SECONDS", 0)
    monkeypatch.setattr(store_module, "_listed", lambda at: released.wait(30) and listed(at))
    store = DiskStore(tmp_path, 4 * BLOCK_BYTES)
    store.save(chain("abcdefgh"))
    assert len(store.load(keys("abcdefgh"))) == 8
    released.set()
    store._scanner.join()
    assert store.match(keys("abcdefgh")) == len(files(tmp_path)) == 4


def test_the_cache_stops_growing_before_the_disk_is_full(tmp_path, monkeypatch):
    def usage(_):
        return SimpleNamespace(free=store_module.SPARE_DISK_BYTES + room - store.stats().bytes)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store, room = DiskStore(tmp_path), 0
    with pytest.raises(OSError):
        store.save(chain("a"))
    assert "nearly full" in store.stats().error
    room = 4 * BLOCK_BYTES
    store.save(chain("abc") + chain("xy"))
    room = 0  # others have filled the disk, which is no reason to empty the cache
    store.save(chain("p"))
    assert [store.match(keys(name)) for name in ("abc", "xy", "p")] == [1, 2, 1]


def test_a_block_that_cannot_be_opened_just_now_is_kept(tmp_path):
    store, wanted = DiskStore(tmp_path), keys("a")
    store.save(chain("a"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        found = store.load(wanted)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (found, len(store.load(wanted))) == ([], 1)


def test_a_refused_write_leaves_nothing_behind(tmp_path):
    store = DiskStore(tmp_path)
    store.save(chain("a"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK_BYTES // 2, limits[1]))
    try:
        with pytest.raises(OSError):
            store.save(chain("abc"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(files(tmp_path)) == store.stats().blocks == store.match(keys("abc")) == 1
    store.save(chain("abc"))
    assert (store.match(keys("abc")), store.stats().error) == (3, None)


def test_a_folder_that_cannot_exist_is_an_empty_store(tmp_path):
    (tmp_path / "file").touch()
    store = DiskStore(tmp_path / "file" / "cache")
    assert (store.match(keys("a")), store.load(keys("a")), store.stats().damaged) == (0, [], 0)
    with pytest.raises(OSError):
        store.save(chain("a"))


def test_a_scan_removes_abandoned_writes_and_nothing_foreign(tmp_path):
    folder = tmp_path / "blocks-1" / "ab"
    folder.mkdir(parents=True)
    for name in ("old.partial", "new.partial", "notes.txt", "ab" * 32):
        (folder / name).write_text("x")
        if name != "new.partial":
            os.utime(folder / name, (0, 0))
    DiskStore(tmp_path, max_bytes=0)
    assert {path.name for path in files(tmp_path)} == {"new.partial", "notes.txt"}
