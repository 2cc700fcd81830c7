"""A chat completion's choices."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from moeray.cluster.api.generation.choice import Piece
from moeray.cluster.api.generation.encoding import LongList
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.generation.writer import joined
from moeray.cluster.api.openai.chat_request import ChatRequest
from moeray.cluster.api.openai.tools import custom_input
from moeray.cluster.api.openai.writer import ChoicesWriter
from moeray.cluster.fields import Json
from moeray.cluster.text import Answer, Call, Part


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    silence = {"delta": {"content": ""}, "logprobs": None}

    def __init__(self, generation: Generation, body: ChatRequest, model: ServedModel) -> None:
        super().__init__(generation, body, model)
        self._calls_sent: Counter[int] = Counter()
        self._custom = {entry.custom.name for entry in body.tools if entry.custom}

    def begin(self) -> Iterator[Json]:
        delta = {"role": "assistant", "content": ""}
        for choice in self.generation.choices:
            entry = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self._chunk(entry)

    def _whole(self, pieces: Sequence[Piece]) -> Json:
        fields = _fields(joined(pieces), self._custom)
        nothing = None if "tool_calls" in fields else ""
        message = {"role": "assistant", "content": nothing, "refusal": None} | fields
        return {"message": message, "logprobs": self._logprobs(pieces)}

    def _delta(self, piece: Piece) -> Json:
        delta = _fields(piece.parts, self._custom) or {"content": ""}
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls_sent[piece.choice]
            self._calls_sent[piece.choice] += 1
        return {"delta": delta, "logprobs": self._logprobs([piece])}

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        rows = [
            (piece.token, piece.logprob, piece.top_logprobs)
            for piece in pieces
            if piece.token is not None and piece.logprob is not None
        ]
        content = LongList(
            self._scored(token, logprob) | {"top_logprobs": [self._scored(*o) for o in others]}
            for token, logprob, others in rows
        )
        return {"content": content, "refusal": None} if rows else None

    def _scored(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": self._spell(token), "logprob": logprob, "bytes": list(data)}


def _fields(parts: Iterable[Part], custom: Collection[str]) -> Json:
    fields: Json = {}
    for part in parts:
        if isinstance(part, Call):
            kind, own = "function", {"arguments": part.arguments}
            if part.name in custom:
                kind, own = "custom", {"input": custom_input(part)}
            call = {"id": part.id, "type": kind, kind: {"name": part.name, **own}}
            fields.setdefault("tool_calls", []).append(call)
        elif isinstance(part, Answer):
            fields["content"] = fields.get("content", "") + part.text
        else:  # clients are split between the two names
            thought = fields.get("reasoning", "") + part.text
            fields["reasoning"] = fields["reasoning_content"] = thought
    return fields
