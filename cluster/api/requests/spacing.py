"""Keeping the spacing of a call's arguments, so that a turn that comes back is found in the cache.

Some clients parse the arguments and write them anew, and Messages carries no text at all. So the
call's id says whether the model wrote them tightly. Unlike a table, that survives a restart.
"""

import json
from dataclasses import replace
from typing import Any

from moeray.cluster.text import Call

TIGHT_MARK = "_t"


def marked(call: Call) -> Call:
    """A model's call, as the client gets it."""
    values = json.loads(call.arguments)
    is_tight = call.arguments == _written(values, True) != _written(values, False)
    return replace(call, id=call.id + TIGHT_MARK) if is_tight else call


def replayed(name: str, arguments: str | dict[str, Any], id: str) -> Call:
    """A client's call, as the model wrote it."""
    values = arguments
    if isinstance(arguments, str):
        try:
            values = json.loads(arguments)
        except (ValueError, RecursionError):
            return Call(name, arguments, id)
        if arguments != _written(values, True):  # then the client has left it alone
            return Call(name, arguments, id)
    return Call(name, _written(values, id.endswith(TIGHT_MARK)), id)


def _written(values: Any, tight: bool) -> str:
    return json.dumps(values, ensure_ascii=False, separators=(",", ":") if tight else None)
