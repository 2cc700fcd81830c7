"""Convolutions, the delta rule and gates, against their equations in float64."""

import numpy as np
import pytest

from moeray.kernels.ops import RING_ROWS, Batch, DeltaInputs, DeltaState
from tests.kernels.recurrent import Convolution, DeltaRule, check_gates, check_steps

OPERATIONS = {
    "convolution": lambda ops: Convolution(ops, 2080, taps=4, dilation=1, silu=True),
    "dilated convolution": lambda ops: Convolution(ops, 64, taps=4, dilation=3, silu=False),
    "delta rule": lambda ops: DeltaRule(ops, 2, 6, 128, tiled=False),
    "tiled delta rule": lambda ops: DeltaRule(ops, 2, 4, 96, tiled=True),
    "decays by channel": lambda ops: DeltaRule(ops, 4, 4, 128, tiled=False, floor=-5.0),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_any_steps_give_the_same_bits_and_leave_no_trace_of_what_is_taken_back(ops, name):
    operation = OPERATIONS[name](ops)
    results = [check_steps(operation, seed, 200) for seed in range(4)]
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_gates(ops):
    check_gates(ops)


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("positions", "slots", "snapshots", "cause"),
    [
        (ints(0, 1), ints(2, 2), ints(-1, -1), "out of range"),
        (ints(0, 2), ints(0, 0), ints(-1, -1), "count up"),
        (ints(0, 1), ints(0, 0), ints(-1, 1), "whole page"),
        (ints(62, 63), ints(0, 0), ints(-1, 0), "only once"),
        (ints(40, 41), ints(0, 0), ints(-1, -1), "does not hold the tokens before"),
    ],
)
def test_a_wrong_slot_is_refused(ops, positions, slots, snapshots, cause):
    heads, gates = np.zeros((2, 1, 32), np.float32), np.zeros((2, 1), np.float32)
    inputs = DeltaInputs(heads, heads, heads, gates, gates, gates[0], gates[0], False)
    state = DeltaState(*(ops.zeros((2, 1, n)) for n in DeltaState.widths(32).values()))
    with pytest.raises(ValueError, match=cause):
        ops.delta_rule(inputs, state, Batch(positions, None, None, slots, snapshots), heads)


def test_a_convolution_beyond_its_history_is_refused(ops):
    x, batch = ops.zeros((1, 32)), Batch(ints(0), None, None, ints(0), ints(-1))
    with pytest.raises(ValueError, match="reach back"):
        ops.convolve(x, ops.zeros((4, 32)), 6, True, ops.zeros((1, RING_ROWS, 32)), batch, x.copy())
