"""How much of its prefix a conversation has lost, because its client or template changed it."""

import threading
from array import array
from collections import OrderedDict
from functools import partial

from moeray.cluster.routing.affinity import page_hashes
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.engine.messages import Request

CONVERSATIONS = 512
BRANCHES = 4  # of one: agents send side requests, such as for a title, under the same key


class Histories:
    """Remembers each conversation's latest prompts. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: OrderedDict[int, list[array[int]]] = OrderedDict()  # longest unused first

    def lost(self, conversation: str, request: Request) -> int:
        """The tokens, in whole pages, that stand where the nearest earlier prompt had others."""
        key, pages = hash((request.cache_salt, conversation)), array("Q", page_hashes(request))
        if not pages:
            return 0
        with self._lock:
            branches = self._known.pop(key, [])
            nearest = max(branches, key=partial(_likeness, pages), default=array("Q"))
            shared = _shared(nearest, pages)
            if 2 * shared > len(nearest):  # it goes on from there
                branches.remove(nearest)
            self._known[key] = [pages, *branches][:BRANCHES]
            if len(self._known) > CONVERSATIONS:
                self._known.popitem(last=False)
        shorter, longer = sorted([len(nearest), len(pages)])
        is_side_request = 2 * shorter < longer and 2 * shared < shorter
        return 0 if is_side_request else (shorter - shared) * PAGE_TOKENS


def _likeness(new: "array[int]", old: "array[int]") -> tuple[int, int]:
    return _shared(old, new), -abs(len(old) - len(new))


def _shared(old: "array[int]", new: "array[int]") -> int:
    return sum(a == b for a, b in zip(old, new, strict=False))  # a hash covers all before it
