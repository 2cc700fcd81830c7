"""One reply's tokens to its parts."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

from moeray.cluster.text.parts import Answer, Call, Part
from moeray.cluster.text.reading.detokenizer import Detokenizer
from moeray.cluster.text.reading.markers import Markers
from moeray.cluster.text.reading.stops import Stops
from moeray.cluster.text.reply_form import Parser
from moeray.cluster.text.tokenizer import Tokenizer


class Reader:
    """Stop strings end an answer. They mean nothing in a thought or in a call.

    But one that holds a marker, such as a control token, is no prose, and ends the reply anywhere.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        parser: Parser | None = None,
        stand_ins: Mapping[int, str] | None = None,
        parallel: bool = True,
        *,
        keep_control: bool = False,
        keep_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """`keep_control` and `keep_stop` say whether those are part of the text.

        No stop string counts in the first `min_tokens` tokens.
        """
        self._owed = min_tokens
        self.calls = 0
        self.thought_tokens = 0
        markers = Markers(tokenizer, stand_ins)
        self._marked = {markers.mark(text): text for text in stop if tokenizer.has_marker(text)}
        self._marked_stops = Stops([*self._marked], keep_stop)
        self._stops = Stops(stop, keep_stop)
        self._own = {  # the stand-ins that only those stops need
            ord(stand_in): markers.spell_out(stand_in)
            for token, stand_in in markers.stand_ins.items()
            if token not in (stand_ins or {})
        }
        self._text = Detokenizer(tokenizer, markers.stand_ins, keep_control)
        self._keep_control, self._keep_stop = keep_control, keep_stop
        self._parser = parser
        self._parallel = parallel
        self._finished = False

    @property
    def stop_string(self) -> str | None:
        return self._stops.met or self._marked.get(self._marked_stops.met or "")

    @property
    def stopped(self) -> bool:
        """Whether the reply is over, whatever tokens follow."""
        return bool(self._marked_stops.met) or self._full

    @property
    def _full(self) -> bool:
        return bool(self._stops.met or (self.calls and not self._parallel))

    def push(self, token: int) -> list[Part]:
        """The parts that no later token can change."""
        if self._finished:
            return []
        self._stops.armed = self._marked_stops.armed = self._owed <= 0
        self._owed -= 1
        was_thinking = bool(self._parser and self._parser.thinking)
        parts = self._parse(self._marked_stops.push(self._text.push(token)))
        self.thought_tokens += was_thinking or bool(self._parser and self._parser.thinking)
        return parts + self.finish(cut_short=False) if self._marked_stops.met else parts

    def finish(self, cut_short: bool) -> list[Part]:
        """What was held back, once no token follows."""
        if self._finished:
            return []
        self._finished = True
        rest = self._marked_stops.push(self._text.finish()) + self._marked_stops.flush()
        parts = self._parse(rest)
        if self._parser:
            parts += self._admit(self._parser.finish(cut_short))
        return parts + self._flush()

    def _parse(self, text: str) -> list[Part]:
        if self._own:
            shown = self._keep_control or (self._keep_stop and self._marked_stops.met)
            text = text.translate(self._own if shown else dict.fromkeys(self._own))
        return self._admit(self._parser.push(text) if self._parser else [Answer(text)])

    def _admit(self, parts: Sequence[Part]) -> list[Part]:
        admitted: list[Part] = []
        for part in parts:
            if self._full:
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
