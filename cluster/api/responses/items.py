"""Responses' input items, as turns."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator

from moeray.cluster.api.fields import Fields, Text, text_of
from moeray.cluster.api.openai.chat_request import Content
from moeray.cluster.api.responses.tools import INPUT, full_name
from moeray.cluster.api.spacing import replayed
from moeray.cluster.text import Turn

# Some clients send back only a thought's `encrypted_content`. Ours is this, then the plain text.
PLAIN = "plain:"


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def turn(self) -> Turn:
        return Turn("system" if self.role == "developer" else self.role, text_of(self.content))


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""
    encrypted_content: str = ""

    def turn(self) -> Turn:
        hidden = self.encrypted_content
        ours = hidden.removeprefix(PLAIN) if hidden.startswith(PLAIN) else ""
        return Turn("assistant", thought=text_of(self.content) or ours or text_of(self.summary))


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def turn(self) -> Turn:
        given = self.arguments if self.type == "function_call" else {INPUT: self.input}
        call = replayed(full_name(self.name, self.namespace), given, self.call_id)
        return Turn("assistant", calls=[call])


class OutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text = ""

    def turn(self) -> Turn:
        return Turn("tool", text_of(self.output), call_id=self.call_id)


class HostedItem(Fields):
    # Left by OpenAI's own servers, earlier in a conversation.
    type: Literal["web_search_call", "file_search_call", "tool_search_call", "tool_search_output"]

    def turn(self) -> Turn:
        return Turn("assistant")


def _typed(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference":
        raise ValueError("Nothing is stored here. Send the item itself, as with store: false")
    return item if item.get("type") else item | {"type": "message"}


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | HostedItem,
    Discriminator("type"),
    BeforeValidator(_typed),
]
