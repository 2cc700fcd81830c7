"""Checks of the operations on slots and gates, for the `Ops` of any device."""

from itertools import pairwise

import numpy as np

from moeray.kernels.ops import PAGE_TOKENS, REWIND_TOKENS, RING_ROWS, Batch, DeltaInputs, DeltaState

SLOTS = 8


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def placed(ops, values):
    tensor = ops.zeros(values.shape, str(values.dtype))
    ops.write(values, tensor)
    return tensor


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(found, expected, within=1e-5):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=within)


def poisoned(ops, width):
    """Slots whose contents spoil any result that uses them unwritten."""
    return placed(ops, np.full((SLOTS, width), np.nan, np.float32))


class Convolution:
    def __init__(self, ops, channels, taps, dilation, silu):
        self.ops, self.width, self._form = ops, channels, (dilation, silu)
        self._taps = normal(0, taps, channels)
        self._history = poisoned(ops, RING_ROWS * channels).reshape(SLOTS, RING_ROWS, channels)

    def run(self, x, batch):
        out = self.ops.zeros(tuple(x.shape))
        self.ops.convolve(x, placed(self.ops, self._taps), *self._form, self._history, batch, out)
        return out

    def expected(self, x):
        (dilation, silu), taps = self._form, self._taps.astype(np.float64)
        padded = np.pad(x, (((len(taps) - 1) * dilation, 0), (0, 0)))
        total = sum(tap * padded[at * dilation :][: len(x)] for at, tap in enumerate(taps))
        return total * sigmoid(total) if silu else total


class DeltaRule:
    def __init__(self, ops, keys, heads, dims, tiled, floor=0.0):
        self.ops, self._heads, self._dims, self._tiled = ops, heads, dims, tiled
        self._floor, decays = floor, heads * dims if floor else heads
        self._cuts = np.cumsum([0, keys * dims, keys * dims, heads * dims, heads, decays]).tolist()
        self.width = self._cuts[-1]
        self._decay = -np.geomspace(1e-3, 40, heads, dtype=np.float32), normal(0, decays)
        widths = DeltaState.widths(dims, bool(floor)).values()
        ends = np.cumsum([0, *(heads * n for n in widths)]).tolist()
        memory = poisoned(ops, ends[-1])
        parts = (memory[:, a:b].reshape(SLOTS, heads, -1) for a, b in pairwise(ends))
        self._state = DeltaState(*parts)

    def _parts(self, x):
        parts = [x[:, a:b] for a, b in pairwise(self._cuts)]
        return [part.reshape(len(x), -1, self._dims) for part in parts[:3]] + parts[3:]

    def run(self, x, batch):
        x[:, : self._cuts[2]] *= self._dims**-0.5
        decay = (placed(self.ops, each) for each in self._decay)
        out = self.ops.zeros((len(x), self._heads, self._dims))
        self.ops.delta_rule(
            DeltaInputs(*self._parts(x), *decay, self._tiled, self._floor), self._state, batch, out
        )
        return out.reshape(len(x), -1)

    def expected(self, x):
        queries, keys, values, rates, decays = self._parts(x.astype(np.float64))
        heads = np.arange(self._heads)
        own = heads % keys.shape[1] if self._tiled else heads * keys.shape[1] // self._heads
        queries, keys = (each[:, own] * self._dims**-0.5 for each in (queries, keys))
        scales, steps = (
            self._decay[0][:, None],
            (decays + self._decay[1]).reshape(len(x), self._heads, -1),
        )
        logs = (
            self._floor * sigmoid(-scales * steps)
            if self._floor
            else scales * np.logaddexp(0, steps)
        )
        decays = np.exp(logs)
        state, out = np.zeros((self._heads, self._dims, self._dims)), []
        for query, key, value, rate, decay in zip(
            queries, keys, values, rates, decays, strict=True
        ):
            state *= decay[:, :, None]
            update = sigmoid(rate)[:, None] * (value - np.einsum("hk,hkv->hv", key, state))
            state += key[:, :, None] * update[:, None]
            out.append(np.einsum("hk,hkv->hv", query, state).ravel())
        return np.array(out)


def check_steps(operation, seed, length, sizes=(1, 1, 2, 5, 15, 16, 17, 40, 70), within=1e-5):
    """Two sequences in random steps. Short ones end in NaNs that are taken back, and each sequence
    moves to its snapshot after some page. Returns the results."""
    ops, rng = operation.ops, np.random.default_rng(seed)
    inputs = [normal(each, length, operation.width) for each in (1, 2)]
    results, slots, free = [[], []], [0, 1], list(range(2, SLOTS))
    while open_ := [each for each in (0, 1) if len(results[each]) < length]:
        rows, spans = [], []
        for each in open_:
            start = len(results[each])
            kept = min(rng.choice(sizes), length - start)
            junk = rng.integers(REWIND_TOKENS - kept + 1) if kept < REWIND_TOKENS else 0
            x = np.concatenate(
                [inputs[each][start:][:kept], np.full((junk, operation.width), np.nan)]
            )
            positions, snapshots = np.arange(start, start + len(x)), np.full(len(x), -1)
            next_slot, boundary = slots[each], -start % PAGE_TOKENS or PAGE_TOKENS
            if boundary <= kept and free and rng.random() < 0.7:
                kept, next_slot = boundary, free.pop()
                snapshots[kept - 1] = next_slot
            rows.append((x.astype(np.float32), positions, np.full(len(x), slots[each]), snapshots))
            spans.append((each, len(x), kept))
            slots[each] = next_slot
        x, *numbers = map(np.concatenate, zip(*rows, strict=True))
        positions, own, snapshots = (placed(ops, each.astype(np.int32)) for each in numbers)
        out = ops.read(operation.run(placed(ops, x), Batch(positions, None, None, own, snapshots)))
        for each, count, kept in spans:
            results[each] += list(out[:kept])
            out = out[count:]
    for x, found in zip(inputs, results, strict=True):
        assert_close(found, operation.expected(x), within)
    return np.array(results)


def check_gates(ops):
    a, b, c = (normal(seed, 3, 4, 96) for seed in range(3))
    first, other = a[:, 0].copy(), b[:, 0].copy()

    def after(operation, *arguments):
        tensors = [placed(ops, x) if isinstance(x, np.ndarray) else x for x in arguments]
        operation(*tensors)
        return ops.read(tensors[-1])

    assert_close(after(ops.gate, 30 * first, False, other), other * sigmoid(30 * first))
    assert_close(after(ops.gate, first, True, other), other * first * sigmoid(first))
    dots = first @ (weight := c[0, 0] / 8)
    assert_close(after(ops.gate_by_dot, first, weight, other), other * sigmoid(dots)[:, None])
    match = (a * b).sum(-1, keepdims=True) / 96**0.5
    gated = first[:, None] * sigmoid(np.sign(match) * np.sqrt(abs(match)))
    assert_close(after(ops.gate_by_match, a, b, first, c), gated)
    assert_close(after(ops.sum_streams, a, other), a.sum(1))
    gates = b[:, :, 0].copy()
    added = c + 2 * sigmoid(gates)[..., None] * first[:, None]
    assert_close(after(ops.add_to_streams, first, gates, c), added)
