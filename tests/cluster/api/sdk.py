"""The official clients' request types, and a value for each."""

import types
import typing

MARK = "marmalade"


def hints(kind):
    return typing.get_type_hints(kind, include_extras=True)


def members(kind):
    """The typed dictionaries in a union, or in a list of them."""
    if hasattr(kind, "__required_keys__"):
        return [kind]
    return [member for inner in typing.get_args(kind) for member in members(inner)]


def sample(kind, depth=0):
    """Every field is there, and every string is the mark."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(kind, "__required_keys__"):
        wanted = {
            n: h
            for n, h in hints(kind).items()
            if depth < 3 or typing.get_origin(h) is typing.Required
        }
        return {name: sample(hint, depth + 1) for name, hint in wanted.items()}
    if origin is typing.Literal:
        return inner[0]
    if origin in (typing.Required, typing.Annotated, typing.Union, types.UnionType):
        return sample(inner[0], depth)
    if origin is dict or kind is object:
        return {}
    return [sample(inner[0], depth)] if inner else {str: MARK, bool: False}.get(kind, 1)
