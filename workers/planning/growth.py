"""How deep in a prompt a CPU's steps may be larger than usual, without keeping others waiting.

It follows from arithmetic and not from a clock. Where a prompt is cut decides how it is rounded,
and that must be the same each time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.experts.disk import USUAL_RATE
from moeray.workers.models.step import PAUSE_SECONDS
from moeray.workers.planning.costs import AssumedCosts
from moeray.workers.planning.demands import Demands
from moeray.workers.planning.paging import disk_seconds
from moeray.workers.planning.plan import Plan
from moeray.workers.planning.sizes import largest

CORE_OPERATIONS = 0.2e12  # a second, as on a core with only AVX2


def growth(checkpoint: Checkpoint, plan: Plan, cores: int, steps: Sequence[int]) -> tuple[int, ...]:
    """As `Capacity` has it, for each of `steps` whose layers are brief near a start.

    Arithmetic also counts as brief if it takes no longer than reading the experts from the disk.
    """
    spec = checkpoint.spec
    costs = AssumedCosts(Demands(checkpoint, plan.quantize), math.inf, cores * CORE_OPERATIONS)
    reading = disk_seconds(checkpoint, replace(plan, disk_rate=USUAL_RATE))
    brief = max(PAUSE_SECONDS * spec.main_layers, reading)

    def limit(step: int) -> int:
        left = brief - costs.experts(step) - costs.dense(step)
        depths = range(PAGE_TOKENS, spec.max_context, PAGE_TOKENS)
        return largest(depths, lambda depth: costs.attention(step, depth) <= left) or 0

    return tuple(takewhile(bool, map(limit, steps)))
