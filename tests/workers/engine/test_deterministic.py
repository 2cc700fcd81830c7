"""With `--deterministic`, no shortcut changes a bit of the logits."""

import os

import numpy as np
import pytest

from moeray.cluster.verify import paths
from moeray.kernels.cpu import ThreadPool
from moeray.kernels.isa import INVARIANT_ISAS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_model
from moeray.workers.planning.plan import Plan
from tests.support.oracle import assert_right, logprobs, random_tokens

SCRIPT = paths.script_at(random_tokens(700, 256), depth=576)  # into a second split of the pages
CPUS = sorted(os.sched_getaffinity(0))


def load(path, kv_dtype="bf16", isa=None, threads=2, invariant=True):
    own = ThreadPool((CPUS * threads)[:threads], isa, invariant)
    return load_model(open_checkpoint(path)[0], Plan(paths.capacity_for(SCRIPT, kv_dtype)), own)


@pytest.mark.parametrize(
    ("family", "type", "kv_dtype"),
    [
        ("v3", "Q4_K", "bf16"),
        ("v2", "BF16", "q8"),
        ("granite", "Q6_K", "q8"),
        ("glm-5", "Q8_0", "q8"),
    ],
)
def test_every_path_and_thread_count_gives_the_same_bits(models, family, type, kv_dtype):
    file = models.gguf(family, type=type)
    model = load(file, kv_dtype)
    plain = paths.plain(model, SCRIPT)
    for path in paths.ENGINE_PATHS:
        np.testing.assert_array_equal(path(model, SCRIPT), plain, path.__name__)
    for threads in (1, 5):
        np.testing.assert_array_equal(
            paths.plain(load(file, kv_dtype, None, threads), SCRIPT), plain
        )


def decoded_and_prefilled(model):
    """The logits after the whole reply, which is first decoded and then part of a prompt."""
    whole = paths.Script([*SCRIPT.prompt, *SCRIPT.reply[:-1]], SCRIPT.reply[-1:])
    return paths.plain(model, SCRIPT)[-1], paths.plain(model, whole)[0]


@pytest.mark.parametrize("isa", INVARIANT_ISAS)
@pytest.mark.parametrize("family", ["v3", "granite"])
def test_a_decoded_token_equals_a_prefilled_one_only_in_this_mode(models, family, isa):
    file = models.gguf(family, type="Q4_K")
    np.testing.assert_array_equal(*decoded_and_prefilled(load(file, isa=isa)))
    if family == "v3":
        assert not np.array_equal(*decoded_and_prefilled(load(file, isa=isa, invariant=False)))


@pytest.mark.parametrize("kv_dtype", ["bf16", "q8"])
@pytest.mark.parametrize("family", ["v3", "granite"])
def test_it_agrees_with_transformers(models, family, kv_dtype):
    expected = logprobs(models.reference(family), [*SCRIPT.prompt, *SCRIPT.reply])
    found = paths.plain(load(models.folder(family), kv_dtype), SCRIPT)
    assert_right(expected[len(SCRIPT.prompt) - 1 : -1], found)
