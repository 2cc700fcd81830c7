"""A message's content, in any API's parts, as the text that the model reads."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.requests.foreign import note_once
from moeray.cluster.fields import Json, Many, OpenFields
from moeray.cluster.offload import checkpoint
from moeray.cluster.text import Turn
from moeray.cluster.text.arguments import dumps
from moeray.cluster.text.pictures import joined

TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
THOUGHTS = ("thinking", "reasoning")
SILENT = (*THOUGHTS, "redacted_thinking", "fallback", "mcp_tool_listing")
MEDIA = {
    **dict.fromkeys(["image", "image_url", "input_image", "computer_screenshot"], "images"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "sounds"),
    **dict.fromkeys(["video", "video_url", "input_video", "input_video_reference"], "videos"),
    **dict.fromkeys(["file", "input_file", "document", "container_upload"], "files"),
}
# Wherever a part or an item keeps text, in the order in which it is shown.
TEXT_KEYS = (
    *("title", "filename", "url", "source", "context", "name", "tool_name", "arguments", "code"),
    *("text", "refusal", "snippet", "content", "lines", "results", "tabs", "tool_references"),
    *("output", "outputs", "logs", "stdout", "stderr", "error", "error_code", "message"),
    "reason",
)
# Of the types whose text is in those keys. A tool's own JSON may have any other.
_READABLE = re.compile(
    r"refusal|browser_state|compaction|encrypted_content|tool_reference|\w+_result(_error)?"
)
_MEDIA_KEYS = {
    *("source", "data", "image_url", "audio_url", "video_url", "input_audio", "video_id"),
    *("image", "audio", "video", "file", "file_data", "file_id", "file_url"),
}
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{1024,}")
_TEXT_FILE = re.compile(r"data:(text/[\w.+-]+|application/(json|xml))(;[\w=-]+)*;base64,")
_CIPHERTEXT = re.compile(r"gAAAAA[\w=-]+")  # only OpenAI has the key


class NoImages(ApiError):
    """Whoever knows the model can say why it does not take this one."""


class Part(OpenFields):
    type: str = "text"
    text: str | None = None

    @property
    def whole(self) -> Json:
        return (
            {"type": self.type} | ({} if self.text is None else {"text": self.text}) | self.others
        )

    @property
    def is_known(self) -> bool:
        whole = self.whole
        is_file = self.type in MEDIA and (_is_media(whole) or whole.keys() & _MEDIA_KEYS)
        return bool(is_file or _READABLE.fullmatch(self.type))

    def shown(self) -> str | None:
        if self.type in TEXTS or self.type in SILENT:
            return self.text if self.type in TEXTS else None
        if self.is_known and (text := shown(self.whole)):
            return text
        note_once("Content of type %r is not known, and is shown as JSON.", self.type)
        return _BASE64.sub(left_out("binary data"), dumps(self.whole))


def as_parts(content: Any) -> Any:
    """Some clients put a tool's result there as it is, whatever JSON that is."""

    if isinstance(content, str):
        return content
    parts: list[Any] = []
    for are_parts, run in groupby(content if isinstance(content, list) else [content], _is_part):
        if are_parts:
            parts += run
        else:
            parts.append({"text": "\n".join(v if isinstance(v, str) else dumps(v) for v in run)})
    return parts


def _is_part(value: Any) -> bool:
    checkpoint()
    if not isinstance(value, dict):
        return False
    kind, text = value.get("type"), value.get("text")
    is_typed = isinstance(kind, str) and (kind in TEXTS or isinstance(text, str | None))
    return is_typed or (isinstance(text, str) and len(value) == 1)


Content = Annotated[str | Many[Part], BeforeValidator(as_parts)]


def text_of(content: str | Iterable[Part]) -> str:
    if isinstance(content, str):
        return content
    return joined(text for part in content if (text := part.shown()) is not None)


def thought_of(content: str | Iterable[Part]) -> str:
    parts = () if isinstance(content, str) else (p for p in content if p.type in THOUGHTS)
    return "\n".join(shown(part.others.get("thinking", part.text)) for part in parts)


def shown(node: Any) -> str:
    """All the text in it, with a note in place of what the model cannot read."""
    return joined(filter(None, _texts(node)))


def left_out(kind: str) -> str:
    return f"[Left out: this model cannot read {kind}.]"


def asks(turns: Sequence[Turn]) -> bool:
    """Whether the last is a question. Right after a result, it brings the tool's images."""
    return turns[-1].role == "user" and all(turn.role != "tool" for turn in turns[-2:])


def require_readable(content: str | Sequence[Part], path: str) -> None:
    """For the newest question. A note there would be answered as if the model had looked."""
    for at, part in enumerate(() if isinstance(content, str) else content):
        if part.type in TEXTS or part.type in SILENT:
            continue
        if _is_media(part.whole) or not shown(part.whole):
            kind, param = MEDIA.get(part.type, "parts of this type"), f"{path}.{at}.type"
            why = f"{param}: Leave this part out: {kind} are not supported here."
            raise (NoImages if kind == "images" else ApiError)(400, why, param=param)


def is_image(node: Json) -> bool:
    return MEDIA.get(str(node.get("type"))) == "images" and _is_media(node)


def _texts(node: Any) -> Iterator[str]:
    checkpoint()
    if isinstance(node, str):
        yield node
    elif isinstance(node, list):
        for item in node:
            yield from _texts(item)
    elif isinstance(node, dict):
        if _is_media(node):
            yield left_out(MEDIA[node["type"]])
            return
        for key in TEXT_KEYS:
            yield from _texts(node.get(key))
        yield _inline_text(node) or ""


def _is_media(node: Json) -> bool:
    """A file is none if it brings its text along."""
    kind, source = MEDIA.get(str(node.get("type"))), node.get("source")
    is_text = isinstance(source, dict) and source.get("type") in ("text", "content")
    has_form = node.keys() & _MEDIA_KEYS or node.keys() <= {"type", "detail", "url"}
    return bool(kind and has_form) and not is_text and _inline_text(node) is None


def _inline_text(node: Json) -> str | None:
    match node:
        case {"type": "text", "data": str(text)}:
            return text
        case {"type": "encrypted_content", "encrypted_content": str(text)}:  # Codex's tasks
            return left_out("encrypted text") if _CIPHERTEXT.fullmatch(text) else text
        case {"file_data": str(url)} | {"file": {"file_data": str(url)}}:
            if found := _TEXT_FILE.match(url):
                try:
                    return base64.b64decode(url[found.end() :]).decode("utf-8-sig")
                except ValueError:
                    return None
    return None
