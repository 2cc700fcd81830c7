"""How much schema a request may bring. Each limit is several times what coding agents send."""

from collections.abc import Iterable, Mapping
from typing import Any

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.conversation import Constraint
from moeray.workers.errors import UserError

MAX_DEPTH = 64  # of objects and lists, in any schema
# The rest bound the time that a grammar takes to compile, and apply only to enforced schemas.
MAX_KEYS = 1_000
MAX_VALUES = 20_000
MAX_GRAMMAR_CHARACTERS = 2_000_000
MAX_CHOICES = 10_000
MAX_CONSTRAINT_CHARACTERS = 200_000  # in a pattern, a grammar, or all the choices


def check_constraint(constraint: Constraint) -> None:
    kind, value = constraint.kind, constraint.value
    if kind == "json":
        return check_schemas([value], enforced=True)
    texts = value if kind == "choice" else [value]
    if not 0 < len(texts) <= MAX_CHOICES:
        raise UserError(f"There are {len(texts):,} choices. Send 1 to {MAX_CHOICES:,}.")
    if sum(map(len, texts)) > MAX_CONSTRAINT_CHARACTERS:
        raise UserError(
            f"The {kind} has more than {MAX_CONSTRAINT_CHARACTERS:,} characters. Shorten it."
        )


def check_schemas(schemas: Iterable[Any], enforced: bool) -> None:
    level, values = list(schemas), 0
    for _ in range(MAX_DEPTH + 1):
        checkpoint()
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
