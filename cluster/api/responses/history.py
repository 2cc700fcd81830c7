"""What a request's items add up to: its turns, and the tools and settings now in force."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from moeray.cluster.api.errors import ApiError
from moeray.cluster.api.requests.content import asks, require_readable
from moeray.cluster.api.responses.items import (
    Item,
    MessageItem,
    OtherItem,
    Reference,
    ToolsItem,
    ToolUpdate,
    UpdateItem,
)
from moeray.cluster.api.responses.tools import SEARCH, AnyTool, Offered, offered
from moeray.cluster.fields import MAX_TOOLS
from moeray.cluster.offload import checkpoint
from moeray.cluster.text import Tool, Turn


class History:
    """A tool that comes after the first reply is described in place, so the prefix stays."""

    def __init__(self, items: Sequence[Item], tools: Iterable[AnyTool]) -> None:
        self.turns: list[Turn] = []
        self.offered: dict[str, Offered] = {}
        self.updates: list[UpdateItem] = []
        self._late: set[str] = set()
        self._replied = False
        self._add(offered(tools))
        question = None
        for at, item in enumerate(items):
            checkpoint()
            if isinstance(item, ToolsItem):
                self._offer(item)
            elif isinstance(item, UpdateItem):
                self.updates.append(item)
                self._update(item.tools)
            elif turns := item.turns() if isinstance(item, OtherItem) else [item.turn()]:
                self.turns += turns
                self._replied |= turns[0].role == "assistant"
                if isinstance(item, MessageItem) and asks(self.turns):
                    question = item.content, f"input.{at}.content"
                elif turns[-1].role in ("user", "tool"):
                    question = None
        if question:
            require_readable(*question)
        if items and items[-1].type == "compaction_trigger":
            why = "input: compaction_trigger is not supported. Ask the model for a summary."
            raise ApiError(400, why, param="input")

    def tools(self) -> list[Tool]:
        """Only a search that the client runs can find a deferred tool."""
        searches = SEARCH in self.offered
        return [
            replace(entry.tool, deferred=name in self._late or (entry.deferred and searches))
            for name, entry in self.offered.items()
        ]

    def _offer(self, item: ToolsItem) -> None:
        entries = list(offered(item.tools))
        if item.type == "tool_search_output":
            self._late |= {entry.tool.name for entry in entries} - self.offered.keys()
            self._add(entries)
            text = "\n".join(entry.tool.described() for entry in entries) or "No tool was found."
            self.turns.append(Turn("tool", text, call_id=item.call_id))
        else:
            self._introduce(entries)

    def _introduce(self, entries: Sequence[Offered]) -> None:
        known = self.offered
        news = [entry for entry in entries if known.get(entry.tool.name) != entry]
        if self._replied and news:
            self._late |= {e.tool.name for e in news} - known.keys()
            listing = "\n".join(entry.tool.described() for entry in news)
            self.turns.append(Turn("system", f"These tools can now be called:\n{listing}"))
        self._add(news)

    def _update(self, update: ToolUpdate) -> None:
        entries = [*(update.replace or ()), *update.add]
        wanted = list(offered(entry.definition for entry in entries if entry.definition))
        for entry in entries:
            wanted += [replace(e, deferred=False) for e in self._named(entry.reference)]
        gone = [entry for reference in update.remove for entry in self._named(reference)]
        if update.replace is not None:
            gone += [entry for entry in self.offered.values() if not entry.deferred]
        for name in {e.tool.name for e in gone} - {e.tool.name for e in wanted}:
            del self.offered[name]
        self._introduce(wanted)

    def _named(self, reference: Reference | None) -> list[Offered]:
        checkpoint()
        if reference and reference.type == "namespace":
            return [e for e in self.offered.values() if e.namespace == reference.name]
        entry = self.offered.get(reference.full_name) if reference else None
        return [entry] if entry else []

    def _add(self, entries: Iterable[Offered]) -> None:
        self.offered |= {entry.tool.name: entry for entry in entries}
        if len(self.offered) > MAX_TOOLS:
            raise ApiError(400, f"tools: Offer at most {MAX_TOOLS} in all.", param="tools")
