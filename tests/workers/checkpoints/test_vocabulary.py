import base64
import json
from collections import Counter

import pytest
import tiktoken
import tokenizers
import transformers

from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.workers.checkpoints.bpe import BYTE_CHARACTERS, SPLITS, build_tokenizer
from moeray.workers.checkpoints.files import Fields
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.vocabulary import folder_vocabulary, gguf_vocabulary
from tests.support.edits import ABSENT, copy_folder, edit_json, edited_gguf
from tests.support.text import (
    BOS,
    EOS,
    TEMPLATE,
    TOOLS,
    TURN,
    awkward_texts,
    byte_pair_keys,
    make_tokenizer,
)

TEXTS = awkward_texts(300)
KIMI_MARKERS = ("[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>")


@pytest.fixture
def folder(models, tmp_path):
    return copy_folder(models.folder("v2"), tmp_path)


def vocabulary(path):
    return open_checkpoint(path)[1]


def from_gguf_keys(tmp_path, **keys):
    values = {f"tokenizer.ggml.{key}": value for key, value in {"model": "gpt2", **keys}.items()}
    return gguf_vocabulary(Fields(tmp_path, values))


def test_both_formats_give_the_same_vocabulary(models):
    for found in (vocabulary(models.folder("v2")), vocabulary(models.gguf("v2"))):
        assert found.chat_template == TEMPLATE
        assert found.named_tokens == {"bos_token": BOS, "eos_token": EOS}
        assert (found.prefix_ids, found.stop_ids, found.sampling) == ((), {1}, {})
        encoded = map(Tokenizer(found).encode, TEXTS)
        assert list(encoded) == [each.ids for each in make_tokenizer().encode_batch(TEXTS)]


@pytest.mark.parametrize(("model", "split"), [("granite", "gpt-2"), ("smollm", "smollm")])
def test_a_real_model_tokenizes_as_in_transformers_from_either_format(
    request, tmp_path, model, split
):
    folder = request.getfixturevalue(model)
    published = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    merges = json.loads(published.to_str())["model"]["merges"]
    ids, added = published.get_vocab(), published.get_added_tokens_decoder()
    from_gguf = from_gguf_keys(
        tmp_path,
        pre=split,
        tokens=sorted(ids, key=ids.get),
        token_type=[3 if index in added else 1 for index in range(len(ids))],
        merges=[" ".join(pair) for pair in merges],
    )
    texts = [*TEXTS, "a<|end_of_text|> <|start_of_role|>b<|im_end|>"]
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(texts).input_ids
    for tokenizer in (Tokenizer(vocabulary(folder)), Tokenizer(from_gguf)):
        assert [tokenizer.encode(text) for text in texts] == expected


@pytest.fixture(scope="module")
def kimi():
    """tiktoken itself, with ranks that join across scripts and spaces unless a split forbids it."""
    data = "".join(awkward_texts(500, seed=1)).encode()
    runs = Counter(data[at : at + size] for size in range(2, 9) for at in range(len(data) - size))
    tokens = [bytes([byte]) for byte in range(256)] + [run for run, _ in runs.most_common(4000)]
    return tiktoken.Encoding(
        "kimi",
        pat_str=SPLITS["kimi-k2"].patterns[0],
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={text: len(tokens) + i for i, text in enumerate(KIMI_MARKERS)},
    )


def assert_tokenizes_as_tiktoken(found, kimi):
    tokenizer = Tokenizer(found)
    for text in [*TEXTS, "<|im_user|>你好 world<|im_end|>"]:
        assert tokenizer.encode(text) == kimi.encode(text, allowed_special="all"), text
    assert found.stop_ids == {kimi.encode_single_token(text) for text in ("[EOS]", "<|im_end|>")}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_kimi_from_tiktoken_model(kimi, tmp_path, newline):
    ranks = sorted(kimi._mergeable_ranks.items(), key=lambda item: item[1])
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks)
    (tmp_path / "tiktoken.model").write_text(lines, newline=newline)
    added = {index: {"content": text} for text, index in kimi._special_tokens.items()}
    settings = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    found = folder_vocabulary(Fields(tmp_path / "config.json", {}), len(ranks) + 256)
    assert_tokenizes_as_tiktoken(found, kimi)


def test_kimi_from_gguf(kimi, tmp_path):
    spellings = [t.decode("latin-1").translate(BYTE_CHARACTERS) for t in kimi._mergeable_ranks]
    found = from_gguf_keys(
        tmp_path,
        pre="kimi-k2",
        tokens=[*spellings, *KIMI_MARKERS],
        token_type=[1] * len(spellings) + [3] * len(KIMI_MARKERS),
        eos_token_id=kimi.encode_single_token("[EOS]"),
    )
    assert_tokenizes_as_tiktoken(found, kimi)


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ("deepseek-llm", ["We", "'", "ve", " ", "1", "2", "3", "4", "个", "okGo", "!", "\n", "\n"]),
        ("deepseek-v3", ["We", "'ve", " ", "123", "4", "个", "okGo", "!\n\n"]),
        ("gpt-4o", ["We've", " ", "123", "4", "个ok", "Go", "Ωμέγα", "!\n/"]),
        ("joyai-llm", ["We", "'ve", " ", "123", "4", "个", "okGo", "!\n\n"]),
        ("kimi-k2", ["We've", " ", "123", "4", "个", "ok", "Go", "!\n\n"]),
        ("llama-bpe", ["We", "'ve", " ", "123", "4", "个okGo", "!\n\n"]),
        ("minimax-m2", ["We've", " ", "123", "4", "个ok", "Go", "Ωμέγα", "!\n/"]),
    ],
)
def test_where_each_split_cuts(split, words):
    text = "".join(words)
    tokenizer = tokenizers.Tokenizer.from_str(build_tokenizer({}, [], {}, split))
    assert [text[a:b] for _, (a, b) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words


def test_qwen_from_gguf_composes_and_cuts_as_transformers_does(tmp_path):
    keys = {key.rpartition(".")[2]: value for key, value in byte_pair_keys(TEXTS).items()}
    found = Tokenizer(from_gguf_keys(tmp_path, pre="qwen2", **keys))
    reference = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(keys["tokens"])},
        merges=[tuple(merge.split(" ")) for merge in keys["merges"]],
    )
    assert found.encode("e\u0301") == found.encode("\u00e9")
    assert [found.encode(text) for text in TEXTS] == reference(TEXTS).input_ids


@pytest.mark.parametrize(
    ("split", "stops", "prefix"),
    [
        ("glm4", ["<|endoftext|>", "<|user|>", "<|observation|>"], ()),
        ("gpt-4o", ["<|endoftext|>", "<|return|>", "<|call|>"], ()),
        ("llama-bpe", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], (0,)),
        ("minimax-m2", ["[e~["], ()),
        ("qwen2", ["<|endoftext|>", "<|im_end|>"], ()),
        ("smaug-bpe", ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], ()),
    ],
)
def test_what_a_gguf_need_not_say(tmp_path, split, stops, prefix):
    tokens = [BOS, *stops, TURN]
    keys = {"tokens": tokens, "token_type": [3] * len(tokens), "merges": [], "bos_token_id": 0}
    found = from_gguf_keys(tmp_path, pre=split, **keys)
    assert (sorted(tokens[i] for i in found.stop_ids), found.prefix_ids) == (sorted(stops), prefix)


@pytest.mark.parametrize(
    ("markers", "stops"),
    [
        (["<|end|>", "<|return|>", "<|call|>"], {1, 2}),
        (["<|end|>", "<|user|>", "<|observation|>"], {0, 1, 2}),
        (["<|end|>", "<|user|>", "<|call|>"], {0}),
    ],
    ids=["gpt-oss", "glm", "neither"],
)
def test_what_ends_a_turn_whatever_the_files_list(tmp_path, markers, stops):
    ids = {marker: index for index, marker in enumerate(markers)}
    description = build_tokenizer(ids, [], dict.fromkeys(ids, True), "gpt-2")
    (tmp_path / "tokenizer.json").write_text(description)
    config = Fields(tmp_path / "config.json", {"eos_token_id": 0})
    keys = {"tokens": markers, "token_type": [3, 4, 3], "merges": [], "eot_token_id": 0}
    assert folder_vocabulary(config, 3).stop_ids == stops
    assert from_gguf_keys(tmp_path, pre="gpt-2", **keys).stop_ids == stops


@pytest.mark.parametrize(
    ("model_type", "architecture", "name", "wanted"),
    [
        ("deepseek_v4", "deepseek4", "DeepSeek-V4-Flash", "deepseek-v4"),
        ("deepseek_v4", "deepseek4", "DeepSeek-V4-Flash-0731", "deepseek-v4-0731"),
        ("deepseek_v4", "deepseek4", "V4-Flash-0731/snapshots/9e16", "deepseek-v4-0731"),
        ("deepseek_v4", "deepseek4", "V4-Flash/snapshots/9e0731c3", "deepseek-v4"),
        ("deepseek_v41", "deepseek41", "0731", "deepseek-v4.1"),
        ("deepseek_v41_text", "deepseek41", "model", "deepseek-v4.1"),
        ("deepseek_v32", "deepseek32", "0731", None),
    ],
)
def test_which_built_in_template_fits(tmp_path, model_type, architecture, name, wanted):
    (folder := tmp_path / name).mkdir(parents=True)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    config = Fields(folder / "config.json", {"model_type": model_type})
    assert folder_vocabulary(config, 1000).chat_format == wanted
    keys = {"general.architecture": architecture, "general.name": name}
    keys |= {"tokenizer.ggml.pre": "joyai-llm"} | byte_pair_keys([])
    assert gguf_vocabulary(Fields(tmp_path, keys)).chat_format == wanted


def test_generation_defaults_of_a_folder(folder):
    sampling = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1}
    edit_json(folder / "generation_config.json", eos_token_id=[2, 9], min_p=None, **sampling)
    found = vocabulary(folder)
    assert (found.sampling, found.stop_ids) == (sampling, {1, 2, 9})

    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=7)
    assert vocabulary(folder).stop_ids == {1, 7}


def test_without_do_sample_the_default_is_greedy(folder):
    edit_json(folder / "generation_config.json", do_sample=False, temperature=0.7, top_k=20.0)
    assert vocabulary(folder).sampling == {"temperature": 0, "top_k": 20}
    edit_json(folder / "generation_config.json", do_sample=True, presence_penalty=1.5)
    assert vocabulary(folder).sampling == {"temperature": 0.7, "top_k": 20, "presence_penalty": 1.5}


def test_a_stop_that_the_model_cannot_write_is_none(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[-1, 9, 10**6])
    assert vocabulary(folder).stop_ids == {1, 9}


def test_settings_that_are_not_applied_are_listed(folder, models, tmp_path):
    edit_json(folder / "generation_config.json", typical_p=0.9, num_beams=1, suppress_tokens=[5])
    assert vocabulary(folder).not_applied == ("suppress_tokens", "typical_p")
    path = edited_gguf(models.reference("v2"), tmp_path, {"general.sampling.mirostat": 2})
    assert vocabulary(path).not_applied == ("mirostat",)


def test_generation_defaults_of_a_gguf(models, tmp_path):
    keys = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_p": 0.95,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.eot_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
    }
    found = vocabulary(edited_gguf(models.reference("v2"), tmp_path, keys))
    assert found.sampling == {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    assert (found.stop_ids, found.prefix_ids) == ({1, 2}, (0,))


def test_either_tokenizer_file_can_ask_for_bos(folder):
    edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    assert vocabulary(folder).prefix_ids == (0,)

    edit_json(folder / "tokenizer_config.json", add_bos_token=ABSENT)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=[(BOS, 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    assert vocabulary(folder).prefix_ids == (0,)


def test_bos_need_not_have_a_name(folder):
    edit_json(folder / "tokenizer_config.json", bos_token=ABSENT, add_bos_token=True)
    edit_json(folder / "config.json", bos_token_id=2)
    assert vocabulary(folder).prefix_ids == (2,)


@pytest.mark.parametrize(
    ("template", "prefix"), [(f"{BOS} {TURN} $A", (0, 2)), (f"$A {BOS}", ()), ("$A", ())]
)
def test_the_prefix_is_what_tokenizer_json_puts_first(folder, template, prefix):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[(BOS, 0), (TURN, 2)]
    )
    tokenizer.enable_padding(direction="left", pad_id=1, length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert vocabulary(folder).prefix_ids == prefix


def test_older_spellings_of_named_tokens(folder):
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": BOS}))
    eos = {"__type": "AddedToken", "content": TURN}
    edit_json(folder / "tokenizer_config.json", bos_token=None, eos_token=eos)
    assert vocabulary(folder).named_tokens == {"bos_token": BOS, "eos_token": TURN}


def test_where_the_chat_template_may_be(folder):
    settings = folder / "tokenizer_config.json"
    edit_json(settings, chat_template=ABSENT)
    assert vocabulary(folder).chat_template is None
    listed = [{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]
    edit_json(settings, chat_template=listed)
    assert vocabulary(folder).chat_template == "b"
    (folder / "chat_template.jinja").write_text("c", encoding="utf-8-sig")
    assert vocabulary(folder).chat_template == "c"


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_a_template_for_tools_is_chosen_as_in_transformers(folder, models, tmp_path, tools):
    loop = "{% for m in messages %}{{ m.content }}{% endfor %}"
    named = {
        "default": "\n {{ bos_token }}" + loop + "{{ sep_token }}\n  ",
        "tool_use": "{% macro f(t) %}{{ t | length }}{% endmacro %}{{ f(tools) }}" + loop + ".\n",
    }
    messages = [{"role": "user", "content": "hello"}]
    listed = [{"name": name, "template": text} for name, text in named.items()]
    edit_json(folder / "tokenizer_config.json", chat_template=listed, sep_token=TURN)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(messages, tools, tokenize=False)
    found = vocabulary(folder)
    assert ChatTemplate(Tokenizer(found)).render(messages, tools=tools) == expected

    reference.save_pretrained(folder)  # as a file for each
    keys = {"tokenizer.chat_template": named["default"]}
    keys["tokenizer.chat_template.tool_use"] = named["tool_use"]
    for source in (folder, edited_gguf(models.reference("v2"), tmp_path, keys)):
        assert vocabulary(source).chat_template == found.chat_template


@pytest.mark.parametrize(
    ("markers", "extra"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], ["<|repo_name|>", "<|file_sep|>"]),
        (["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], []),
        (["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"], []),
    ],
    ids=["qwen", "deepseek", "glm"],
)
def test_fill_in_markers_are_found_by_their_spelling(tmp_path, markers, extra):
    def found(tokens, **keys):
        types = [3] * len(tokens)
        return from_gguf_keys(
            tmp_path, pre="gpt-2", tokens=tokens, token_type=types, merges=[], **keys
        )

    tokens = [*reversed(markers), "<|endoftext|>", *extra]
    whole = found(tokens)
    assert (whole.fill_in, whole.fill_in_extra) == ((2, 1, 0), (4, 5) if extra else (None, None))
    assert whole.fill_in_stops == set(range(3, len(tokens)))
    assert found(tokens[1:]).fill_in is None
    assert found(tokens, fim_mid_token_id=3, prefix_token_id=0).fill_in == (0, 1, 3)


def test_real_granites_fill_in_markers(granite):
    found = vocabulary(granite)
    assert Tokenizer(found).decode(found.fill_in) == "<fim_prefix><fim_suffix><fim_middle>"
