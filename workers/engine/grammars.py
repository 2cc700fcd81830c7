"""Compiles grammars for one vocabulary, each once."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from moeray.workers.checkpoints.bpe import spelled_bytes
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.guide import cause_of
from moeray.workers.errors import UserError

COMPILERS = 4
REMEMBERED = 16  # an agent sends the same tools with every request
_LIMITS = LLParserLimits(max_items_in_row=10_000, step_max_items=500_000, verbose_errors=False)
# llguidance follows `$ref` by recursion, at 6 KB a step, and an overflow would end the process.
_STACK_BYTES = 256 << 20
# Otherwise it looks ahead through all the text that is forced, for each token. A short pattern can
# force megabytes.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class Grammars:
    """Any thread may call it."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        spelling = _Spelling(vocabulary, vocab_size)
        self.spellings = spelling.tokens
        self._tokenizer = LLTokenizer(TokenizerWrapper(spelling), vocab_size)
        self._compilers = _deep_threads()
        self._compiled = lru_cache(REMEMBERED)(self._compile)

    def matcher(self, grammar: str) -> LLMatcher:
        """Raises UserError if the grammar cannot be enforced."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = self._compilers.submit(self._started, _NO_FORCING + grammar).result()
        if matcher.is_error():
            raise UserError(f"This schema cannot be enforced ({cause_of(matcher)}). Simplify it.")
        return matcher

    def _started(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now, and the first mask is the dearest
        return matcher


def _deep_threads() -> ThreadPoolExecutor:
    executor, usual = ThreadPoolExecutor(COMPILERS, "grammars"), threading.stack_size(_STACK_BYTES)
    try:
        all_started = threading.Barrier(COMPILERS)
        for _ in range(COMPILERS):
            executor.submit(all_started.wait)
    finally:
        threading.stack_size(usual)
    return executor


class _Spelling:
    """The vocabulary as llguidance takes it. A grammar's text never becomes an added token."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        description = json.loads(vocabulary.tokenizer_json)
        added = {token["id"]: token["content"] for token in description["added_tokens"]}
        description.update(added_tokens=[], normalizer=None, truncation=None, padding=None)
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        self.tokens = [
            added[i].encode() if i in added else spelled_bytes(self._backend.id_to_token(i) or "")
            for i in range(vocab_size)
        ]
        self.special_token_ids = list(added)
        self.eos_token_id = min(vocabulary.stop_ids or added, default=0)

    def __call__(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids
