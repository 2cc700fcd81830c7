import random

import pytest
import tokenizers
from tokenizers import AddedToken

from moeray.cluster.text import Tokenizer
from moeray.cluster.text.rendering.turns import TurnEncoder
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError
from tests.support.text import awkward_texts, make_tokenizer

AWKWARD_TOKENS = [
    AddedToken("<|left|>", lstrip=True),
    AddedToken("<|right|>", rstrip=True),
    AddedToken("<|late|>", normalized=True),
    AddedToken("a<|turn", normalized=False),  # runs into a marker
    AddedToken("<|turn|>x", normalized=False),
    AddedToken("b<|eos|>", normalized=True),
    AddedToken("  ", normalized=False),
]


@pytest.fixture
def tokenized(tokenizer, monkeypatch):
    """The texts that reach the tokenizer."""
    texts, encode_each = [], tokenizer.encode_each
    monkeypatch.setattr(tokenizer, "encode_each", lambda new: texts.extend(new) or encode_each(new))
    return texts


def mixtures(markers, count):
    rng = random.Random(0)
    pieces = [*awkward_texts(20), *markers * 3, *"ab x\n<|"]
    return ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(count)]


def test_the_tokens_are_those_of_the_whole_text(tokenizer, granite):
    reference = tokenizers.Tokenizer.from_file(str(granite / "tokenizer.json"))
    turns = TurnEncoder(tokenizer)
    for text in mixtures(["<|end_of_text|>", "<|start_of_role|>", "<filename>", "<|end_of"], 500):
        assert turns.encode(text, "") == reference.encode(text).ids
        quoted = tokenizer.quote(text) + text
        assert turns.encode(quoted, "") == tokenizer.encode(quoted)


@pytest.mark.parametrize("more", [[], [AddedToken("fox", single_word=True, normalized=False)]])
def test_added_tokens_that_overlap_or_take_white_space(more):
    backend = make_tokenizer()
    backend.add_tokens(AWKWARD_TOKENS + more)
    tokenizer = Tokenizer(Vocabulary(backend.to_str(), None, {}, (), frozenset(), {}))
    turns = TurnEncoder(tokenizer)
    markers = [token.content for token in AWKWARD_TOKENS] + ["<|turn|>", "<|eos|>", "|>", "fox"]
    for text in mixtures(markers, 1000):
        assert turns.encode(text, "") == tokenizer.encode(text)


def test_only_new_turns_are_tokenized_and_salts_share_none(tokenizer, tokenized):
    turns, first, second = TurnEncoder(tokenizer), "one", "<|end_of_text|>two"
    turns.encode(first, "a")
    turns.encode(first + second, "a")
    turns.encode(first + second, "b")
    assert tokenized == [first, second, first, second]


def test_the_longest_unused_turns_are_forgotten(tokenizer, tokenized, monkeypatch):
    monkeypatch.setattr(f"{TurnEncoder.__module__}.REMEMBERED_BYTES", 10_000)
    turns = TurnEncoder(tokenizer)
    a, b, c = (f" {word}" * 1000 for word in ("one", "two", "three"))  # 4 kB of tokens each
    for text in (a, b, a, c, a, b):
        turns.encode(text, "")
    assert tokenized == [a, b, c, b]


def test_half_a_surrogate_pair_is_refused(tokenizer):
    with pytest.raises(UserError, match="surrogate"):
        TurnEncoder(tokenizer).encode("a\ud83d", "")
