"""Under default settings, a row of a step of up to 16 tokens has the bits that it gets alone."""

import numpy as np
import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from tests.kernels.cases import CPUS
from tests.support.oracle import random_tokens

TEXT = random_tokens(530, 256)
DEPTH = 500  # the ninth page changes how pages are dealt, and ends a group of every size


class Cut(ThreadPool):
    """One thread, which cuts its work for `threads`."""

    threads = 1

    def run(self, program):
        self.simulate(program, self.threads)


@pytest.mark.parametrize(
    ("family", "type", "kv_dtype"),
    [
        ("v3", "Q4_K", "bf16"),
        ("glm-5", "Q8_0", "q8"),
        ("granite", "Q6_K", "q8"),
        ("glm", "BF16", "bf16"),
        ("qwen3.5", None, "bf16"),
        ("flash-next", None, "q8"),
        ("gpt-oss", None, "bf16"),
        ("v4", None, "q8"),
        ("v4.1", None, "bf16"),
        ("glm-5.3", None, "bf16"),
    ],
)
def test_neither_drafts_nor_other_streams_change_a_bit(models, family, type, kv_dtype):
    path = models.gguf(family, type=type) if type else models.folder(family)
    pool = Cut(CPUS[:1])
    model = load_model(open_checkpoint(path)[0], Plan(Capacity(10, 576, kv_dtype=kv_dtype)), pool)

    def own(start, count):
        return Span(TEXT[start : start + count], start, range(9), count, text=TEXT)

    def other(count):
        return Span(TEXT[:count], 0, [9], count, slot=1, text=TEXT)

    model.forward([Span(TEXT[:DEPTH], 0, range(9), text=TEXT)])
    for pool.threads, start, count, beside in [(2, 500, 3, 0), (100, 503, 16, 0), (100, 519, 5, 4)]:
        # It is not committed, as after a rejected draft.
        together = model.forward([own(start, count), *[other(beside)] * bool(beside)]).copy()
        alone = [model.forward([own(start + i, 1)])[0].copy() for i in range(count)]
        assert np.isfinite(together).all()
        np.testing.assert_array_equal(together[:count], alone)
