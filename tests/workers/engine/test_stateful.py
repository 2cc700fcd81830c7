"""The engine's shortcuts on the families with windows, compressed rows and KDA."""

import time

import numpy as np
import pytest

from moeray.cluster.cache.store import DiskStore
from moeray.cluster.verify import paths
from moeray.workers.models.step import Span
from tests.support.families import STATEFUL
from tests.support.mtp import compute
from tests.support.oracle import random_tokens
from tests.support.stateful_mtp import MTP_REFERENCES
from tests.workers.engine.fakes import Driver
from tests.workers.engine.test_deterministic import SCRIPT, decoded_and_prefilled, load
from tests.workers.speculation import test_mtp as mtp

ALL = *STATEFUL, "v4.1"


@pytest.mark.parametrize(("family", "kv_dtype"), [*zip(ALL, ["bf16", "q8"] * 2, strict=True)])
def test_every_path_and_thread_count_gives_the_same_bits(models, family, kv_dtype):
    """The snapshot that is restored lies within a group of 128."""
    model = load(folder := models.folder(family), kv_dtype)
    plain = paths.plain(model, SCRIPT)
    for path in paths.ENGINE_PATHS:
        np.testing.assert_array_equal(path(model, SCRIPT), plain, path.__name__)
    np.testing.assert_array_equal(paths.plain(load(folder, kv_dtype, threads=5), SCRIPT), plain)
    np.testing.assert_array_equal(*decoded_and_prefilled(model))


@pytest.mark.parametrize("tokens", [64, 192, 256])
@pytest.mark.parametrize("family", ALL)
def test_what_is_stored_holds_nothing_of_an_earlier_sequence(models, family, tokens):
    model, stored = load(models.folder(family)), []
    for earlier in (random_tokens(320, 256, seed) for seed in (1, 2)):
        model.forward([Span(earlier, 0, range(5), slot=1)])
        model.forward([Span(earlier[::-1], 0, range(5), slot=0)])
        model.forward([Span(SCRIPT.prompt[:tokens], 0, range(4), snapshots=[(tokens, 1)])])
        stored.append([model.read_snapshot(1), *map(model.read_page, range(tokens // 64))])
    np.testing.assert_equal(*stored)


@pytest.fixture(scope="module", params=MTP_REFERENCES)
def agreeing(request, tmp_path_factory):
    return MTP_REFERENCES[request.param]().agree().save(tmp_path_factory.mktemp("mtp"))


def test_mtp_drafts_are_accepted_and_change_no_text(agreeing):
    requests = [mtp.greedy(str(n), n, 50, seed=n) for n in (1, 60, 170)]
    driver = mtp.drafting(mtp.load(agreeing)).run(*requests)
    stats = driver.stepper.stats()
    assert mtp.replies(driver) == mtp.replies(Driver(mtp.load(agreeing, False)).run(*requests))
    assert stats.drafts < stats.accepted_tokens < stats.draft_tokens


def test_a_restored_prefix_drafts_as_a_computed_one(agreeing, tmp_path):
    request, store = mtp.greedy("a", 230, 8), DiskStore(tmp_path)
    computed = mtp.drafting(mtp.load(agreeing), store=store).run(request)
    computed.stepper.close(time.monotonic() + 30)
    restored = mtp.drafting(mtp.load(agreeing), store=store).run(request)
    assert restored.stepper.stats().restored_tokens == 192 and restored.guesses
    np.testing.assert_equal(*([row for _, row in d.guesses] for d in (restored, computed)))


def test_rejected_drafts_leave_no_trace_in_the_mtp_layers_snapshot(agreeing):
    driver = mtp.drafting(mtp.load(agreeing))
    job = driver.add(mtp.greedy("a", 150, 60))
    slots = driver.run().stepper.scheduler.slots
    plain = mtp.load(agreeing)
    compute(plain, Span(job.tokens[:96], 0, range(2)))
    compute(plain, Span(job.tokens[96:192], 96, range(3), snapshots=[(192, 1)]))
    slot = slots.pool.find(job.keys[2])
    np.testing.assert_array_equal(driver.model.read_snapshot(slot), plain.read_snapshot(1))
