"""Snapshots in the folder, and under names."""

import os
import time
from itertools import pairwise

import numpy as np
import pytest

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.store import DiskStore
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.keys import snapshot_key
from moeray.workers.engine.store.blocks import Block
from tests.cluster.cache.served import CachingServer
from tests.cluster.cache.test_store import BLOCK_BYTES, chain, files, keys, path_of
from tests.support.oracle import random_tokens
from tests.support.running import load, make_threads

DOCUMENT = random_tokens(330, 256)


def snapshot_after(name):
    page = keys(name)[-1]
    return Block(snapshot_key(page), page, {"snapshot": np.zeros(10_000, np.float32)})


SNAPSHOT_BYTES = sum(map(len, blockfile.encode(snapshot_after("a"))))


def places(folder, name):
    stored = (path_of(folder, snapshot_key(key)).exists() for key in keys(name))
    return [place for place, there in enumerate(stored, 1) if there]


def test_they_take_half_of_the_size_and_thin_out_with_age(tmp_path, monkeypatch):
    store, name, clock = DiskStore(tmp_path, 20 * SNAPSHOT_BYTES), "a" * 100, [time.time_ns()]
    monkeypatch.setattr(time, "time_ns", lambda: clock[0])
    for place in range(1, 101):
        clock[0] += 10**10
        assert store.save([chain(name)[place - 1], snapshot_after(name[:place])]) == []
    kept = places(tmp_path, name)
    gaps = [b - a for a, b in pairwise([0, *kept])]
    assert (len(kept), kept[-1], store.count(keys(name))) == (10, 100, 100)
    assert max(gaps) <= 40 and gaps[0] >= 4 * gaps[-1] and sum(gaps[:5]) > 2 * sum(gaps[5:])


def test_one_that_is_used_outlasts_newer_ones(tmp_path):
    store = DiskStore(tmp_path, 4 * SNAPSHOT_BYTES)
    for age, name in ((900, "aa"), (600, "bb")):
        store.save([*chain(name), snapshot := snapshot_after(name)])
        os.utime(path_of(tmp_path, snapshot.key), (time.time() - age,) * 2)
    store = DiskStore(tmp_path, 4 * SNAPSHOT_BYTES)
    assert DiskStore(tmp_path).last_snapshot(keys("aaa")) == 2
    store.save([*chain("cc"), snapshot_after("cc")])
    assert [places(tmp_path, name) for name in ("aa", "bb", "cc")] == [[2], [], [2]]


def test_one_stays_as_long_as_its_page_and_no_longer(tmp_path):
    store = DiskStore(tmp_path, SNAPSHOT_BYTES + 10 * BLOCK_BYTES)
    store.save([*chain("aaaaaa"), snapshot_after("aa")])
    store.save(chain("b" * 8))
    assert (places(tmp_path, "aa"), store.count(keys("aaaaaa"))) == ([2], 2)
    store.save(chain("b" * 10))
    assert (places(tmp_path, "aa"), store.count(keys("b" * 10))) == ([], 10)


@pytest.fixture
def serve(models, tmp_path):
    model = load(open_checkpoint(models.folder("qwen3.5"))[0], make_threads())
    return lambda folder, **options: CachingServer(model, tmp_path / folder, **options)


def test_a_named_prefix_carries_its_snapshot_to_another_server(serve, tmp_path):
    prompt = [*DOCUMENT[:-12], 5, 6]  # as a later request parts within the reply's opening
    with serve("first") as server:
        named = server.warm("doc", DOCUMENT).json()
        exported = server.http.get("/cache/export?name=doc").content
        answer = server.ask(prompt)
    with serve("second") as server:
        assert server.http.put("/cache/import", content=exported).json() == named
        assert sum(path.stat().st_size for path in files(tmp_path / "second")) == named["bytes"]
        assert server.http.delete("/cache?name=doc").json()["freed_bytes"] == named["bytes"]
        assert files(tmp_path / "second") == []
        server.http.put("/cache/import", content=exported)
        assert server.ask(prompt) == answer and answer[1] == 256


def test_a_pin_keeps_the_snapshot_and_a_name_without_it_is_not_whole(serve, tmp_path):
    with serve("cache", size=6 << 20) as server:
        server.warm("pinned", DOCUMENT)
        server.cache("pin", "pinned")
        server.warm("other", DOCUMENT[::-1])
        for seed in range(1, 5):
            server.ask(random_tokens(300, 256, seed))
        stored = {name: prefix["stored_tokens"] for name, prefix in server.prefixes().items()}
        assert stored == {"pinned": 320, "other": 0}
        assert "Warm or import it again" in server.http.get("/cache/export?name=other").text


def test_a_short_prefix_and_a_damaged_snapshot_are_refused(serve):
    with serve("cache") as server:
        assert "needs 208" in server.warm("doc", DOCUMENT[:200]).text
        server.warm("doc", DOCUMENT)
        exported = server.http.get("/cache/export?name=doc").content
        size = server.form.snapshot.block_bytes
        snapshot = blockfile.decode(exported[-size:])
        spoiled = {"snapshot": np.full_like(snapshot.arrays["snapshot"], np.nan)}
        nans = b"".join(blockfile.encode(Block(snapshot.key, snapshot.parent, spoiled)))
        for end, cause in ((b"", "cut short"), (nans, "NaN")):
            reply = server.http.put("/cache/import?name=b", content=exported[:-size] + end)
            assert reply.status_code == 400 and cause in reply.text
