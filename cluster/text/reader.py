"""One reply's tokens to its parts."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

from moeray.cluster.text.detokenizer import Detokenizer
from moeray.cluster.text.parser import ReplyParser
from moeray.cluster.text.parts import Answer, Call, Part
from moeray.cluster.text.stops import Stops
from moeray.cluster.text.tokenizer import Tokenizer


class Reader:
    """Stop strings end an answer. They mean nothing in a thought or in a call."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        parser: ReplyParser | None = None,
        stand_ins: Mapping[int, str] | None = None,
        parallel: bool = True,
    ) -> None:
        self.calls = 0
        self.thought_tokens = 0
        self._text = Detokenizer(tokenizer, stand_ins)
        self._stops = Stops(stop)
        self._parser = parser
        self._parallel = parallel

    @property
    def stop_string(self) -> str | None:
        return self._stops.met

    @property
    def stopped(self) -> bool:
        """Whether the reply is over, whatever tokens follow."""
        return bool(self._stops.met or (self.calls and not self._parallel))

    def push(self, token: int) -> list[Part]:
        """The parts that no later token can change."""
        text = self._text.push(token)
        if self._parser is None:
            return self._admit([Answer(text)])
        was_thinking = self._parser.thinking
        parts = self._parser.push(text)
        self.thought_tokens += was_thinking or self._parser.thinking
        return self._admit(parts)

    def finish(self, cut_short: bool) -> list[Part]:
        """What was held back, once no token follows."""
        text, parser = self._text.finish(), self._parser
        parts = [*parser.push(text), *parser.finish(cut_short)] if parser else [Answer(text)]
        return self._admit(parts) + self._flush()

    def _admit(self, parts: Sequence[Part]) -> list[Part]:
        admitted: list[Part] = []
        for part in parts:
            if self.stopped:
                break
            if isinstance(part, Call):
                self.calls += 1
                admitted += [*self._flush(), replace(part, id=f"call_{secrets.token_hex(12)}")]
            elif not isinstance(part, Answer):
                admitted.append(part)
            elif text := self._stops.push(part.text):
                admitted.append(Answer(text))
        return admitted

    def _flush(self) -> list[Part]:
        return [Answer(text)] if (text := self._stops.flush()) else []
