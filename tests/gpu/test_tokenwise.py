import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from moeray.kernels import kv
from moeray.kernels.gpu.ops import CudaOps
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.spec import Routing
from tests.gpu.reference import EXACT, as_cache, assert_near, paged_batch, unwritten


@pytest.mark.parametrize("dims", [96, 7168])
def test_norm_works_in_place_on_part_of_a_row(ops, dims, random):
    rows, gains = random(3, dims + 64), random(dims)
    before, x = rows.clone(), rows[:, :dims]
    ops.rms_norm(x, gains, 1e-6, x)
    assert_near(x, torch.rms_norm(before[:, :dims].double(), (dims,), gains.double(), 1e-6), EXACT)
    assert torch.equal(rows[:, dims:], before[:, dims:])


def test_norm_takes_each_head_alone(ops, random):
    x, gains = random(3, 320)[:, 64:256], random(64)
    expected = torch.rms_norm(x.unflatten(1, (3, 64)).double(), (64,), gains.double(), 1e-6)
    ops.rms_norm(x, gains, 1e-6, x)
    assert_near(x, expected.flatten(1), EXACT)


def test_layer_norm_and_bias_work_in_place_on_part_of_a_row(ops, random):
    rows, gains, bias = random(3, 160) + 5, random(96), random(96)
    before, x = rows.clone(), rows[:, 64:]
    ops.layer_norm(x, gains, bias, 1e-6, x)
    ops.add_bias(bias, x)
    assert_near(x, torch.layer_norm(before[:, 64:], (96,), gains, 2 * bias, 1e-6), EXACT)
    assert torch.equal(rows[:, :64], before[:, :64])


@pytest.mark.parametrize("adjacent", [True, False])
@pytest.mark.parametrize("heads", [1, 20])
def test_rope_is_a_complex_product(ops, heads, adjacent, random):
    def as_complex(x):
        parts = (x[..., ::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
        return torch.complex(*parts)

    x, cos_sin = random(3, heads, 80)[:, :, 32:], random(3, 48)
    expected = as_complex(x) * torch.complex(*cos_sin.chunk(2, -1))[:, None]
    ops.rotate(x, cos_sin, adjacent)
    torch.testing.assert_close(as_complex(x), expected)


@pytest.mark.parametrize("kv_dtype", ["bf16", "q8"])
def test_rows_are_stored_as_on_the_cpu_and_nowhere_else(ops, kv_dtype, random):
    batch, x = paged_batch([(3, 66), (1, 130)], ops.device, 5), random(4, 576)
    x[0, :32], x[1, :32] = 0, torch.arange(96, 128) - 0.5
    x[1, 0] = 127  # the scale is one, so the others are ties
    cache, _ = as_cache(random(5, PAGE_TOKENS, 576), kv_dtype)
    expected = cache.clone()
    pages = batch.page_table[batch.owners, batch.positions // PAGE_TOKENS]
    expected[pages, batch.positions % PAGE_TOKENS] = as_cache(x, kv_dtype)[0]
    ops.store(x, batch, cache)
    assert torch.equal(cache, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_that_is_no_number_stays_so_in_8_bits(ops, random):
    x, cache = random(1, 64), ops.zeros((1, PAGE_TOKENS, kv.row_bytes(64, "q8")), "uint8")
    x[0, 40] = torch.nan
    ops.store(x, paged_batch([(1, 1)], ops.device, 1), cache)
    assert np.isnan(kv.read_values(ops.read(cache))[0, 0]).tolist() == [False] * 32 + [True] * 32


ROUTINGS = {
    "granite": Routing(32, 8, "softmax", True),
    "v2": Routing(160, 6, "softmax", False, 16.0, groups=8, kept_groups=3),
    "v3": Routing(256, 8, "sigmoid", True, 2.5, groups=8, kept_groups=4, group_best=2),
    "k2": Routing(384, 8, "sigmoid", True, 2.827),
    "v4": Routing(256, 6, "sqrtsoftplus", True, 1.5),
}


def route(ops, logits, bias, routing):
    ids = ops.zeros((len(logits), routing.active), "int32")
    weights = unwritten(ops.device, *ids.shape)
    ops.route(logits, bias, routing, ids, weights)
    return ids.long(), weights


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_takes_the_best_experts_of_the_best_groups(ops, routing, random):
    logits, bias = random(6, routing.experts), random(routing.experts) / 100
    scores = {
        "sigmoid": logits.sigmoid(),
        "softmax": logits.softmax(1),
        "sqrtsoftplus": softplus(logits).sqrt(),
    }[routing.scoring]
    ranks = (scores + bias).unflatten(1, (routing.groups, -1))
    merit = ranks.topk(routing.group_best).values.sum(2)
    dropped = merit < merit.topk(routing.kept_groups).values[:, -1:]
    best = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(routing.active).indices
    shares = scores.gather(1, best)
    if routing.normalize:
        shares /= shares.sum(1, keepdim=True)

    ids, weights = route(ops, logits, bias, routing)
    assert torch.equal(ids, best)
    assert_near(weights, shares * routing.scale, EXACT)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_logits_that_are_not_numbers_choose_experts_that_exist(ops, routing):
    logits = unwritten(ops.device, 1, routing.experts)
    ids, _ = route(ops, logits, ops.zeros((routing.experts,)), routing)
    assert ids.min() >= 0 and ids.max() < routing.experts


def test_a_table_routes_by_token(ops, random):
    logits, table = 15 * random(3, 24), random(5, 24).argsort()[:, :6].contiguous()
    tokens = torch.tensor([4, 0, 2], dtype=torch.int32, device=ops.device)
    ids, weights = ops.zeros((3, 6), "int32"), unwritten(ops.device, 3, 6)
    routing = Routing(24, 6, "sqrtsoftplus", True, 1.5)
    ops.route_by_token(logits, table.float(), tokens, routing, ids, weights)
    shares = softplus(logits).sqrt().gather(1, table[tokens])
    assert torch.equal(ids.long(), table[tokens])
    assert_near(weights, 1.5 * shares / shares.sum(1, keepdim=True), EXACT)


def test_rows_are_added_but_for_negative_ids(ops, random):
    table, weights, out = random(5, 1056), random(2, 3), random(2, 1088)[:, 32:]
    ids = torch.tensor([[4, -1, 0], [2, 3, -1]], dtype=torch.int32, device=ops.device)
    expected = out + torch.einsum("tk,tkd->td", weights * (ids >= 0), table[ids])
    ops.add_rows(table, ids, weights, out)
    assert_near(out, expected, EXACT)


def test_a_strided_target_is_written_through_the_scratch_memory(device, random):
    ops, values, rows = CudaOps(device, 1024, 0, False), random(7, 96), random(7, 128)
    expected = torch.cat([rows[:, :32], values], 1)
    ops.write(values.cpu().numpy(), rows[:, 32:])
    assert torch.equal(rows, expected)
    assert torch.equal(ops.scratch.take(torch.float32, (96,))[0], values[-1])
