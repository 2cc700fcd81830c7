"""A fault in an edited file is pointed out, and only a fault in a file blames the file."""

import json

import pytest
import tokenizers

from moeray.workers.checkpoints import bpe, folder_tokenizer, gguf_header, safetensors_model
from moeray.workers.checkpoints.open import open_checkpoint
from tests.support.edits import copy_folder, edit_json, edited_gguf
from tests.workers.checkpoints.test_refusals import assert_refused

JSON_FILES = [
    "added_tokens.json",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


@pytest.fixture
def folder(models, tmp_path):
    return copy_folder(models.folder("v2", sharded=True), tmp_path)


def assert_pointed_out(path, *causes):
    message = assert_refused(path.parent, path, *causes)
    assert "damaged" not in message and "ownload" not in message


@pytest.mark.parametrize("name", JSON_FILES)
def test_a_slip_in_json_gets_its_line_and_column(folder, name):
    for text, *causes in [
        (b'{\r\n  "a": 1,\r\n  "b": [2,]\r\n}', "line 3, column 1", "trailing comma"),
        (b'\xef\xbb\xbf{\n  "a": 1\n  "b": 2\n}', "line 3, column 3"),
        (b'{\n  "a": True\n}', "line 2, column 8"),
        (b'{\n  // why\n  "a": 1\n}', "line 2, column 3"),
        (b'{\n  "a": {"b": 1}\n', "line 3, column 1", "closing"),
        (b'{\n  "a": "caf\xe9"\n}', "line 2, column 12", "Save it as UTF-8"),
        ("{}".encode("utf-16"), "line 1, column 1", "Save it as UTF-8"),
        (b'{"a": {"b": 1}, "c": 2, "a": null}', "'a' twice"),
        (b"[]", "not a JSON object"),
    ]:
        (folder / name).write_bytes(text)
        assert_pointed_out(folder / name, *causes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"top_p": 95}, "top_p must be from 0 to 1, but is 95"),
        ({"min_p": -0.1}, "min_p must be from 0 to 1"),
        ({"temperature": 70}, "temperature must be from 0 to 2"),
        ({"temperature": "0.7"}, "temperature must be of type float, but is '0.7'"),
        ({"temperature": True}, "temperature must be of type float"),
        ({"top_k": 0.9}, "top_k must be of type int"),
        ({"top_k": -2}, "top_k must be from -1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be at least"),
        ({"presence_penalty": 15}, "presence_penalty must be from -2 to 2"),
        ({"do_sample": "false"}, "do_sample must be of type bool"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be a token id"),
    ],
)
def test_a_wrong_sampling_default_is_named(folder, changes, cause):
    edit_json(folder / "generation_config.json", **changes)
    assert_pointed_out(folder / "generation_config.json", cause)


def test_a_tokenizer_of_a_kind_that_the_library_does_not_know(folder):
    edit_json(folder / "tokenizer.json", normalizer={"type": "OfTheFuture"})
    assert_pointed_out(folder / "tokenizer.json", f"tokenizers {tokenizers.__version__} cannot")


def test_a_wrong_line_in_kimis_ranks(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_text("YQ== 0\n\nYg==\n")
    assert_pointed_out(folder / "tiktoken.model", "line 3")


@pytest.mark.parametrize("changes", [{"hidden_size": 512}, {"num_hidden_layers": 4}])
def test_edited_settings_do_not_condemn_the_weights(folder, changes):
    edit_json(folder / "config.json", **changes)
    assert "ownload" not in assert_refused(folder, "if they were edited")


def test_a_gguf_may_hold_a_whole_tokenizer_json(models, tmp_path):
    keys = {"tokenizer.huggingface.json": json.dumps("a" * 3_000_000)}
    path = edited_gguf(models.reference("v2"), tmp_path, keys)
    assert open_checkpoint(path)[1] == open_checkpoint(models.gguf("v2"))[1]


@pytest.mark.parametrize(
    ("kind", "module", "name", "error"),
    [
        ("gguf", bpe, "Tokenizer", TypeError),
        ("gguf", bpe, "Regex", Exception),
        ("gguf", gguf_header, "StoredTensor", ValueError),
        ("folder", folder_tokenizer, "Tokenizer", AttributeError),
        ("folder", folder_tokenizer, "Tokenizer", MemoryError),
        ("folder", safetensors_model, "StoredTensor", TypeError),
    ],
)
def test_a_failure_of_the_code_is_passed_on(models, monkeypatch, kind, module, name, error):
    def broken(*_, **__):
        raise error("no fault of the file's")

    broken.from_str = broken
    source = getattr(models, kind)("v2")
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(error, match=r"^no fault of the file's$"):
        open_checkpoint(source)
