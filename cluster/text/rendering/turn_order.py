"""A history in an order that its template can render, and that later requests will extend."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.conversation import Turn
from moeray.cluster.text.rendering.abilities import Abilities
from moeray.cluster.text.rendering.pairing import NO_RESULT, paired

GO_ON = Turn("user", "Continue.")  # for templates in which only a user's turn opens a reply
# Inside a result, only these say who is speaking.
LABELS = {"user": "[A message from the user]", "system": "[A system message]"}
# Claude Code begins its system text with a line that differs every time, through proxies too.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


def arranged(
    turns: Sequence[Turn], can: Abilities, keeps_thoughts: bool, opens: bool
) -> list[Turn]:
    """`keeps_thoughts` is what the template is told, and `opens` says that a reply follows."""
    first = list(takewhile(lambda turn: turn.role == "system", turns))
    rest = paired(turns[len(first) :])
    while rest and _is_idle(rest[-1], opens):
        rest.pop()
    if not can.starts_unasked and (not rest or rest[0].role == "assistant"):
        rest.insert(0, GO_ON)
    if opens and not can.goes_on_unasked and rest and rest[-1].role == "assistant":
        rest.append(GO_ON)
    return _joined([*_unbilled(first), *rest], can, not can.keeps_thoughts[keeps_thoughts])


def _is_idle(last: Turn, opens: bool) -> bool:
    if opens:
        return last.role == "assistant" and not (last.content or last.thought)
    return last.role == "tool" and last.content == NO_RESULT


def _unbilled(systems: Sequence[Turn]) -> list[Turn]:
    texts = [(turn, BILLING_LINE.sub("", turn.content)) for turn in systems]
    return [replace(turn, content=text) for turn, text in texts if text or not turn.content]


def _joined(turns: Sequence[Turn], can: Abilities, into_results: bool) -> list[Turn]:
    """Two things would lose the cached prefix, so their text joins the turn before.

    Many templates move a late system turn to the top. Many take a reminder that follows a result
    for a new question, and drop every thought before it.
    """
    groups: list[tuple[Turn, list[str]]] = []
    answered = False  # whether the last calls have any result. If not, the user has broken in.
    for turn in turns:
        checkpoint()
        before = groups[-1][0].role if groups else None
        is_misplaced = turn.role == "system" and before and not can.has_late_system
        if turn.role == "assistant":
            answered = False
        elif turn.role == "tool":
            answered |= turn.content != NO_RESULT
        elif before == "tool" and (is_misplaced or (into_results and answered)):
            groups[-1][1].extend([f"{LABELS[turn.role]}\n{turn.content}"] if turn.content else [])
            continue
        elif is_misplaced and before != "assistant":
            groups[-1][1].append(turn.content)
            continue
        elif is_misplaced:
            turn = replace(turn, role="user")
        groups.append((turn, [turn.content]))
    return [replace(t, content="\n\n".join(texts)) if texts[1:] else t for t, texts in groups]
