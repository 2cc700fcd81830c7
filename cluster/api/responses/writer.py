"""A reply as a response, or as the events that build one."""

import itertools
import json
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.generation.choice import Piece
from moeray.cluster.api.generation.generation import Generation
from moeray.cluster.api.generation.prompts import ServedModel
from moeray.cluster.api.generation.writer import Writer, joined
from moeray.cluster.api.openai.tools import custom_input
from moeray.cluster.api.responses.items import PLAIN
from moeray.cluster.api.responses.request import ResponsesRequest
from moeray.cluster.api.responses.tools import CALL_FIELDS, SEARCH
from moeray.cluster.fields import NO_LIMIT, Json
from moeray.cluster.text import Answer, Call, Part, Thought

ECHOED = {
    *("instructions", "metadata", "parallel_tool_calls"),
    *("temperature", "tool_choice", "tools", "top_p"),
}
TEXT_TYPES = {Answer: "output_text", Thought: "reasoning_text"}


class ResponseWriter(Writer):
    def __init__(self, generation: Generation, body: ResponsesRequest, model: ServedModel) -> None:
        super().__init__(generation, body, model)
        self._head = body.model_dump(include=ECHOED) | {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "store": False,
            "max_output_tokens": None if body.max_tokens == NO_LIMIT else body.max_tokens,
            "reasoning": {"effort": body.reasoning.effort},
        }
        self._tools = body.history.offered
        self._seals_thoughts = "reasoning.encrypted_content" in body.include
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are done
        self._open: type[Answer | Thought] | None = None
        self._texts: list[str] = []  # of the open item

    def whole(self, pieces: Sequence[Piece]) -> Json:
        events = itertools.chain(*map(self._add, joined(pieces)), self.end())
        return deque(events, maxlen=1)[0]["response"]

    def begin(self) -> Iterable[Json]:
        return [self._snapshot("created", "in_progress"), self._snapshot("in_progress")]

    def write(self, piece: Piece) -> Iterator[Json]:
        for part in piece.parts:
            yield from self._add(part)

    def heartbeat(self) -> Iterable[Json]:
        return [self._snapshot("in_progress") | self._progress()]

    def end(self) -> Iterator[Json]:
        cut_short = self.generation.choices[0].tally.finish == "length"
        status = "incomplete" if cut_short else "completed"
        yield from self._close_text(status)
        details = {"reason": "max_output_tokens"} if cut_short else None
        yield self._snapshot(
            status, incomplete_details=details, usage=self._usage(), **self._timings()
        )

    def fail(self, error: ApiError) -> Json:
        return self._snapshot("failed", error={"code": "server_error", "message": str(error)})

    def _add(self, part: Part) -> Iterator[Json]:
        if type(part) is not self._open:
            yield from self._close_text("completed")
        if isinstance(part, Call):
            yield from self._call(part)
            return
        if self._open is None:
            self._open = type(part)
            yield self._of_item("added", self._text_item([], "in_progress"))
            yield self._of_text("content_part.added", part=self._content(""))
        self._texts.append(part.text)
        yield self._of_text(f"{TEXT_TYPES[self._open]}.delta", delta=part.text, logprobs=[])

    def _close_text(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        content = self._content(text := "".join(self._texts))
        yield self._of_text(f"{TEXT_TYPES[self._open]}.done", text=text, logprobs=[])
        yield self._of_text("content_part.done", part=content)
        item = self._text_item([content], status)
        if self._open is Thought and self._seals_thoughts:
            item["encrypted_content"] = PLAIN + text
        yield self._finished(item)
        self._open, self._texts = None, []

    def _call(self, call: Call) -> Iterator[Json]:
        known = self._tools.get(call.name)
        if known and known.kind in CALL_FIELDS:
            yield from self._typed_call(call, known.kind)
            return
        if known and known.kind == "custom":
            kind, field, text = "custom_tool_call", "input", custom_input(call)
        else:
            kind, field, text = "function_call", "arguments", call.arguments
        item = {"id": self._item_id("fc"), "type": kind, "call_id": call.id, "name": call.name}
        if known and known.namespace:
            item |= {"name": known.name, "namespace": known.namespace}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        yield self._of_item("added", item | {field: "", "status": "in_progress"})
        yield self._event(f"{kind}_{field}.delta", **place, delta=text)
        yield self._event(f"{kind}_{field}.done", **place, name=item["name"], **{field: text})
        yield self._finished(item | {field: text, "status": "completed"})

    def _typed_call(self, call: Call, kind: str) -> Iterator[Json]:
        field, fixed = CALL_FIELDS[kind]
        item = {"id": self._item_id("fc"), "type": f"{kind}_call", "call_id": call.id}
        whole: Json = item | {field: fixed | json.loads(call.arguments)}
        if kind == SEARCH:
            whole["execution"] = "client"
        yield self._of_item("added", whole | {"status": "in_progress"})
        yield self._finished(whole | {"status": "completed"})

    def _text_item(self, content: list[Json], status: str) -> Json:
        own: Json = {"type": "message", "role": "assistant"}
        own = {"type": "reasoning", "summary": []} if self._open is Thought else own
        return {"id": self._text_id(), **own, "content": content, "status": status}

    def _content(self, text: str) -> Json:
        if self._open is Thought:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _text_id(self) -> str:
        return self._item_id("rs" if self._open is Thought else "msg")

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self.generation.id}_{len(self._output)}"

    def _finished(self, item: Json) -> Json:
        event = self._of_item("done", item)
        self._output.append(item)
        return event

    def _of_item(self, verb: str, item: Json) -> Json:
        return self._event(f"output_item.{verb}", output_index=len(self._output), item=item)

    def _of_text(self, name: str, **fields: Any) -> Json:
        place = {"item_id": self._text_id(), "output_index": len(self._output), "content_index": 0}
        return self._event(name, **place, **fields)

    def _snapshot(self, name: str, status: str | None = None, **fields: Any) -> Json:
        response = self._head | dict.fromkeys(["error", "incomplete_details", "usage"])
        response |= {"status": status or name, "output": list(self._output), **fields}
        return self._event(name, response=response)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.thought},
            "total_tokens": usage.prompt + usage.completion,
        }
