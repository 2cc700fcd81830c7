"""How many experts to leave on the disk, when they do not all fit in RAM."""

from collections.abc import Collection
from dataclasses import replace
from math import ceil

from moeray.workers.checkpoints.checkpoint import Checkpoint, is_routed, split_name
from moeray.workers.planning.choice import Choice
from moeray.workers.planning.plan import GB, Plan
from moeray.workers.planning.sizes import Sizes, largest

TOKEN_SECONDS = 1.0  # of reading, beyond which it is of no use
CONTEXT_SHARE = 1 / 16  # of the experts' places, which a longer context may take
FILLED_SHARE = 0.98  # of the memory, since other programs come and go


def stored_expert_bytes(checkpoint: Checkpoint, layers: Collection[int]) -> int:
    routed = ((name, tensor) for name, tensor in checkpoint.tensors.items() if is_routed(name))
    return sum(tensor.nbytes for name, tensor in routed if split_name(name)[0] in layers)


def disk_seconds(checkpoint: Checkpoint, plan: Plan) -> float:
    """For reading all the experts that are not in RAM."""
    spec = checkpoint.spec
    share = plan.disk_share(spec)
    return (
        share and share * stored_expert_bytes(checkpoint, plan.host_layers(spec)) / plan.disk_rate
    )


class DiskLimit:
    """Routing is taken to be even, which is the worst case."""

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes, lean: Choice, rate: float) -> None:
        """`lean` fits, and has no expert in RAM."""
        self._sizes, self._lean, self.rate = sizes, lean, rate
        self._experts, active = sizes.spec.routing.experts, sizes.spec.routing.active
        all_on_disk = replace(sizes.plan(lean), disk_rate=rate)
        self._token_seconds = disk_seconds(checkpoint, all_on_disk) * active / self._experts
        self.fewest = max(0, ceil(self._experts * (1 - TOKEN_SECONDS / self._token_seconds)))
        self.most = _most_resident(sizes, lean, sizes.available) or 0

    def with_room(self) -> Choice:
        """For the context to grow in. `filled` takes back what it has left."""
        return replace(self._lean, resident=max(self.fewest, int(self.most * (1 - CONTEXT_SHARE))))

    def excuse(self) -> str:
        """If `most` are too few."""
        share = 1 - self.most / self._experts
        enough = min(self.fewest, self._experts - 1)
        needed = self._sizes.plan(replace(self._lean, resident=enough)).total_bytes
        return (
            f"With {share:.0%} of the experts read from the disk at {self.rate / GB:.2g} GB/s, it "
            f"could give as few as {1 / (share * self._token_seconds):.2g} tokens a second. One a "
            f"second needs {needed / GB:.1f} GB. To run it anyway, add "
            f"--resident-experts {self.most}."
        )


def filled(sizes: Sizes, choice: Choice) -> Choice:
    most = _most_resident(sizes, choice, FILLED_SHARE * sizes.available)
    return replace(choice, resident=max(choice.resident or 0, most or 0))


def _most_resident(sizes: Sizes, choice: Choice, memory: float) -> int | None:
    return largest(
        range(sizes.spec.routing.experts),
        lambda count: sizes.plan(replace(choice, resident=count)).total_bytes <= memory,
    )
