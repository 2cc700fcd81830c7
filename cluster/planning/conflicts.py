"""Settings that this CPU, or other settings, rule out."""

from moeray.cluster.settings import Settings
from moeray.kernels.isa import INVARIANT_ISAS, ISAS
from moeray.workers.errors import UserError


def require_isa(isa: str | None) -> None:
    if isa is not None and isa not in ISAS:
        raise UserError(f"This CPU cannot run --isa {isa}. Use one of: {', '.join(ISAS)}.")


def require_compatible(settings: Settings) -> None:
    require_isa(settings.isa)
    if settings.hosted and settings.transport != "auto":
        raise UserError("Expert hosts are reached only by TCP. Drop transport.")
    if settings.hosted and settings.resident_experts is not None:
        raise UserError("Expert hosts keep their experts in RAM. Drop resident_experts.")
    if settings.transport == "object-ref" and settings.expert_workers == 0:
        raise UserError("--transport object-ref needs expert workers. Drop --expert-workers 0.")
    if settings.deferred_experts and any(len(cards) > 1 for cards in settings.gpus):
        raise UserError("Deferred experts cannot cross GPUs. Drop --deferred-experts or the split.")
    if not settings.deterministic:
        return
    if settings.gpus:
        raise UserError("--deterministic works only on the CPU. Drop it, or the GPU's flags.")
    if settings.isa not in (None, *INVARIANT_ISAS):
        raise UserError(
            f"--isa {settings.isa} rounds by the size of a step. With --deterministic, use one of: "
            f"{', '.join(INVARIANT_ISAS)}."
        )
    if settings.context_shift is not None:
        raise UserError(
            "--deterministic rules out --context-shift: a shifted request that is preempted "
            "resumes with other values. Drop one of them."
        )
