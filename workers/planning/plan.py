"""What goes into a host's memory, and whether it fits. Reads no weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from moeray.kernels.kv import KvDtype, row_bytes
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.weights import Quantize, resident_bytes
from moeray.workers.errors import UserError
from moeray.workers.experts.shard import shard_bytes
from moeray.workers.machine.memory import available_bytes
from moeray.workers.models.buffers import token_shapes
from moeray.workers.models.step import Capacity
from moeray.workers.spec import ModelSpec

GB = 10**9
RUNTIME_BYTES = 5 * GB // 2  # Ray, its object store and the Python processes
MIN_CONTEXT = 2048  # the default is never cut to less
MIN_POOL_TOKENS = 65_536  # where there is room, so that a short context still batches well
DRAFT_STEP_TOKENS = 512


@dataclass(frozen=True)
class Plan:
    capacity: Capacity  # of each attention worker
    attention_workers: int
    attention_bytes: int  # one worker's weights and buffers
    kv_bytes: int  # one worker's pool, whose pages take memory only once they are used
    expert_bytes: tuple[int, ...]  # by expert worker; by attention worker if there are none

    @property
    def total_bytes(self) -> int:
        attention = self.attention_workers * (self.attention_bytes + self.kv_bytes)
        return attention + sum(self.expert_bytes) + RUNTIME_BYTES


def page_bytes(spec: ModelSpec, kv_dtype: KvDtype = "bf16") -> int:
    rows = spec.layers * PAGE_TOKENS * row_bytes(spec.attention.cached_dims, kv_dtype)
    return rows + state_bytes(spec)


def state_bytes(spec: ModelSpec) -> int:
    """What a `MtpLayer` keeps on the host for each page."""
    return 4 * spec.hidden * spec.mtp


def buffer_bytes(spec: ModelSpec, capacity: Capacity) -> int:
    """What a `Workspace` allocates, and a `MtpLayer`'s spare pages and page table."""
    per_token = sum(math.prod(shape) for shape, _ in token_shapes(spec).values())
    spare = PAGE_TOKENS * row_bytes(spec.attention.cached_dims, capacity.kv_dtype)
    return spec.mtp * capacity.step_spans * (spare + 4 * capacity.sequence_pages) + 4 * (
        capacity.step_tokens * per_token
        + capacity.step_spans * capacity.sequence_pages
        + capacity.step_logits * (spec.vocab_size + 1)
    )


def draft_capacity(draft: ModelSpec, target: Capacity) -> Capacity:
    """A draft model has a page for each of the target's."""
    context = min(target.context, draft.max_context)
    return replace(target, context=context, step_tokens=DRAFT_STEP_TOKENS)


def plan_memory(
    checkpoint: Checkpoint,
    *,
    draft: Checkpoint | None = None,
    quantize: Quantize = None,
    kv_dtype: KvDtype = "bf16",
    kv_tokens: int | None = None,
    max_context: int | None = None,
    expert_workers: int | None = 1,
    attention_workers: int = 1,
    available: int | None = None,
) -> Plan:
    """Without `max_context`, the context is the model's limit, or as much of it as fits.

    With no `expert_workers`, each attention worker holds the experts; with None, other hosts do.
    """
    spec = checkpoint.spec
    if max_context is not None and not 0 < max_context <= spec.max_context:
        raise UserError(
            f"--max-context is {max_context}, but this model takes at most {spec.max_context} "
            f"tokens. Choose a value from 1 to {spec.max_context}."
        )
    if available is None:
        available = available_bytes()
    context = max_context or min(MIN_CONTEXT, spec.max_context)
    one_context = Capacity(pages_for(context), context, kv_dtype=kv_dtype)
    least_plan = partial(_least_plan, checkpoint, draft, expert_workers, attention_workers)
    least = least_plan(quantize, one_context)
    page = least.kv_bytes // one_context.pages
    room = least.capacity.pages + (available - least.total_bytes) // (attention_workers * page)
    if least.total_bytes > available:
        remedies = _remedies(least_plan, quantize, least, room, expert_workers, available)
        alone = _least_plan(
            checkpoint, None, expert_workers, attention_workers, quantize, one_context
        )
        remedies += ["--speculate ngram"] * (alone.total_bytes <= available)
        raise UserError(_shortfall(least, available, remedies))

    if max_context is None:
        context = min(spec.max_context, max(context, _comfortable_context(room)))
    # Beyond one whole context, the pool leaves half of the spare memory to the rest of the host.
    wanted = max(2 * context, MIN_POOL_TOKENS) // PAGE_TOKENS
    pages = max(pages_for(context), min(wanted, room // 2))
    if kv_tokens is not None:
        if not (fewest := max_context or 2) <= kv_tokens <= room * PAGE_TOKENS:
            raise UserError(
                f"--kv-tokens is {kv_tokens}. It must hold a context and fit in the free memory: "
                f"choose a value from {fewest} to {room * PAGE_TOKENS}."
            )
        pages, context = pages_for(kv_tokens), min(context, kv_tokens)
    capacity = Capacity(pages, context, kv_dtype=kv_dtype)
    return replace(least, capacity=capacity, kv_bytes=pages * page)


def _least_plan(
    checkpoint: Checkpoint,
    draft: Checkpoint | None,
    experts: int | None,
    attention: int,
    quantize: Quantize,
    capacity: Capacity,
) -> Plan:
    spec = checkpoint.spec
    longest = replace(capacity, context=spec.max_context)
    own = resident_bytes(checkpoint, quantize) + buffer_bytes(spec, longest)
    page = page_bytes(spec, capacity.kv_dtype)
    if draft:
        own += resident_bytes(draft, quantize) + shard_bytes(draft, 0, 1, quantize)
        own += buffer_bytes(draft.spec, draft_capacity(draft.spec, longest))
        page += page_bytes(draft.spec, capacity.kv_dtype)
    count = 0 if experts is None else experts or 1
    shards = tuple(shard_bytes(checkpoint, index, count, quantize) for index in range(count))
    return Plan(
        capacity,
        attention_workers=attention,
        attention_bytes=own,
        kv_bytes=capacity.pages * page,
        expert_bytes=shards if experts else shards * attention,
    )


def _comfortable_context(pages: int) -> int:
    """A round number of tokens that leaves a tenth of the room unused."""
    return pages * PAGE_TOKENS * 9 // 10 // 1024 * 1024


def _remedies(
    least_plan: Callable[[Quantize, Capacity], Plan],
    quantize: Quantize,
    plan: Plan,
    room: int,
    experts: int | None,
    available: int,
) -> list[str]:
    """The settings of which each alone makes the model fit."""
    capacity = plan.capacity
    choices: tuple[Quantize, ...] = ("q8", "q4")
    found = [
        f"--quantize {choice}"
        for choice in choices
        if least_plan(choice, capacity).total_bytes <= available
    ]
    if least_plan(quantize, replace(capacity, kv_dtype="q8")).total_bytes <= available:
        found.insert(0, "--kv-dtype q8")
    if (shorter := _comfortable_context(room)) > 0:
        found.insert(0, f"--max-context {shorter}")
    experts_once = plan.expert_bytes if experts else plan.expert_bytes[:1]
    if replace(plan, attention_workers=1, expert_bytes=experts_once).total_bytes <= available:
        found.append("--attention-workers 1")
    return found


def _shortfall(plan: Plan, available: int, remedies: list[str]) -> str:
    kv = plan.attention_workers * plan.kv_bytes
    weights = plan.total_bytes - kv - RUNTIME_BYTES
    remedy = (
        f"It fits with {' or '.join(remedies)}."
        if remedies
        else "Free some memory, raise the container's limit, or choose a smaller file."
    )
    return (
        f"The model needs {plan.total_bytes / GB:.1f} GB of memory, but {available / GB:.1f} GB is "
        f"available: {weights / GB:.1f} for weights and buffers, {kv / GB:.1f} for the KV cache of "
        f"{plan.capacity.context} tokens and {RUNTIME_BYTES / GB:.1f} for Ray and Python. {remedy}"
    )
