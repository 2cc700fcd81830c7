"""What `moeray serve` refuses: with one message, and before it prints a plan or starts Ray."""

import resource
import socket
from functools import partial

import pytest

from tests.e2e.server import free_port, one_message
from tests.support.edits import copy_folder, edit_json


def refusal(model, *flags, **options):
    return one_message("serve", model, "--port", free_port(), *flags, **options)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--threads", 0], "--threads"),
        (["--cache-size", "lots"], "--cache-size"),
        (["--cache-size", 50], "Give a unit"),
        (["--chat-template", "/dev/null"], "never uses `messages`"),
        (["--api-key", ""], "--api-key"),
        (["--api-key-file", "/dev/null"], "is empty"),
        (["-ngl", 99], "--device cuda"),
        (["--isa", "abacus"], "portable"),
        (["--max-context", 5000], "at most 4096"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
        (["--expert-workers", 0, "--transport", "object-ref"], "needs expert workers"),
        (["--max-context", 512, "--kv-tokens", 256], "must hold a context of 512"),
        (["--context-shift", 4000], "too little to drop"),
        (["--context-shift", 0, "--deterministic"], "rules out"),
        (["--device", "cuda", "--deterministic"], "only on the CPU"),
        (["--device", "cuda:0+cuda:1", "--deferred-experts", 1], "cannot cross GPUs"),
    ],
)
def test_a_bad_flag(models, flags, said):
    assert said in refusal(models.folder("v2"), *flags)


def test_a_missing_file(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.gguf")


def test_a_file_cut_short(models, tmp_path):
    (model := tmp_path / "cut.gguf").write_bytes(models.gguf("v2").read_bytes()[:-1000])
    assert "cut.gguf" in refusal(model)


def test_an_unknown_architecture(models, tmp_path):
    folder = copy_folder(models.folder("v2"), tmp_path)
    edit_json(folder / "config.json", model_type="abacus")
    assert "abacus" in refusal(folder)


def test_a_model_that_cannot_fit(models, tmp_path):
    folder = copy_folder(models.folder("v2"), tmp_path)
    edit_json(folder / "config.json", max_position_embeddings=2**31 - 1)
    assert "GB is available" in refusal(folder, "--max-context", 2**31 - 1)


def test_too_few_open_files(models):
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    assert "only 64 files" in refusal(models.folder("v2"), preexec_fn=limit)


def test_a_port_in_use(models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is already in use" in one_message(
            "serve", models.folder("v2"), "--port", port
        )
