"""What a request's messages add up to: its turns, and the tools now in force."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from moeray.cluster.api.anthropic.blocks import (
    Block,
    ToolChange,
    ToolDefinition,
    ToolResult,
    ToolUse,
)
from moeray.cluster.api.requests.content import Part, shown, text_of, thought_of
from moeray.cluster.offload import checkpoint
from moeray.cluster.text import Tool, Turn
from moeray.cluster.text.conversation import Role

HOSTED_SEARCH = "tool_search_tool_"
SUMMARY = "[A summary of the conversation so far]"


class History:
    """A deferred tool is described where a message first names it, so the prefix stays."""

    def __init__(self, definitions: Sequence[ToolDefinition]) -> None:
        self.turns: list[Turn] = []
        self.tools: dict[str, Tool] = {}
        # Without that search, nothing would ever find a deferred tool.
        findable = not any(entry.type.startswith(HOSTED_SEARCH) for entry in definitions)
        for entry in definitions:
            if tool := entry.tool():
                self.tools[tool.name] = replace(tool, deferred=entry.defer_loading and findable)
        self._unseen = {name for name, tool in self.tools.items() if tool.deferred}

    def add(self, role: Role, content: str | Sequence[Block]) -> None:
        checkpoint()
        if isinstance(content, str) or not content:
            return self.turns.append(Turn(role, content if isinstance(content, str) else ""))
        has_results = any(isinstance(block, ToolResult) for block in content)
        if role == "user":  # results follow their calls at once
            content = sorted(content, key=lambda block: not isinstance(block, ToolResult))
        for kind, run in groupby(content, _kind):
            blocks = list(run)
            if kind == "compaction":
                self._compact(blocks)
            elif kind == "result":
                self.turns += [self._result(b) for b in blocks if isinstance(b, ToolResult)]
            elif (turn := self._said(role, blocks)) != Turn(role, calls=[]) or not has_results:
                self.turns.append(turn)

    def _said(self, role: Role, blocks: Sequence[Block]) -> Turn:
        parts = [block for block in blocks if isinstance(block, Part)]
        changes = [self._change(block) for block in blocks if isinstance(block, ToolChange)]
        calls = [block.call() for block in blocks if isinstance(block, ToolUse)]
        text = "\n".join(filter(None, [text_of(parts), *changes]))
        return Turn(role, text, thought_of(parts) or None, calls)

    def _result(self, result: ToolResult) -> Turn:
        content = result.content
        text = content if isinstance(content, str) else text_of(map(self._resolved, content))
        if result.is_error and not text.strip():  # templates have no such flag
            text = "The tool failed."
        return Turn("tool", text, call_id=result.tool_use_id)

    def _resolved(self, part: Part) -> Part:
        if part.type != "tool_reference":
            return part
        return Part(text=self._mention(str(part.others.get("tool_name"))))

    def _mention(self, name: str) -> str:
        """After the first time, its name will do."""
        is_new = name in self._unseen and name in self.tools
        self._unseen.discard(name)
        return self.tools[name].described() if is_new else name

    def _change(self, change: ToolChange) -> str:
        name, definition = change.tool.name, change.tool.definition
        if change.type == "tool_removal":
            return name and f"This tool can no longer be called: {name}"
        if definition and (tool := definition.tool()):
            self.tools.setdefault(name := tool.name, replace(tool, deferred=True))
            return f"This tool can now be called: {tool.described()}"
        return name and f"This tool can now be called: {self._mention(name)}"

    def _compact(self, blocks: Iterable[Block]) -> None:
        """A summary stands for all that came before it."""
        if summary := shown([b.others.get("content") for b in blocks if isinstance(b, Part)]):
            self.turns = [Turn("user", f"{SUMMARY}\n{summary}")]


def _kind(block: Block) -> str:
    if isinstance(block, ToolResult):
        return "result"
    return "compaction" if block.type == "compaction" else "said"
