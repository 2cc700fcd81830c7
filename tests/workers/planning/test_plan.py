import re
from dataclasses import replace

import pytest

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from moeray.workers.models.images import FEWEST_HELD
from moeray.workers.planning.plan import GB, RUNTIME_BYTES
from moeray.workers.planning.planner import MIN_CONTEXT, make_plan

GRANITE_CONTEXT = 131_072
GRANITE_TOKEN_BYTES = 24 * 2 * 8 * 64 * 2  # layers, keys and values, heads, dims, bfloat16


@pytest.fixture(scope="module")
def checkpoint(granite):
    return open_checkpoint(granite)[0]


@pytest.mark.parametrize(("quantize", "bits"), [(None, 16), ("q8", 8.5), ("q4", 4.5)])
def test_weights_are_counted_at_their_packed_size(checkpoint, quantize, bits):
    plan = make_plan(checkpoint, quantize=quantize, available=100 * GB)
    experts = 24 * 32 * 3 * 512 * 1024
    assert sum(plan.expert_bytes) == pytest.approx(experts * bits / 8, rel=0.01)


def test_sliced_experts_are_held_once_and_in_process_ones_by_every_worker(checkpoint):
    def experts(**workers):
        return make_plan(checkpoint, available=100 * GB, **workers).expert_bytes

    [whole] = experts()
    assert experts(expert_workers=2, attention_workers=2) == (whole // 2, whole // 2)
    assert experts(expert_workers=0, attention_workers=2) == (whole, whole)


def test_with_room_the_context_is_the_models(checkpoint):
    plan = make_plan(checkpoint, available=100 * GB)
    assert plan.capacity.context == GRANITE_CONTEXT
    assert plan.kv_bytes == plan.capacity.pages * PAGE_TOKENS * GRANITE_TOKEN_BYTES


@pytest.mark.parametrize("attention_workers", [1, 2])
@pytest.mark.parametrize("max_context", [None, 1, 5000, GRANITE_CONTEXT])
def test_a_plan_fits_and_holds_a_whole_context(checkpoint, max_context, attention_workers):
    options = {"max_context": max_context, "attention_workers": attention_workers}
    contexts = []
    for available in range(3 * GB, 24 * GB, 7 * GB // 10):
        try:
            plan = make_plan(checkpoint, available=available, **options)
        except UserError:
            assert not contexts, "it fitted in less"
            continue
        assert plan.total_bytes <= available
        assert plan.capacity.pages * PAGE_TOKENS >= plan.capacity.context
        contexts.append(plan.capacity.context)
    assert contexts == sorted(contexts)
    assert contexts[0] >= (max_context or MIN_CONTEXT)
    assert contexts[-1] == (max_context or GRANITE_CONTEXT)


@pytest.mark.parametrize(
    ("options", "available", "flags"),
    [
        ({}, 4.4, ["--quantize", "--quantize"]),
        ({"max_context": GRANITE_CONTEXT}, 8, ["--max-context"]),
        (
            {"quantize": "q8", "attention_workers": 4, "expert_workers": 0},
            5,
            ["--attention-workers"],
        ),
    ],
)
def test_every_remedy_offered_makes_it_fit(checkpoint, options, available, flags):
    available = int(available * GB)
    with pytest.raises(UserError, match=f"but {available / GB:.1f} GB is available") as caught:
        make_plan(checkpoint, available=available, **options)
    remedies = re.findall(r"(--[a-z-]+) (\w+)", str(caught.value))
    assert [flag for flag, _ in remedies] == flags
    for flag, value in remedies:
        change = {flag[2:].replace("-", "_"): int(value) if value.isdigit() else value}
        assert (
            make_plan(checkpoint, available=available, **options | change).total_bytes <= available
        )


def test_when_no_setting_helps(checkpoint):
    with pytest.raises(UserError, match="Free some memory"):
        make_plan(checkpoint, available=RUNTIME_BYTES)


@pytest.mark.parametrize("max_context", [0, GRANITE_CONTEXT + 1])
def test_a_context_beyond_the_models(checkpoint, max_context):
    with pytest.raises(UserError, match=f"from 1 to {GRANITE_CONTEXT}"):
        make_plan(checkpoint, max_context=max_context)


def test_a_model_with_a_short_context_keeps_it(checkpoint):
    short = replace(checkpoint, spec=replace(checkpoint.spec, max_context=100))
    assert make_plan(short, available=100 * GB).capacity.context == 100


def test_8_bit_kv_makes_room_for_more_tokens(checkpoint):
    plain, small = (make_plan(checkpoint, kv_dtype=t, available=7 * GB) for t in ("bf16", "q8"))
    assert small.capacity.context / plain.capacity.context == pytest.approx(32 / 17, rel=0.05)
    assert small.total_bytes <= 7 * GB


def test_a_pool_of_a_given_size_bounds_the_context_and_has_to_fit(checkpoint):
    capacity = make_plan(checkpoint, kv_tokens=1000, available=100 * GB).capacity
    assert (capacity.pages, capacity.context) == (16, 1000)
    with pytest.raises(UserError, match="--kv-tokens") as refusal:
        make_plan(checkpoint, kv_tokens=10**7, available=100 * GB)
    most = int(re.findall(r"\d+", str(refusal.value))[-1])
    assert (
        99 * GB < make_plan(checkpoint, kv_tokens=most, available=100 * GB).total_bytes <= 100 * GB
    )


@pytest.fixture(scope="module")
def seeing(models):
    """With its tower, and without."""
    return [open_checkpoint(models.folder("k2.5-vision"), images=on)[0] for on in (True, False)]


def test_a_tower_and_its_embeddings_are_counted_for_each_worker(seeing):
    options = {"max_context": 512, "kv_tokens": 512, "attention_workers": 2}
    plan, blind = (make_plan(each, available=100 * GB, **options) for each in seeing)
    stored = sum(tensor.nbytes for tensor in seeing[0].tower.tensors.values())
    assert plan.image_bytes > stored + 2 * FEWEST_HELD * seeing[0].spec.hidden
    assert plan.total_bytes == blind.total_bytes + 2 * plan.image_bytes + plan.router_bytes
    assert plan.router_bytes > 2 * GB and not blind.image_bytes + blind.router_bytes
    with pytest.raises(UserError, match=r"for images.*--no-images"):
        make_plan(seeing[0], available=blind.total_bytes, **options)


def test_a_tower_leaves_the_card_only_where_a_given_context_fills_it(seeing):
    options = {"available": 100 * GB, "kv_tokens": 512}
    [card] = make_plan(seeing[1], [8 * GB], hot_experts=0, **options).cards
    roomy, tight = (make_plan(seeing[0], [size], **options) for size in (8 * GB, card.used_bytes))
    assert roomy.tower_on_card and not tight.tower_on_card
    assert tight.capacity == roomy.capacity and not tight.cpu_layers
    assert 0 < tight.image_bytes - roomy.image_bytes < roomy.cards[0].tower_bytes
