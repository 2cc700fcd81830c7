"""Settings that give up some accuracy for speed, by changing the model itself."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from moeray.workers.errors import UserError

if TYPE_CHECKING:  # every command imports this file, and few need NumPy
    from moeray.workers.checkpoints.checkpoint import Checkpoint
    from moeray.workers.spec import Routing


@dataclass(frozen=True)
class Trades:
    experts_per_token: int | None = None
    expert_scale: float | None = None
    deferred_experts: int = 0

    def apply(self, checkpoint: "Checkpoint") -> "Checkpoint":
        """They become part of its spec, which every worker, the plan and the cache key follow."""
        if self == Trades():
            return checkpoint
        if not checkpoint.spec.expert_layers:
            raise UserError(
                "This model has no routed experts. "
                "Drop --experts-per-token, --expert-scale and --deferred-experts."
            )
        if self.deferred_experts and checkpoint.spec.streams:
            raise UserError(
                "This model's experts join its residual streams through their own layer's gates. "
                "Drop --deferred-experts."
            )
        spec = replace(checkpoint.spec, routing=self._reroute(checkpoint.spec.routing))
        return replace(checkpoint, spec=spec)

    def _reroute(self, trained: "Routing") -> "Routing":
        active = self.experts_per_token or trained.active
        if trained.token_layers and active != trained.active:
            raise UserError(
                f"A table gives each token {trained.active} experts in this model's first layers. "
                "Drop --experts-per-token."
            )
        if active > (most := trained.experts // trained.groups * trained.kept_groups):
            raise UserError(f"A token can choose among {most} experts. Lower --experts-per-token.")
        if self.deferred_experts >= active:
            raise UserError(
                f"A token has {active} experts, and one must be on time. Lower --deferred-experts."
            )
        scale = self.expert_scale or trained.scale
        return replace(trained, active=active, scale=scale, deferred=self.deferred_experts)


def differences(trained: "Routing", traded: "Routing") -> list[str]:
    changes = {
        "active": f"{traded.active} experts per token, not {trained.active}",
        "scale": f"an expert scale of {traded.scale:g}, not {trained.scale:g}",
        "deferred": f"{traded.deferred} of each token's experts a layer late",
    }
    return [
        text for name, text in changes.items() if getattr(trained, name) != getattr(traded, name)
    ]
