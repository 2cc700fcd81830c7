"""One stream's tokens to text."""

import codecs
from collections.abc import Mapping

from moeray.cluster.text.tokenizer import Tokenizer


class Detokenizer:
    """The text depends only on the stream's bytes, not on how tokens divide them.

    A control token adds nothing to it, unless it has a stand-in or they are all kept.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stand_ins: Mapping[int, str] | None = None,
        keep_control: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._stand_ins = stand_ins or {}
        self._keep_control = keep_control
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The characters that are now whole."""
        if token in self._stand_ins:  # a spent budget may end a thought within a character
            return self.finish() + self._stand_ins[token]
        if token in self._tokenizer.control_ids:
            return self._tokenizer.decode([token]) if self._keep_control else ""
        return self._decoder.decode(self._tokenizer.token_bytes(token))

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
