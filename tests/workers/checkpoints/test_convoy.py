"""Four expert workers and the hash, against a model of the page cache."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints import convoy
from moeray.workers.checkpoints.convoy import Convoy
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.store import fingerprint
from moeray.workers.experts import loader
from moeray.workers.experts.parts import ShardSlice
from tests.kernels.cases import CPUS
from tests.support.running import make_shard

PAGE, LEAD, WORKERS = 512, 64 << 10, 4


class PageCache:
    def __init__(self, files):
        self.cached = {path: np.zeros(path.stat().st_size // PAGE + 1, bool) for path in files}
        self.read = self.most = 0
        self._lock = threading.Lock()

    def advise(self, path, offset, size, advice):
        with self._lock:
            if advice == os.POSIX_FADV_DONTNEED:
                self.cached[path][-(-offset // PAGE) : (offset + size) // PAGE] = False
            elif size:
                pages = self.cached[path][offset // PAGE : -(-(offset + size) // PAGE)]
                self.read += PAGE * (~pages).sum()
                pages[:] = True
                self.most = max(self.most, self.size)

    @property
    def size(self):
        return PAGE * sum(pages.sum() for pages in self.cached.values())


@pytest.mark.parametrize("gguf", [True, False], ids=["gguf", "safetensors"])
def test_readers_that_start_apart_read_each_byte_once(models, gguf, tmp_path, monkeypatch):
    source = models.gguf("v3", split=True) if gguf else models.folder("v3", sharded=True)
    checkpoint = open_checkpoint(source)[0]
    alone = fingerprint.start_key_seed(checkpoint, tmp_path / "a", fingerprint.Numerics()).result()
    cache = PageCache(checkpoint.files)
    monkeypatch.setattr(convoy, "available_bytes", lambda: 0)
    monkeypatch.setattr(convoy, "LEAD_BYTES", LEAD)
    monkeypatch.setattr(convoy, "FOLIO_BYTES", PAGE)
    monkeypatch.setattr(convoy, "WAIT_SECONDS", 0.001)
    monkeypatch.setattr(fingerprint, "PIECE_BYTES", LEAD // 4)
    monkeypatch.setattr(loader, "BATCH_BYTES", PAGE)
    for module in (convoy, loader):
        monkeypatch.setattr(module, "advise", cache.advise)
    processes = []
    for _ in range(WORKERS + 1):
        processes.append(Convoy(checkpoint, 1, lambda: min(each.position for each in processes)))

    def load(index):
        time.sleep(0.2 * index)
        [reader] = processes[index].readers
        make_shard(checkpoint, ThreadPool(CPUS[:1]), index, WORKERS, passed=reader.reach_tensor)
        reader.close()

    [hasher] = processes[-1].readers
    reach = hasher.reach

    def hashed(path, offset):
        start = (offset - 1) // fingerprint.PIECE_BYTES * fingerprint.PIECE_BYTES
        cache.advise(path, start, offset - start, os.POSIX_FADV_WILLNEED)
        reach(path, offset)

    hasher.reach = hashed
    seed = fingerprint.start_key_seed(checkpoint, tmp_path / "b", fingerprint.Numerics(), hasher)
    with ThreadPoolExecutor(WORKERS) as threads:
        list(threads.map(load, range(WORKERS)))
    assert seed.result(60) == alone
    size, experts = sum(s.size for s in checkpoint.stamps), ShardSlice(checkpoint).nbytes()
    assert cache.read == pytest.approx(size, rel=0.01)
    assert cache.most < size - experts / 2 and cache.size < size - 0.9 * experts


def test_files_stay_cached_where_there_is_room_for_them_too(models, monkeypatch):
    checkpoint, dropped = open_checkpoint(models.gguf("v3"))[0], []
    monkeypatch.setattr(convoy, "advise", lambda *arguments: dropped.append(arguments))
    for times, drops in ((4, False), (2, True)):
        monkeypatch.setattr(
            convoy, "available_bytes", lambda n=times: n * checkpoint.stamps[0].size
        )
        Convoy(checkpoint).readers[0].close()
        assert bool(dropped) == drops
