"""Making Triton's interpreter quick enough for whole models.

Most of its time goes to bookkeeping that comes out the same each time. That is done once here, and
the arithmetic stays as it is.
"""

from dataclasses import replace
from functools import cache
from operator import index

import triton.language as tl
from triton.runtime import interpreter


def hasten_interpreter():
    _patch_the_language_once()
    _describe_each_type_once()
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    # It checks every sum and product of integers for overflow, but tells only with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once():
    """It does so for every launch and every nested call, and undoes it after the launch."""
    patch, scopes = interpreter._patch_lang, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    interpreter._patch_lang = patch_once
    interpreter._LangPatchScope.restore = lambda _: None


def _describe_each_type_once():
    """Every operation makes several types and tensors, and each works out its shape anew."""
    init_block, init_tensor = tl.block_type.__init__, tl.tensor.__init__

    def fields(kind, init, *arguments):
        init(made := object.__new__(kind), *arguments)
        return vars(made)

    @_by_name
    def blocks(element):
        return cache(lambda *shape: fields(tl.block_type, init_block, element, list(shape)))

    @_by_name
    def tensors(type):
        return fields(tl.tensor, init_tensor, None, type)

    def block(self, element_ty, shape):
        self.__dict__ = blocks(element_ty)(*map(index, shape))

    def tensor(self, handle, type):
        self.__dict__ = tensors(type) | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def _by_name(function):
    """Caches a function of a type. Not all types can be hashed."""
    results = {}

    def cached(type):
        if type.name not in results:
            results[type.name] = function(type)
        return results[type.name]

    return cached
