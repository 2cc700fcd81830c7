"""What a user should hear about settings that are allowed, but may not do what was meant."""

import os
from collections.abc import Iterator
from pathlib import Path

from moeray.cluster.api.http.listener import is_loopback
from moeray.cluster.placement import Placement
from moeray.cluster.settings import Settings
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.trades import differences
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.experts.slices import imbalance, is_even
from moeray.workers.machine.topology import Topology
from moeray.workers.planning.paging import disk_seconds
from moeray.workers.planning.plan import GB, Plan
from moeray.workers.spec import ModelSpec, Routing


def host_notices(settings: Settings, topology: Topology) -> Iterator[str]:
    if (threads := settings.threads or 0) > len(topology.cpus):
        yield f"--threads {threads} is more than the CPUs; using {len(topology.cpus)}."
    if settings.gpus and settings.transport == "object-ref":
        yield "A GPU writes to mailboxes, so --transport object-ref applies only to --cpu-layers."
    keyless = settings.no_api_key or not (settings.api_key or settings.api_key_file)
    if keyless and not is_loopback(settings.host):
        yield (
            f"Anyone who reaches {settings.host} can use the model."
            if settings.no_api_key
            else f"To listen on {settings.host}, `serve` needs --api-key, or --no-api-key."
        )
    if keyless and "*" in settings.allow_origin:
        yield "Any web page that you open can use the model. Name your app's origin, or set a key."
    if settings.cache_size != 0 and not _can_write_in(settings.cache_dir):
        yield f"No prefix can be saved in {settings.cache_dir}. Check --cache-dir."


def model_notices(settings: Settings, spec: ModelSpec, vocabulary: Vocabulary) -> Iterator[str]:
    if not (settings.chat_template or vocabulary.chat_template):
        yield (
            "This model has no chat template, so only /v1/completions works. Give one with "
            "--chat-template."
        )
    if settings.expert_workers and not spec.expert_layers:
        yield "This model has no routed experts, so no expert worker starts."


def draft_notices(settings: Settings, checkpoint: Checkpoint) -> Iterator[str]:
    if not (settings.speculate or settings.drafts):
        yield (
            "Drafts are off, since on a GPU they can change a seeded reply. --speculate ngram "
            "turns them on, which speeds up replies that copy from their prompts."
        )
    if checkpoint.unused_mtp:
        yield (
            "This model has a multi-token prediction layer, which lies unused. --speculate mtp "
            "drafts with it, and takes the memory of one more layer."
        )


def disk_notices(checkpoint: Checkpoint, plan: Plan) -> Iterator[str]:
    spec = checkpoint.spec
    if share := plan.disk_share(spec):
        whole = disk_seconds(checkpoint, plan)
        stored, seconds = whole * plan.disk_rate, whole * spec.routing.active / spec.routing.experts
        yield (
            f"{share:.0%} of the experts ({stored / GB:.1f} GB) are not in RAM. Reading them at "
            f"{plan.disk_rate / GB:.2g} GB/s takes up to {1000 * seconds:.0f} ms for each new "
            f"token, and {whole:.1f} s for each step of a prompt."
        )


def slice_notices(checkpoint: Checkpoint, placement: Placement) -> Iterator[str]:
    experts = placement.of("expert")
    if any(m.memory_nodes for m in experts) and not is_even(checkpoint, len(experts)):
        yield (
            f"The experts are too narrow for {len(experts)} even slices: the busiest worker gets "
            f"{imbalance(checkpoint, len(experts)):.2f} times its share of a token. A lower "
            "--expert-workers may decode faster."
        )


def trade_notices(settings: Settings, trained: Routing, traded: Routing) -> Iterator[str]:
    if changes := differences(trained, traded):
        yield (
            f"Answers will differ from the model's own: it runs with {'; '.join(changes)}. "
            "`moeray verify` with the same flags measures by how much."
        )
    if traded.deferred and not (settings.gpus or settings.hosted):
        yield "--deferred-experts gains no speed here: attention and the experts share their cores."


def _can_write_in(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
