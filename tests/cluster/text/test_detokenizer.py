import random

import tokenizers

from moeray.cluster.text import Reader
from tests.support.text import awkward_texts


def stream(tokenizer, tokens, stop=()):
    reader = Reader(tokenizer, stop)
    pieces = [*map(reader.push, tokens), reader.finish(cut_short=False)]
    return ["".join(part.text for part in parts) for parts in pieces], reader.stopped


def test_any_tokens_give_the_text_that_tokenizers_decodes(tokenizer, granite):
    reference = tokenizers.Tokenizer.from_file(str(granite / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(300):
        # Low ids are control tokens and single bytes, which need not make a character.
        tokens = [rng.randrange(rng.choice([300, 49_155])) for _ in range(12)]
        assert "".join(stream(tokenizer, tokens)[0]) == reference.decode(tokens)


def test_a_character_is_sent_only_when_whole(tokenizer):
    tokens = tokenizer.encode("🦙")
    assert len(tokens) > 1
    assert stream(tokenizer, tokens)[0] == [""] * (len(tokens) - 1) + ["🦙", ""]


def test_text_ends_before_the_first_complete_stop(tokenizer):
    rng = random.Random(0)
    for text in awkward_texts(300):
        starts = [rng.randrange(len(text)) for _ in range(2)]
        stops = [text[at : at + rng.randrange(1, 9)] for at in starts]
        end = next(n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops)))
        longest = max(len(stop) for stop in stops if text[:end].endswith(stop))
        pieces, stopped = stream(tokenizer, tokenizer.encode(text), stops)
        assert ("".join(pieces), stopped) == (text[: end - longest], True)


def test_only_what_may_begin_a_stop_is_held_back(tokenizer):
    tokens = tokenizer.encode("one two three two")
    pieces, stopped = stream(tokenizer, tokens, ["two four", ""])
    assert (pieces, stopped) == (["one", " ", "two three", " ", "two"], False)
