"""One stream's tokens to text, cut at its stop strings."""

import codecs
from collections.abc import Sequence

from moeray.cluster.text.tokenizer import Tokenizer


class Detokenizer:
    """The text depends only on the stream's bytes, not on how tokens divide them.

    It ends before the stop string that is complete first. Control tokens add nothing to it.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = [text for text in stop if text]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int) -> str:
        """The text that no later token can change."""
        if token in self._tokenizer.control_ids:
            return ""
        return self._release(self._decoder.decode(self._tokenizer.token_bytes(token)))

    def finish(self) -> str:
        """What was held back, once no token follows."""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        text, self._held = self._held + new, ""
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            self.stopped = True
            return text[: min(hits)[1]]
        safe = next(
            (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)),
            len(text),
        )
        self._held = text[safe:]
        return text[:safe]
