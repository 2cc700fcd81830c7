"""Pieces as a chat's or a text completion's `choices` entry, whole or streamed."""

from collections.abc import Sequence
from typing import Any

from moeray.cluster.api.generation import Piece
from moeray.cluster.text import Tokenizer

Json = dict[str, Any]


class Choices:
    """One for each reply."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, tokenizer: Tokenizer, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids

    def opening(self) -> list[Json]:
        return []

    def chunk(self, piece: Piece) -> Json:
        return self.whole([piece])

    def whole(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def _choice(self, pieces: Sequence[Piece], **content: Any) -> Json:
        logprobs = None if pieces[0].logprob is None else self._logprobs(pieces)
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": pieces[-1].finish}

    def _spell(self, token: int) -> str:
        """No two tokens are spelled alike, since spellings serve as keys."""
        data = self._tokenizer.token_bytes(token)
        if self._tokens_as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatChoices(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}]

    def chunk(self, piece: Piece) -> Json:
        return self._choice([piece], delta={"content": piece.text})

    def whole(self, pieces: Sequence[Piece]) -> Json:
        text = "".join(piece.text for piece in pieces)
        return self._choice(pieces, message={"role": "assistant", "content": text, "refusal": None})

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        content = [
            self._entry(piece.token, piece.logprob)
            | {"top_logprobs": [self._entry(*other) for other in piece.top_logprobs]}
            for piece in pieces
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": self._spell(token), "logprob": logprob, "bytes": list(data)}


class TextChoices(Choices):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _characters = 0  # begun by the tokens so far

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return self._choice(pieces, text="".join(piece.text for piece in pieces))

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        return {
            "tokens": [self._spell(piece.token) for piece in pieces],
            "token_logprobs": [piece.logprob for piece in pieces],
            "top_logprobs": [self._alternatives(piece) for piece in pieces],
            "text_offset": [self._advance(piece.token) for piece in pieces],
        }

    def _alternatives(self, piece: Piece) -> Json:
        """As at OpenAI, the chosen token is always among them."""
        pairs = [*piece.top_logprobs, (piece.token, piece.logprob)]
        return {self._spell(token): logprob for token, logprob in pairs}

    def _advance(self, token: int) -> int:
        offset = self._characters
        if token not in self._tokenizer.control_ids:
            self._characters += sum(b & 0xC0 != 0x80 for b in self._tokenizer.token_bytes(token))
        return offset
