"""Embeddings against transformers' towers and processors, with random weights."""

import os

import pytest

from moeray.kernels.cpu import CpuOps, ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.vision.tower import Tower
from tests.support.vision import VISION, embeddings, error, picture, reference_embeddings

SIZES = [(96, 64), (5, 7), (333, 150), (61, 420), (700, 560)]
LIMIT = 0.005  # keys and values are rounded to bfloat16


@pytest.fixture(scope="module")
def threads():
    return ThreadPool(sorted(os.sched_getaffinity(0))[:2])


def tower_of(path, threads):
    checkpoint, _ = open_checkpoint(path)
    assert checkpoint.spec.vision, checkpoint.spec.why_no_vision
    return Tower(checkpoint, CpuOps(threads), threads)


@pytest.mark.parametrize("name", VISION)
def test_embeddings_are_those_of_transformers(models, threads, name):
    tower = tower_of(models.folder(name), threads)
    for size in SIZES:
        expected = reference_embeddings(name, models.reference(name), picture(*size))
        assert error(embeddings(tower, picture(*size)), expected) < LIMIT, size
