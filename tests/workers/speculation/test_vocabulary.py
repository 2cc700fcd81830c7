import json

import pytest

from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError
from moeray.workers.speculation.vocabulary import require_same_tokens


def vocabulary(spelled, template="<user><think>"):
    """Tokens in angle brackets are special, and the first of them stops a reply."""
    tokens = spelled.split()
    added = [{"id": id, "content": token} for id, token in enumerate(tokens) if token[0] == "<"]
    model = {"vocab": {token: id for id, token in enumerate(tokens) if token[0] != "<"}}
    description = json.dumps({"added_tokens": added, "model": model})
    return Vocabulary(description, template, {}, (), frozenset([added[0]["id"]]), {})


TARGET = vocabulary("a b <end> <user> <think> <spare>")


@pytest.mark.parametrize(
    "draft",
    [
        "a b <end> <user> <think> <spare> [PAD6] [PAD7]",
        "a b <end> <user> [PAD4]",
        "a b <end> <user> <reserved> <image> <audio>",
    ],
)
def test_padding_and_unused_special_tokens_may_differ(draft):
    require_same_tokens(TARGET, vocabulary(draft))
    require_same_tokens(vocabulary(draft), TARGET)


@pytest.mark.parametrize(
    ("draft", "said"),
    [
        ("b a <end>", "token 0 is 'b' in it, and 'a' in"),
        ("a [PAD1] <end>", "token 1 is absent in it, and 'b' in"),
        ("a b <end> <think> <user>", "token 3 is '<think>' in it, and '<user>' in"),
        ("a b <eos>", "token 2 is '<eos>' in it, and '<end>' in"),
        ("a b <end> <user> <think> <spare> c", "token 6 is 'c' in it, and absent in"),
    ],
)
def test_the_first_real_difference_is_named(draft, said):
    with pytest.raises(UserError, match=said):
        require_same_tokens(TARGET, vocabulary(draft))


def test_a_gguf_may_draft_for_a_folder(models):
    folder, gguf = models.folder("v2"), models.gguf("v2")
    require_same_tokens(open_checkpoint(folder)[1], open_checkpoint(gguf)[1])


def test_smollm_may_not_draft_for_granite(granite, smollm):
    with pytest.raises(UserError, match="token 17 is '!' in it, and '<commit_after>' in"):
        require_same_tokens(open_checkpoint(granite)[1], open_checkpoint(smollm)[1])
