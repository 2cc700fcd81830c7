"""The official clients' request types, and a value for each."""

import types
import typing

import typing_extensions as te

MARK = "marmalade"


def hints(kind):
    return te.get_type_hints(kind, include_extras=True)


def members(kind):
    """The typed dictionaries in a union, or in a list of them."""
    if te.is_typeddict(kind):
        return [kind]
    return [member for inner in te.get_args(kind) for member in members(inner)]


def sample(kind, depth=0):
    """Every field is there, and every string is the mark."""
    origin, inner = te.get_origin(kind), te.get_args(kind)
    if te.is_typeddict(kind):
        wanted = {
            n: h for n, h in hints(kind).items() if depth < 3 or te.get_origin(h) is te.Required
        }
        return {name: sample(hint, depth + 1) for name, hint in wanted.items()}
    if origin is te.Literal:
        return inner[0]
    if origin in (te.Required, te.Annotated, typing.Union, types.UnionType):
        return sample(inner[0], depth)
    if origin is dict or kind is object:
        return {}
    return [sample(inner[0], depth)] if inner else {str: MARK, bool: False}.get(kind, 1)
