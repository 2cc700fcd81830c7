"""The small tokenizer and the chat template that every test model has."""

import json
import random
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moeray.workers.checkpoints.bpe import BYTE_CHARACTERS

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


_PIECES = (
    *WORDS.split(),
    *("The", "HTTPServer", "don't", "I'LL", "we've", "x_1", "==", "...", "//", "(", ")", "{", '"'),
    *(
        "7",
        "42",
        "2026",
        "3.14159",
        "٣٤",
        "½",
        "我想在apple工作",
        "、",
        "カタカナ",
        "한국어",
        "Ελλάδα",
    ),
    *("e\u0301", "\u00a0", "\u200d", "\u3000", "🦙", "👩🏽‍💻", "\x00", "\x7f"),
    *(" ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n"),
)


def awkward_texts(count: int, seed: int = 0) -> list[str]:
    """Mixtures of scripts, digits and white space, on which tokenizers tend to differ."""
    rng = random.Random(seed)
    return ["".join(rng.choices(_PIECES, k=rng.randrange(1, 30))) for _ in range(count)]


def byte_pair_keys(texts):
    """GGUF's keys for a vocabulary of each pair of bytes in the texts, so nearly any cut shows."""
    spellings = [text.encode().decode("latin-1").translate(BYTE_CHARACTERS) for text in texts]
    pairs = sorted({pair for spelling in spellings for pair in pairwise(spelling)})
    random.Random(0).shuffle(pairs)
    tokens = [*MARKERS, *BYTE_CHARACTERS.values(), *map("".join, pairs)]
    return {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in MARKERS else 1 for token in tokens],
        "tokenizer.ggml.merges": list(map(" ".join, pairs)),
    }


CONVERSATIONS = [
    [{"role": "user", "content": "Is 3 < 4?"}],
    [
        {"role": "system", "content": "Answer in 中文.\n"},
        {"role": "user", "content": "  Hello 🙂 <"},
        {"role": "assistant", "content": "<think>a greeting</think>你好"},
        {"role": "user", "content": ""},
    ],
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Température & <wind>",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]
