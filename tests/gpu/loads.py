"""Watching what kernels read, in Triton's interpreter."""

from contextlib import contextmanager
from unittest import mock

import pytest
from triton.runtime.interpreter import InterpreterBuilder


@contextmanager
def loads_from(tensor):
    """Gives the bytes of each load from `tensor`. A misaligned one fails, as on a GPU."""
    if tensor.is_cuda:
        pytest.skip("only the interpreter shows its loads")
    sizes, load, start = [], InterpreterBuilder.create_masked_load, tensor.data_ptr()

    def watched(self, pointers, mask, *rest):
        size, at = pointers.get_element_ty().primitive_bitwidth // 8, pointers.data[mask.data]
        own = at[(at >= start) & (at < start + tensor.nbytes)]
        assert not (own % size).any()
        sizes.append(size * own.size)
        return load(self, pointers, mask, *rest)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", watched):
        yield sizes
