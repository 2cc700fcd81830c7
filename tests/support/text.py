"""The small tokenizer and the chat template that every test model has."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BOS, EOS, TURN = MARKERS = ("<|bos|>", "<|eos|>", "<|turn|>")
TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = (
    "the quick brown fox jumps over a lazy dog while every expert waits for its token and "
    "user assistant system hello world model answer question number little garden river "
    "café naïve größe 你好 世界 こんにちは привет 🙂"
)


def make_tokenizer() -> Tokenizer:
    """The markers, every byte, then every beginning of every word."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    spellings = [word for word, _ in byte_level.pre_tokenize_str(f" {WORDS}")]
    merges = list(
        dict.fromkeys(
            (word[:end], word[end])
            for spelling in spellings
            for word in (spelling, spelling[1:])
            for end in range(1, len(word))
        )
    )
    tokens = [*MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(MARKERS))
    return tokenizer


def save_tokenizer(folder: Path) -> None:
    make_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
