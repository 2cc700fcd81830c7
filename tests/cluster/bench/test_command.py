import json

import pytest

from tests.e2e.server import moeray, one_message


def test_it_prints_a_table_writes_json_and_leaves_the_cache_alone(models, tmp_path):
    flags = ["--depths", "0,100", "--streams", "1,2", "--repeats", 1, "--api-key", "key"]
    flags += ["--json", tmp_path / "out.json", "--cache-dir", tmp_path / "cache"]
    done = moeray("bench", models.folder("granite"), "--expert-workers", 0, *flags)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    works = [("prefill", 1), ("decode", 1), ("decode", 2)]
    assert [(row["workload"], row["streams"], row["depth"]) for row in rows] == [
        (*work, depth) for depth in (0, 128) for work in works
    ]
    assert [line.split()[3:5] for line in done.stdout.splitlines()[-6:]] == [
        [f"{row['best']:.1f}", f"{row['ceiling']:.1f}"] for row in rows
    ]
    ceilings = [row["ceiling"] for row in rows]
    assert all(shallow > deep for shallow, deep in zip(ceilings[:3], ceilings[3:], strict=True))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--depths", "0,4k"], "whole numbers"), (["--depths", "4000"], "5057 tokens")],
)
def test_bad_flags_are_refused_before_the_load(models, flags, said):
    assert said in one_message("bench", models.folder("granite"), *flags)
