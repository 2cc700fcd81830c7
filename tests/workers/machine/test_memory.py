from types import SimpleNamespace

import psutil
import pytest

from moeray.workers.machine.memory import available_bytes, node_memory
from tests.cluster.machines import GIB, machine

HOST = 1000


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod", {"pod/memory.max": "max"}, HOST),
        ("0::/pod", {"pod/memory.max": "5000"}, HOST),
        ("0::/", {"memory.max": "500", "memory.stat": "anon 100\nfile 300\nshmem 20"}, 380),
        ("0::/pod/app", {"pod/app/memory.max": "800", "pod/memory.max": "600"}, 600),
        ("0::/", {"memory.max": "50", "memory.stat": "anon 60"}, 0),
        (
            "5:cpu,cpuacct:/other\n4:memory:/docker/hidden",
            {"memory/memory.limit_in_bytes": "700", "memory/memory.stat": "total_rss 50"},
            650,
        ),
    ],
    ids=["no limit", "high limit", "cache is free", "parent's limit", "over", "version 1"],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_bytes(tmp_path / "membership", tmp_path) == expected


def test_what_zfs_can_give_back_counts_as_free(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    rows = "13 1 0x01 123 33456 2 3", "name type data", f"c_min 4 {GIB}", f"size 4 {9 * GIB}"
    (arc := tmp_path / "arcstats").write_text("\n".join(rows))
    (tmp_path / "membership").write_text("0::/\n")
    assert available_bytes(tmp_path / "membership", tmp_path, arc) == HOST + 8 * GIB
    nodes = node_memory(machine(tmp_path, [2, 2], [64, 64]), arc)
    assert [node.available for node in nodes.values()] == [52 * GIB] * 2
