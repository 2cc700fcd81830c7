"""Giving each call one result, right after it, in a history that a client has trimmed or reordered.

Most templates write no ids, so only its place says which call a result answers.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.conversation import Turn, merged
from moeray.cluster.text.parts import Call

NO_RESULT = "[This call has no result.]"
STRAY_RESULT = "[The result of an earlier tool call]"


@dataclass
class _Slot:
    call: Call
    results: dict[str, Turn] = field(default_factory=dict)  # by content: a copy adds nothing

    def turn(self) -> Turn:
        first = next(iter(self.results.values()), Turn("tool"))
        content = "\n\n".join(self.results) if self.results else NO_RESULT
        return replace(first, content=content, call_id=self.call.id)


def paired(turns: Sequence[Turn]) -> list[Turn]:
    """A result that answers no call stays where it is, as a user's text."""
    pairing = _Pairing()
    for turn in merged(turns):
        checkpoint()
        (pairing.add_result if turn.role == "tool" else pairing.add)(turn)
    return merged(pairing.turns())


class _Pairing:
    def __init__(self) -> None:
        self._places: list[Turn | _Slot] = []
        self._newest: list[_Slot] = []  # the last reply's calls
        self._by_id: dict[str, deque[_Slot]] = {}  # some clients give many calls the same id
        self._current: set[str] = set()  # the last reply's ids
        self._loose: list[int] = []  # the places of the results since then that no id has placed
        self._moved: set[int] = set()
        self._early: dict[str | None, int] = {}  # those that came just before the last reply

    def add(self, turn: Turn) -> None:
        if turn.role != "assistant" or not (turn.content or turn.calls):
            return self._places.append(turn)
        self._settle()
        calls = list({call if call.id else at: call for at, call in enumerate(turn.calls)}.values())
        self._newest = list(map(_Slot, calls))
        self._current = {call.id for call in calls if call.id}
        if not calls:  # the model has concluded, so a result that still comes is news
            self._by_id.clear()
        self._by_id.update((id, deque()) for id in self._current)
        for slot in self._newest:
            if slot.call.id:
                self._by_id[slot.call.id].append(slot)
        self._places += [replace(turn, calls=calls), *self._newest]

    def add_result(self, turn: Turn) -> None:
        slots = self._by_id.get(turn.call_id or "")
        if slots and len(slots) > 1:
            slots.popleft().results[turn.content] = turn
        elif slots and (turn.call_id in self._current or not slots[0].results):
            slots[0].results.setdefault(turn.content, turn)
        elif not (slots and turn.content in slots[0].results):
            self._loose.append(len(self._places))
            self._places.append(turn)

    def turns(self) -> Iterator[Turn]:
        self._settle()
        for at, place in enumerate(self._places):
            checkpoint()
            if isinstance(place, _Slot):
                yield place.turn()
            elif place.role != "tool":
                yield place
            elif at not in self._moved:
                yield Turn("user", f"{STRAY_RESULT}\n{place.content}")

    def _settle(self) -> None:
        """Gives the last reply's unanswered calls the results that can only be theirs."""
        for slot in self._newest:
            if slot.call.id in self._early and not slot.results:
                self._move(self._early.pop(slot.call.id), slot)
        waiting = [slot for slot in self._newest if not slot.results]
        loose = [at for at in self._loose if self._result(at).call_id not in self._by_id]
        ids_say_nothing = len(loose) == len(waiting) == len(self._newest) or not self._current
        loose = [at for at in loose if ids_say_nothing or not self._result(at).call_id]
        by_name: defaultdict[str | None, deque[_Slot]] = defaultdict(deque)
        for slot in waiting:
            by_name[slot.call.name].append(slot)
        for at in loose:
            if namesakes := by_name[self._result(at).name]:
                self._move(at, namesakes.popleft())
        rest = [at for at in loose if at not in self._moved]
        for at, slot in zip(rest, [slot for slot in waiting if not slot.results], strict=False):
            self._move(at, slot)
        self._early = {
            id: at
            for at in self._loose
            if at not in self._moved and (id := self._result(at).call_id)
        }
        self._loose = []

    def _move(self, at: int, slot: _Slot) -> None:
        checkpoint()
        slot.results[self._result(at).content] = self._result(at)
        self._moved.add(at)

    def _result(self, at: int) -> Turn:
        result = self._places[at]
        assert isinstance(result, Turn)
        return result
