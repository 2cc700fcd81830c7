"""Whether attention runs in FlashInfer or in Triton, and why. A plan asks too, so without torch."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from moeray.kernels.gpu.toolchain import Architecture, Obstacle, obstacle_for
from moeray.kernels.kv import KvDtype


@dataclass(frozen=True)
class HeadShape:
    """Of attention over all the cached rows."""

    count: int
    value_dims: int
    rope_dims: int | None = None  # absorbed MLA's

    @property
    def refusal(self) -> str | None:
        """What FlashInfer needs, if it is not this."""
        dims, rope = self.value_dims, self.rope_dims
        if rope is None:
            return None if dims in (64, 128, 256) else f"heads of 64, 128 or 256 values, not {dims}"
        if 128 % self.count:  # at some lengths, its tiles drop a key of a token that they split
            return f"a head count that divides 128, not {self.count}"
        if dims % 128 or rope % 64:
            return f"latents in multiples of 128 and rope in those of 64, not {dims} and {rope}"
        return None


# Attention that only Triton has goes by what sets it apart, such as "an indexer".
AttentionKind: TypeAlias = HeadShape | str


@dataclass(frozen=True)
class Backend:
    kernels: Literal["flashinfer", "triton"]
    reason: str  # for people, in whole sentences
    remedy: str | None = None
    fallback: bool = False  # Triton stands in for FlashInfer

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}" if self.remedy else self.reason

    @classmethod
    def despite(cls, *obstacles: Obstacle) -> "Backend":
        causes = ", and ".join(each.cause for each in obstacles)
        remedy = " ".join(each.remedy for each in obstacles if each.remedy)
        reason = f"Attention uses slower Triton kernels, because {causes}."
        return cls("triton", reason, remedy or None, fallback=True)


def only_in_triton(kind: AttentionKind) -> str | None:
    """What about it FlashInfer is never asked to do."""
    if isinstance(kind, str):
        return kind
    return "latents without rope" if kind.rope_dims == 0 else None


def choose_backend(
    kind: AttentionKind, kv_dtype: KvDtype, architecture: Architecture | None
) -> Backend:
    """Without the `architecture` of a card, it is for another host, and looks at nothing here."""
    if feature := only_in_triton(kind):
        return Backend("triton", f"Attention with {feature} always uses Triton kernels.")
    assert isinstance(kind, HeadShape)
    if kind.refusal:
        return Backend.despite(Obstacle(f"FlashInfer needs {kind.refusal}"))
    obstacles = []
    if kv_dtype != "bf16":
        cause = f"FlashInfer cannot read --kv-dtype {kv_dtype}"
        obstacles.append(Obstacle(cause, "Use --kv-dtype bf16 if the context then fits."))
    if architecture and (obstacle := obstacle_for(architecture)):
        obstacles.append(obstacle)
    if obstacles:
        return Backend.despite(*obstacles)
    proviso = "" if architecture else ", if that host has it, and nvcc or its prebuilt kernels"
    return Backend("flashinfer", f"Attention uses FlashInfer{proviso}.")
