"""Seeded calls to the experts, and what they should give."""

import os
import time
from contextlib import contextmanager

import numpy as np
import psutil

CPUS = sorted(os.sched_getaffinity(0))[:2]


def request(spec, tokens, seed=0):
    rng = np.random.default_rng(seed)
    shape = tokens, spec.routing.active
    return (
        spec.layers - 1,
        rng.standard_normal((tokens, spec.hidden), np.float32),
        rng.integers(-1, spec.routing.experts, shape, np.int32),
        rng.random(shape, np.float32),
    )


def answer(experts, asked):
    out = np.full_like(asked[1], np.nan)
    experts.submit(*asked)
    experts.wait(out)
    return out


def assert_right(got, whole, asked):
    expected = np.empty_like(got)
    whole.compute(*asked, expected)
    # Some instruction sets round each slice's activations to bfloat16.
    np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max())


def assert_answers(experts, whole, tokens=3, seed=0):
    asked = request(whole.spec, tokens, seed)
    assert_right(answer(experts, asked), whole, asked)


@contextmanager
def unreadable(checkpoint):
    """Meanwhile, the kernel refuses every read of its open files."""
    paths = {str(file.resolve()) for file in checkpoint.files}
    kept = {f.fd: os.dup(f.fd) for f in psutil.Process().open_files() if f.path in paths}
    with open(os.devnull, "w") as broken:
        for file in kept:
            os.dup2(broken.fileno(), file)
    try:
        yield
    finally:
        for file, copy in kept.items():
            os.dup2(copy, file)
            os.close(copy)


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)
