"""A server that keeps some of its experts on the disk."""

import shutil

import openai
import pytest

from tests.e2e.checks import assert_serves_right
from tests.e2e.server import Server


def test_it_serves_right_counts_its_reads_and_reports_a_spoiled_file(models, tmp_path):
    path = shutil.copy(models.gguf("v3"), tmp_path)
    with Server(path, tmp_path, "--resident-experts", "3", "--expert-workers", "2") as server:
        assert_serves_right(server.ready(), models.reference("v3"))
        assert "not in RAM" in server.output
        for name in ("ram_hits", "ram_misses", "disk_bytes"):
            assert server.metric(f"expert_{name}_total") > 0
        with open(path, "ab") as file:
            file.write(b"\0")
        with pytest.raises(openai.InternalServerError, match="could not be read from the disk"):
            server.complete(list(range(50)))
