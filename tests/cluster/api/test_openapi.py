"""Schemathesis, against the document that the server gives out."""

import os
import subprocess
import sys

from tests.cluster.api.cards import QWEN, qwen_call
from tests.cluster.scripted import ScriptedServer


def test_no_request_that_fits_the_document_or_breaks_it_is_a_server_error(tmp_path):
    # Random names would all be refused before anything else is looked at.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, **_):\n"
        "    if isinstance(case.body, dict) and isinstance(case.body.get('model'), str):\n"
        "        del case.body['model']\n"
    )
    flags = "--checks not_a_server_error --phases fuzzing --max-examples 30 --seed 0"
    flags += " --suppress-health-check all --generation-database none --no-color"
    environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "no_proxy": "127.0.0.1"}
    with ScriptedServer(QWEN) as server:
        server.engine.say(f"a</think>b{qwen_call('f', '{}')}")
        server.engine.failure = "length"  # with ignore_eos
        paths = server.http.get("/openapi.json").json()["paths"]
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "schemathesis.cli",
                "run",
                f"{server.url}/openapi.json",
                *flags.split(),
            ],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=environment,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Tested: {sum(map(len, paths.values()))}" in done.stdout
    assert server.engine.requests.qsize() > 20
