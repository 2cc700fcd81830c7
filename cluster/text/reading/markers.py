"""A dialect's markers, in the text that a `Detokenizer` with their stand-ins gives."""

import re
from collections.abc import Mapping

from moeray.cluster.text.dialects import FIELD
from moeray.cluster.text.tokenizer import Tokenizer

FIELD_PATTERNS = {
    "name": r'\s*(?P<name>[^\s<>"\x27`{\ud800-\udfff]{1,256})\s*',
    "index": r"\d+\s*",
    "arguments": r"(?P<arguments>.*)",
    "key": r"(?P<key>[^\n<]*?)",
    "string": r"(?P<string>true|false)",
    "value": r"(?P<value>.*?)",
}


class Markers:
    """A control token's stand-in is a lone surrogate, which no bytes decode to.

    So a model that spells a marker out, as when it quotes a file, does not make a call.
    """

    def __init__(self, tokenizer: Tokenizer, taken: Mapping[int, str] | None = None) -> None:
        self.stand_ins = dict(taken or {})
        self._tokenizer = tokenizer
        self._spellings = {ord(s): tokenizer.decode([token]) for token, s in self.stand_ins.items()}

    def mark(self, text: str) -> str:
        return "".join(
            piece if isinstance(piece, str) else self._text_of(piece)
            for piece in self._tokenizer.split(text)
        )

    def spell_out(self, marked: str) -> str:
        return marked.translate(self._spellings)

    def pattern(self, form: str) -> str:
        """Quotes and white space may vary, except beside a value, which would hold them."""
        pattern = ""
        for at, piece in enumerate(FIELD.split(form)):
            if at % 2 == 0:
                words = re.split(r"\s+", self.mark(piece.replace("><", "> <")))
                pattern += r"\s*".join(map(re.escape, words))
            else:
                pattern += FIELD_PATTERNS[piece]
        value, flag = FIELD_PATTERNS["value"], rf'\s*string="{FIELD_PATTERNS["string"]}"'
        pattern = pattern.replace(flag, f"(?:{flag})?")
        pattern = re.sub(r'(?<!<>)"', "[\"']?", pattern)  # but for the one that a name cannot hold
        return pattern.replace(rf"\s*{value}\s*", rf"\n?{value}\n?")

    def _text_of(self, token: int) -> str:
        spelling = self._tokenizer.decode([token])
        if token not in self._tokenizer.control_ids:
            return spelling
        stand_in = self.stand_ins.setdefault(token, chr(0xD800 + len(self.stand_ins)))
        self._spellings[ord(stand_in)] = spelling
        return stand_in
