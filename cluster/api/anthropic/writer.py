"""A reply as a message, or as the events that build one."""

import json
from collections.abc import Iterator, Sequence

from moeray.cluster.api.anthropic.request import MessagesRequest
from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.generation.choice import Piece
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.generation.writer import Writer, joined
from moeray.cluster.fields import Json
from moeray.cluster.text import Answer, Call, Part, Thought

SIGNATURE = "unsigned"  # some clients do not send back a thought that has none


class MessageWriter(Writer):
    def __init__(self, generation: Generation, body: MessagesRequest, model: ServedModel) -> None:
        super().__init__(generation, body, model)
        self._started = False
        self._index = -1
        self._open: type[Part] | None = None

    def whole(self, pieces: Sequence[Piece]) -> Json:
        content = {"content": list(map(_block, joined(pieces)))}
        return self._message() | content | self._outcome() | self._timings()

    def write(self, piece: Piece) -> Iterator[Json]:
        yield from self._start()
        for part in piece.parts:
            if type(part) is not self._open:
                yield from self._close_block()
                self._index, self._open = self._index + 1, type(part)
                yield self._of_block("start", content_block=_empty_block(part))
            yield self._of_block("delta", delta=_delta(part))
            if isinstance(part, Call):
                yield from self._close_block()

    def heartbeat(self) -> Iterator[Json]:
        yield from self._start()
        yield {"type": "ping"} | self._progress()

    def end(self) -> Iterator[Json]:
        yield from self._close_block()
        last = {"type": "message_delta", "delta": self._outcome(), "usage": self._usage()}
        yield last | self._timings()
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Json:
        return error.for_anthropic()

    def _start(self) -> Iterator[Json]:
        """As late as can be: some clients read the prompt's usage only here."""
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message()}

    def _close_block(self) -> Iterator[Json]:
        if self._open is Thought:
            yield self._of_block("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        if self._open:
            self._open = None
            yield self._of_block("stop")

    def _of_block(self, verb: str, **fields: Json) -> Json:
        return {"type": f"content_block_{verb}", "index": self._index, **fields}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _outcome(self) -> Json:
        [choice] = self.generation.choices
        if choice.tally.finish == "length":
            reason = "max_tokens"
        elif choice.reader.calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if choice.reader.stop_string else "end_turn"
        sequence = choice.reader.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Clients add up the three kinds of input."""
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.thought},
        }


def _block(part: Part) -> Json:
    if isinstance(part, Call):
        arguments = json.loads(part.arguments)
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
    if isinstance(part, Answer):
        return {"type": "text", "text": part.text}
    return {"type": "thinking", "thinking": part.text, "signature": part.text and SIGNATURE}


def _empty_block(part: Part) -> Json:
    return _block(Call(part.name, "{}", part.id) if isinstance(part, Call) else type(part)(""))


def _delta(part: Part) -> Json:
    if isinstance(part, Call):
        return {"type": "input_json_delta", "partial_json": part.arguments}
    if isinstance(part, Answer):
        return {"type": "text_delta", "text": part.text}
    return {"type": "thinking_delta", "thinking": part.text}
