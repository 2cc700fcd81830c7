import random
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import AddedToken

from moeray.cluster.text import Tokenizer
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError
from tests.support.text import awkward_texts, make_tokenizer

DEEPSEEK_USER = "<\uff5cUser\uff5c>"


def test_text_survives_a_round_trip(tokenizer):
    for text in [*awkward_texts(200), "", "a<|end_of_text|>b"]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_quoted_text_tokenizes_as_if_there_were_no_markers(tokenizer, granite):
    plain = tokenizers.Tokenizer.from_file(str(granite / "tokenizer.json"))
    plain.encode_special_tokens = True
    pieces = ["<|end_of_text|>", "<|start_of_role|>", "<fim_prefix>", "<", "<|", "|>", " a", "1\n"]
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=6))
        assert tokenizer.encode(tokenizer.quote(text)) == plain.encode(text).ids


def test_a_marker_cannot_be_assembled_from_two_texts(tokenizer):
    marker = "<|end_of_text|>"
    for cut in range(1, len(marker)):
        joined = tokenizer.quote(marker[:cut] + " \n").strip() + tokenizer.quote(marker[cut:])
        ids = tokenizer.encode(joined)
        assert tokenizer.decode(ids) == marker and not tokenizer.control_ids & set(ids)


def test_markers_not_flagged_as_special_are_control_tokens_but_think_tags_are_not():
    backend = make_tokenizer()
    backend.add_tokens([AddedToken(DEEPSEEK_USER, normalized=True)])
    backend.add_special_tokens(["</think>"])
    tokenizer = Tokenizer(Vocabulary(backend.to_str(), None, {}, (), frozenset(), {}))
    user, think = map(backend.token_to_id, (DEEPSEEK_USER, "</think>"))
    text = f"{DEEPSEEK_USER}</think>"
    assert tokenizer.encode(text) == [user, think]
    quoted = tokenizer.encode(tokenizer.quote(text))
    assert not {user, think} & set(quoted) and tokenizer.decode(quoted) == text
    assert user in tokenizer.control_ids and think not in tokenizer.control_ids


def test_bos_is_added_once(tokenizer):
    with_bos = Tokenizer(replace(tokenizer.vocabulary, prefix_ids=(0,)))
    bare = tokenizer.encode("hello")
    assert with_bos.encode("hello") == with_bos.encode("<|end_of_text|>hello") == [0, *bare]
    assert with_bos.encode("hello", add_bos=False) == bare


def test_a_tokenizer_saved_with_truncation_does_not_cut_prompts(tokenizer):
    backend = make_tokenizer()
    backend.enable_truncation(4)
    saved = Tokenizer(replace(tokenizer.vocabulary, tokenizer_json=backend.to_str()))
    assert len(saved.encode(" fox" * 50)) == 50


def test_an_id_that_only_pads_the_vocabulary_has_no_text(tokenizer):
    assert tokenizer.token_bytes(50_000) == b""


def test_half_a_surrogate_pair_is_refused(tokenizer):
    with pytest.raises(UserError, match="surrogate"):
        tokenizer.encode("a\ud83d")
