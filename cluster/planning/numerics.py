"""Which of a server's settings go into its cache keys."""

from moeray.cluster.settings import Settings
from moeray.workers.engine.store.fingerprint import Numerics


def numerics_of(settings: Settings, isa: str, expert_workers: int) -> Numerics:
    """`expert_workers` counts those on this host."""
    return Numerics(
        quantize=settings.quantize,
        kv_dtype=settings.kv_dtype,
        on_gpu=bool(settings.gpus),
        invariant_isa=isa if settings.deterministic else None,
        expert_slices=expert_workers or settings.expert_workers or 1,
        hosted_experts=settings.hosted,
    )
