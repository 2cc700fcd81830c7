"""Byte-level BPE tokenizers, for checkpoints that have no tokenizer.json."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from gguf.vocab import bytes_to_unicode
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

BYTE_CHARACTERS = bytes_to_unicode()  # the character that stands for each byte in a vocabulary

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{signs}|{_SPACES}"


def _by_cases(less: str, after_signs: str) -> str:
    """`less` narrows the letters."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{less}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{less}]"
    return (
        rf"{_LEAD}{upper}*{lower}+{_CONTRACTION}?|{_LEAD}{upper}+{lower}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+{after_signs}*|{_SPACES}"
    )


@dataclass(frozen=True)
class Split:
    """What a published tokenizer does, of which a GGUF file holds only a name."""

    patterns: tuple[str, ...]  # which cut text into words, one after another
    whole_words: bool = False  # a word that is a token stays whole, whatever the merges make
    composes: bool = False  # text is first put in Unicode's form C
    adds_bos: bool = False  # unless the file says otherwise
    stops: tuple[str, ...] = ()  # those of generation_config.json, which files may not name


_LLAMA = Split(
    (_by_words(r"\p{N}{1,3}"),),
    whole_words=True,
    adds_bos=True,
    stops=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
)
_GLM = Split(
    _LLAMA.patterns, whole_words=True, stops=("<|endoftext|>", "<|user|>", "<|observation|>")
)
_QWEN = Split((_by_words(r"\p{N}"),), composes=True, stops=("<|endoftext|>",))
_DEEPSEEK = Split((
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
))  # fmt: skip
_O200K = (_by_cases("", r"[\r\n/]"),)
_DIGITS_APART = Split((r"\p{N}", _GPT2))
SPLITS = {  # by `tokenizer.ggml.pre`
    "deepseek-llm": Split((
        r"[\r\n]",
        # Cased letters, less the ranges that DeepSeek's own list leaves out.
        r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d"
        r"\ua790-\ua7ff\uab30-\uab6f\x{10570}-\x{105bc}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"(?<!\s)\s+$",  # looking behind keeps a long run of spaces from taking quadratic time
        r"[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}",
    )),
    "deepseek-r1-qwen": _QWEN,
    "deepseek-v3": _DEEPSEEK,
    "glm4": _GLM,
    "glm5": _GLM,
    "gpt-2": Split((_GPT2,)),
    "gpt-4o": Split(_O200K, whole_words=True, stops=("<|endoftext|>",)),
    "joyai-llm": _DEEPSEEK,
    "kimi-k2": Split((r"\p{Han}+|" + _by_cases(r"&&[^\p{Han}]", r"[\r\n]"),), whole_words=True),
    "llama-bpe": _LLAMA,
    "llama-v3": _LLAMA,
    "llama3": _LLAMA,
    "minimax-m2": Split(_O200K, composes=True, stops=("[e~[",)),
    "qwen2": _QWEN,
    "qwen35": replace(_QWEN, patterns=(_by_words(r"\p{N}", r"\p{L}\p{M}"),)),
    "refact": _DIGITS_APART,
    # The converter's name for Llama 3's, where tokenizer.json adds no BOS.
    "smaug-bpe": replace(_LLAMA, adds_bos=False),
    "smollm": _DIGITS_APART,
}  # fmt: skip
_CHARACTER_BYTES = {character: byte for byte, character in BYTE_CHARACTERS.items()}


def spelled_bytes(spelling: str) -> bytes:
    """A token's bytes, from the characters that stand for them in a vocabulary."""
    try:
        return bytes(_CHARACTER_BYTES[character] for character in spelling)
    except KeyError:
        return spelling.encode()


def build_tokenizer(
    ids: dict[str, int], merges: list[tuple[str, str]] | None, added: Mapping[str, bool], split: str
) -> str:
    """The text of a tokenizer.json.

    `added` maps the tokens in `ids` that match whole to whether they are special. Without
    `merges`, ids are ranks, as in tiktoken.
    """
    if merges is None:
        merges = list(_merges_by_rank({t: rank for t, rank in ids.items() if t not in added}))
    rules = SPLITS[split]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rules.whole_words))
    if rules.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(text, special=special, normalized=False) for text, special in added.items()]
    )
    return tokenizer.to_str()


def _merges_by_rank(ranks: dict[str, int]) -> Iterable[tuple[str, str]]:
    """tiktoken joins any two neighbours that make a token, the lowest rank first."""
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            if token[:cut] in ranks and token[cut:] in ranks:
                yield token[:cut], token[cut:]
