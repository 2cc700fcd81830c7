"""The envelope that chat and text completions share: `choices` and `usage`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

from moeray.cluster.api.generation.choice import Piece
from moeray.cluster.api.generation.encoding import LongList
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.generation.writer import Writer
from moeray.cluster.api.openai.requests import ChoicesRequest
from moeray.cluster.fields import Json
from moeray.cluster.text import Tokenizer


class ChoicesWriter(Writer):
    epilogue = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str
    silence: Json  # the content of a chunk that adds nothing

    def __init__(self, generation: Generation, body: ChoicesRequest, model: ServedModel) -> None:
        super().__init__(generation, body, model)
        self._tokenizer = model.tokenizer
        self._spell = cache(partial(spell, model.tokenizer, as_id=body.return_tokens_as_token_ids))
        self._options, self._always_timed = body.stream_options, body.timings_per_token
        self._head = {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self._model,
        }

    def whole(self, pieces: Sequence[Piece]) -> Json:
        replies: list[list[Piece]] = [[] for _ in self.generation.choices]
        for piece in pieces:
            replies[piece.choice].append(piece)
        choices = LongList(self._entry(reply[-1], self._whole(reply)) for reply in replies)
        return self._head | {"choices": choices, "usage": self._usage()} | self._timings()

    def write(self, piece: Piece) -> Iterator[Json]:
        content = self._delta(piece)
        if piece.finish or content != self.silence:
            chunk = self._chunk(self._entry(piece, content))
            yield chunk | self._timings() if piece.finish or self._always_timed else chunk

    def heartbeat(self) -> Iterable[Json]:
        """It has a choice, since many clients read the first without looking."""
        index = next(choice.index for choice in self.generation.choices if not choice.tally.finish)
        entry = {"index": index, **self.silence, "finish_reason": None}
        return [self._chunk(entry) | self._progress()]

    def end(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()} | self._timings()

    def _whole(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def _delta(self, piece: Piece) -> Json:
        raise NotImplementedError

    def _entry(self, last: Piece, content: Json) -> Json:
        called = last.finish == "stop" and self.generation.choices[last.choice].reader.calls
        finish = "tool_calls" if called else last.finish
        return {"index": last.choice, **content, "finish_reason": finish}

    def _chunk(self, entry: Json) -> Json:
        chunk = {**self._head, "choices": [entry]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.thought},
        }


def spell(tokenizer: Tokenizer, token: int, as_id: bool = False) -> str:
    """No two tokens are spelled alike, since spellings serve as keys."""
    data = tokenizer.token_bytes(token)
    if as_id or not data:
        return f"token_id:{token}"
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
