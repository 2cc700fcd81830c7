"""Our readers and our test files against llama.cpp's. These run with `--llama-cpp=CHECKOUT`."""

import json
import re
import unicodedata
from dataclasses import replace
from itertools import product

import pytest
import transformers

from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.workers.checkpoints.gguf_header import read_header
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.vocabulary import gguf_vocabulary
from tests.support.edits import copy_folder, edit_json, edited_gguf
from tests.support.families import FAMILIES, random_model
from tests.support.oracle import INT8_LIMITS, assert_right, logprobs, random_tokens
from tests.support.quants import GGUF_TYPES
from tests.support.specs import assert_same_spec, assert_same_weights
from tests.support.text import CONVERSATIONS, EOS, TOOLS, awkward_texts, byte_pair_keys

SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("deepseek-llm", "deepseek-llm"),
        ("gpt-2", "gpt-2"),
        ("llama-bpe", "llama-bpe"),
        ("llama-bpe", "glm4"),  # GLM cuts and merges as Llama 3 does
        ("qwen2", "qwen2"),
        ("qwen35", "qwen35"),
        ("refact", "refact"),
        ("starcoder", "smollm"),
    ],
)
def test_its_vocabulary_test_files(llama_cpp, name, split):
    path = llama_cpp.checkout / "models" / f"ggml-vocab-{name}.gguf"
    metadata, _ = read_header(path)
    metadata.values["tokenizer.ggml.pre"] = split
    vocabulary = gguf_vocabulary(metadata)
    # llama.cpp leaves out the published tokenizers' form C.
    raw = json.dumps(json.loads(vocabulary.tokenizer_json) | {"normalizer": None})
    tokenizer = Tokenizer(replace(vocabulary, tokenizer_json=raw))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split(SEPARATOR)[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").open()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == expected


# Not Kimi's: llama.cpp does not cut between cases, as Kimi's own pattern does.
@pytest.mark.parametrize("split", ["deepseek-v3", "glm4", "minimax-m2", "smollm"])
def test_splits_without_a_test_file_cut_as_its_server_does(llama_cpp, models, tmp_path, split):
    texts = [unicodedata.normalize("NFC", text) for text in awkward_texts(200)]  # it does not
    if split == "minimax-m2":  # it tells only ASCII's cases apart
        texts = [re.sub(r"[^\x00-\x7f]", lambda m: m[0] * (not _has_case(m[0])), t) for t in texts]
    keys = {"tokenizer.ggml.pre": split} | byte_pair_keys(texts)
    model = random_model("v3", vocab_size=len(keys["tokenizer.ggml.tokens"]))
    path = edited_gguf(model, tmp_path, keys)
    tokenizer = Tokenizer(open_checkpoint(path)[1])
    with llama_cpp.server(path) as client:
        for text in texts:
            expected = client.post("/tokenize", json={"content": text}).json()["tokens"]
            assert tokenizer.encode(text) == expected, text


def _has_case(character):
    return character.lower() != character.upper()


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-ai-DeepSeek-V3.1",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "moonshotai-Kimi-K2",
        "GLM-4.6",
        "GLM-4.7-Flash",
        "MiniMax-M2",
        "Qwen-Qwen3-0.6B",
        "meta-llama-Llama-3.1-8B-Instruct",
        "ibm-granite-granite-3.3-2B-Instruct",
    ],
)
def test_its_chat_templates_render_as_in_transformers(llama_cpp, models, name):
    source = (llama_cpp.checkout / "models/templates" / f"{name}.jinja").read_text()
    folder = models.folder("v2")
    tokenizer = Tokenizer(open_checkpoint(folder)[1])
    template = ChatTemplate(tokenizer, source)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for messages, tools in product(CONVERSATIONS, (None, TOOLS)):
        expected = reference.apply_chat_template(
            messages, tools, chat_template=source, add_generation_prompt=True
        )
        assert tokenizer.encode(template.quoted(messages, tools=tools), False) == expected.input_ids


@pytest.mark.parametrize("family", FAMILIES)
def test_what_its_converter_writes(llama_cpp, models, tmp_path, family):
    folder = copy_folder(models.folder(family), tmp_path)
    if family == "k2":  # the converter would need the code that Kimi's repository holds
        edit_json(folder / "config.json", model_type="deepseek_v3")
    if family == "qwen2":  # transformers would add a token for these
        edit_json(folder / "tokenizer_config.json", pad_token=EOS, unk_token=EOS)
    converted = llama_cpp.convert(folder, tmp_path / "whole.gguf")
    found, vocabulary = open_checkpoint(converted)
    expected, published = open_checkpoint(models.folder(family))
    assert_same_spec(found.spec, expected.spec)
    assert_same_weights(found, expected)
    assert vocabulary.chat_template == published.chat_template
    assert vocabulary.stop_ids == published.stop_ids


def test_what_its_splitter_writes(llama_cpp, models, tmp_path):
    parts = llama_cpp.split(models.gguf("v3"), tmp_path / "part")
    assert_same_weights(open_checkpoint(parts)[0], open_checkpoint(models.gguf("v3"))[0])


def test_what_its_converter_fuses(llama_cpp, models, tmp_path):
    folder = models.folder("glm")
    path = llama_cpp.convert(folder, tmp_path / "fused.gguf", "--fuse-qkv")
    assert "blk.1.attn_qkv.bias" in read_header(path)[1]
    assert_same_weights(open_checkpoint(path)[0], open_checkpoint(folder)[0])


# Not grouped V2: llama.cpp scores a group by its best two experts, as only V3 does.
# Nor the sparse families, whose indexer its packaged builds do not run yet.
@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, "mainline") for family in FAMILIES if family not in ("v2-grouped", "v3.2", "glm-5")]
    + [("v2", "legacy"), ("v3", "legacy")],
)
def test_it_runs_our_test_files_as_transformers_would(llama_cpp, models, family, layout):
    model = models.reference(family)
    size = model.config.vocab_size
    tokens = random_tokens(200, size)
    flags = ["--yarn-beta-fast", "1"] if family == "k2" else []  # it ignores the file's
    found = llama_cpp.logprobs(models.gguf(family, layout, "F32"), tokens, size, *flags)
    assert_right(logprobs(model, tokens), found)


@pytest.mark.parametrize("type", GGUF_TYPES)
def test_it_reads_each_type_as_we_wrote_it(llama_cpp, models, type):
    model = models.reference("v3", type)
    tokens = random_tokens(160, 256)
    found = llama_cpp.logprobs(models.gguf("v3", type=type), tokens, model.config.vocab_size)
    assert_right(logprobs(model, tokens), found, *INT8_LIMITS)
