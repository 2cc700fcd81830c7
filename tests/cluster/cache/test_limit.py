"""The limit that a folder remembers. Large blocks are sparse files."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

from moeray.cluster.cache import limit as limit_module
from moeray.cluster.cache import store as store_module
from moeray.cluster.cache.limit import DEFAULT_CACHE_BYTES, RECORD, limit_of
from moeray.cluster.cache.store import DiskStore
from tests.cluster.cache.test_store import chain, files, keys, path_of

GIB = 1 << 30


def fill(folder, gibibytes):
    """As a server that keeps no record does."""
    for index in range(gibibytes):
        path = path_of(folder, keys(chr(0x100 + index))[0])
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(GIB)


def held(folder):
    return sum(path.stat().st_size for path in files(folder)) // GIB


def started(folder, given=None):
    store = DiskStore(folder, given)
    store._scanner.join()
    return store


def use(store, name):
    store.save(chain(name))
    store._scanner.join()
    assert store.match(keys(name)) == len(name)
    return store.stats().max_bytes


def test_only_a_flag_lowers_the_limit(tmp_path):
    assert limit_of(tmp_path / "new", None) == DEFAULT_CACHE_BYTES
    started(tmp_path, 200 * GIB)
    fill(tmp_path, 25)
    assert limit_of(tmp_path, None) == use(started(tmp_path), "a") == 200 * GIB
    assert held(tmp_path) == 25
    assert limit_of(tmp_path, 5 * GIB) == use(started(tmp_path, 5 * GIB), "b") == 5 * GIB
    assert held(tmp_path) <= 5 and use(started(tmp_path), "c") == 5 * GIB


def test_a_size_of_0_is_not_remembered(tmp_path):
    started(tmp_path, 200 * GIB)
    assert limit_of(tmp_path, 0) == started(tmp_path, 0).stats().max_bytes == 0
    assert limit_of(tmp_path, None) == 200 * GIB


DAMAGE = {
    "missing": lambda record: record.unlink(),
    "empty": lambda record: record.write_bytes(b""),
    "cut short": lambda record: record.write_bytes(record.read_bytes()[:18]),
    "a digit lost": lambda record: record.write_text(record.read_text().replace("2147", "147")),
    "not text": lambda record: record.write_bytes(b"\xff\0\xfe"),
    "a number": lambda record: record.write_text("5"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_folder_without_a_sound_record_keeps_all_that_it_holds(tmp_path, damage):
    started(tmp_path, 200 * GIB)
    fill(tmp_path, 25)
    DAMAGE[damage](tmp_path / RECORD)
    assert limit_of(tmp_path, None) is None
    assert use(started(tmp_path), "ab") == limit_of(tmp_path, None) == 26 * GIB
    assert held(tmp_path) == 25


def test_a_record_that_an_editor_saved_again_still_counts(tmp_path):
    started(tmp_path, 200 * GIB)
    record = tmp_path / RECORD
    record.write_text(record.read_text(), "utf-8-sig", newline="\r\n")
    assert limit_of(tmp_path, None) == 200 * GIB


def test_nothing_is_evicted_or_recorded_while_the_folder_is_measured(tmp_path, monkeypatch):
    fill(tmp_path, 25)
    released, listed = threading.Event(), store_module._listed
    monkeypatch.setattr(store_module, "SCAN_WAIT_SECONDS", 0)
    monkeypatch.setattr(store_module, "_listed", lambda at: released.wait(30) and listed(at))
    store = DiskStore(tmp_path)
    store.save(chain("abc"))
    assert limit_of(tmp_path, None) is None
    released.set()
    assert use(store, "abcd") == 26 * GIB and len(files(tmp_path)) == 25 + 4


@pytest.mark.parametrize(("found", "kept", "limit"), [(22, 20, 20), (40, 40, 41)])
def test_an_overrun_is_evicted_but_not_what_a_larger_limit_stored(tmp_path, found, kept, limit):
    started(tmp_path)
    fill(tmp_path, found)
    assert (started(tmp_path).stats().max_bytes, held(tmp_path)) == (limit * GIB, kept)


@pytest.mark.parametrize("first", [None, 5 * GIB, 300 * GIB])
def test_servers_that_share_a_folder_follow_the_last_flag(tmp_path, first):
    stores = [started(tmp_path, given) for given in (first, 200 * GIB, None)]
    fill(tmp_path, 25)
    for store, name in zip(stores, "abc", strict=True):
        store._scan()
        assert use(store, name) == 200 * GIB
    assert held(tmp_path) == 25


@pytest.mark.parametrize("given", [None, 200 * GIB])
def test_a_folder_that_is_deleted_meanwhile_gets_its_limit_back(tmp_path, given):
    started(folder := tmp_path / "cache", 200 * GIB)
    fill(folder, 25)
    store = started(folder, given)
    shutil.rmtree(folder)
    assert use(store, "a") == limit_of(folder, None) == 200 * GIB
    assert store.stats().blocks == 1


def test_a_flag_outlasts_the_default_of_a_server_that_found_no_record(tmp_path):
    flagged = started(folder := tmp_path / "cache", 200 * GIB)
    shutil.rmtree(folder)
    plain = started(folder)
    assert use(flagged, "a") == use(plain, "b") == 200 * GIB


def test_a_limit_that_cannot_be_recorded_holds_and_is_recorded_later(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    started(tmp_path, 5 * GIB)
    fill(tmp_path, 25)
    with monkeypatch.context() as read_only:
        read_only.setattr(limit_module, "write_private", refuse)
        store = started(tmp_path, 200 * GIB)
        assert (store.stats().max_bytes, store.stats().error) == (200 * GIB, None)
    assert use(store, "a") == limit_of(tmp_path, None) == 200 * GIB and held(tmp_path) == 25


def test_nothing_is_evicted_while_the_pins_cannot_be_read(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    fill(tmp_path, 3)
    monkeypatch.setattr(Path, "iterdir", fail)
    assert "Input/output" in started(tmp_path, GIB).stats().error and held(tmp_path) == 3
