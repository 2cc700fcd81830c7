"""Responses' input items, as turns."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, model_validator

from moeray.cluster.api.openai.tools import INPUT
from moeray.cluster.api.requests.client_tools import CLIENT_TOOLS
from moeray.cluster.api.requests.constraints import Format
from moeray.cluster.api.requests.content import Content, left_out, shown, text_of
from moeray.cluster.api.requests.foreign import note_once
from moeray.cluster.api.requests.shared import Reasoning
from moeray.cluster.api.requests.spacing import replayed
from moeray.cluster.api.responses.tools import CALL_FIELDS, AnyTool, full_name
from moeray.cluster.fields import Document, Fields, Json, Many, OpenFields, Tools
from moeray.cluster.text import Turn

# Some clients send back only a thought's `encrypted_content`. Ours is this, then the plain text.
PLAIN = "plain:"
_ENVELOPE = ("id", "status", "execution", "caller", "pending_safety_checks", "fingerprint")


class MessageItem(Fields):
    type: Literal["message", "agent_message"] = "message"  # the second is from another agent
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""

    def turn(self) -> Turn:
        return Turn("system" if self.role == "developer" else self.role, text_of(self.content))


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""
    encrypted_content: str = ""

    def turn(self) -> Turn:
        hidden = self.encrypted_content
        ours = hidden.removeprefix(PLAIN) if hidden.startswith(PLAIN) else ""
        return Turn("assistant", thought=text_of(self.content) or ours or text_of(self.summary))


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str | Document = ""
    input: str = ""

    def turn(self) -> Turn:
        given = self.arguments if self.type == "function_call" else {INPUT: self.input}
        call = replayed(full_name(self.name, self.namespace), given, self.call_id)
        return Turn("assistant", calls=[call])


class OutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: Content = ""

    def turn(self) -> Turn:
        name = None if self.call_id else self.name
        return Turn("tool", text_of(self.output), call_id=self.call_id, name=name)


class ToolsItem(Fields):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: Tools[AnyTool] = []


class Reference(Fields):
    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.name or self.type, self.namespace)


class ToolEntry(Fields):
    definition: AnyTool | None = None
    reference: Reference | None = None


class ToolUpdate(Fields):
    replace: Tools[ToolEntry] | None = None
    add: Tools[ToolEntry] = []
    remove: Many[Reference] = []


class TextOptions(Fields):
    format: Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class UpdateItem(Fields):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tools: ToolUpdate = ToolUpdate()


class OtherItem(OpenFields):
    """The call or result of a tool that is named by its type, or a note from OpenAI's servers."""

    type: str
    call_id: str | None = None

    @model_validator(mode="after")
    def _stands_alone(self) -> "OtherItem":
        if self.type == "item_reference":
            raise ValueError("Nothing is stored here. Send the item itself, as with store: false")
        return self

    def turns(self) -> list[Turn]:
        fields = {key: value for key, value in self.others.items() if key not in _ENVELOPE}
        if turn := self._turn(fields):
            return [turn]
        given = fields.pop("arguments", None) or fields.pop("action", None) or {}
        name, id = fields.pop("name", self.type.removesuffix("_call")), str(self.others.get("id"))
        if not (given or shown(fields)):
            note_once("Items of type %r have no text, and are left out.", self.type)
            return []
        # A hosted call holds its result. As a user's text, that would end the model's turn.
        call = replayed(str(name), given if isinstance(given, str | dict) else {}, id)
        return [Turn("assistant", calls=[call]), Turn("tool", shown(fields), call_id=id)]

    def _turn(self, fields: Json) -> Turn | None:
        match self.type, fields:
            case "compaction" | "compaction_summary", _:
                return Turn("user", left_out("the encrypted summary of what came before"))
            case _, {"current_time": str(time)} | {"deadline": str(time)}:
                return Turn("system", f"{self.type.removesuffix('_reminder')}: {time}")
            case _ if self.type.endswith("_output"):
                text = _result(fields.get("output", fields.get("result")), self.others)
                id = self.call_id or self.others.get("id")
                return Turn("tool", text, call_id=id if isinstance(id, str) else None)
            case _ if self.call_id:
                name = self.type.removesuffix("_call")
                call = replayed(name, _arguments(name, fields), self.call_id)
                return Turn("assistant", calls=[call])
        return None


def _arguments(name: str, item: Json) -> Json:
    """As the model wrote them: clients add nulls, and put the keys in an order of their own."""
    place, fixed = CALL_FIELDS.get(name, ("", {}))
    given = inner if isinstance(inner := item.get(place), dict) else item
    usual = dict.fromkeys(CLIENT_TOOLS[name][1]["properties"] if name in CLIENT_TOOLS else ())
    return {k: v for k, v in (usual | given).items() if v not in (None, fixed.get(k))}


def _result(output: Any, item: Json) -> str:
    lines = []
    for piece in output if isinstance(output, list) else [output]:
        lines.append(shown(piece))
        match piece:
            case {"outcome": {"type": "timeout"}}:
                lines.append("[The command timed out.]")
            case {"outcome": {"exit_code": int(code)}} if code:
                lines.append(f"[Exit code {code}]")
    if item.get("status") == "failed":
        lines.append("[The tool failed.]")
    return "\n".join(filter(None, lines))


_KINDS = {
    **dict.fromkeys(["message", "agent_message"], "said"),
    **dict.fromkeys(["function_call", "custom_tool_call"], "called"),
    **dict.fromkeys(["function_call_output", "custom_tool_call_output"], "answered"),
    **dict.fromkeys(["additional_tools", "tool_search_output"], "offered"),
    "reasoning": "thought",
    "configuration_update": "updated",
}


def _kind(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
    return _KINDS.get(str(kind or "message"), "other")


Item = Annotated[
    Annotated[MessageItem, Tag("said")]
    | Annotated[ReasoningItem, Tag("thought")]
    | Annotated[CallItem, Tag("called")]
    | Annotated[OutputItem, Tag("answered")]
    | Annotated[ToolsItem, Tag("offered")]
    | Annotated[UpdateItem, Tag("updated")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(_kind),
]
