"""How much schema a request may bring. Each limit is several times what coding agents send."""

from collections.abc import Iterable, Mapping
from typing import Any

from moeray.workers.errors import UserError

MAX_DEPTH = 64  # of objects and lists, in any schema
# The rest bound the time that a grammar takes to compile, and apply only to enforced schemas.
MAX_KEYS = 1_000
MAX_VALUES = 20_000
MAX_GRAMMAR_CHARACTERS = 2_000_000


def check_schemas(schemas: Iterable[Any], enforced: bool) -> None:
    level, values = list(schemas), 0
    for _ in range(MAX_DEPTH + 1):
        values += len(level)
        objects = [node for node in level if isinstance(node, Mapping)]
        if enforced and values > MAX_VALUES:
            raise too_large(f"{MAX_VALUES:,} values")
        if enforced and max(map(len, objects), default=0) > MAX_KEYS:
            raise too_large(f"{MAX_KEYS:,} keys in one object")
        containers = [*(o.values() for o in objects), *(n for n in level if isinstance(n, list))]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise UserError(f"A schema is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def too_large(limit: str) -> UserError:
    return UserError(f"The schemas to enforce have more than {limit}. Send fewer or smaller ones.")
