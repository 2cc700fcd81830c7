"""Everything that can be decided, or refused, before Ray starts and weights load."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeray.cluster.api.listener import is_loopback
from moeray.cluster.api.model import ModelCard
from moeray.cluster.placement import Placement, place
from moeray.cluster.planning.preflight import advice, require_room_on_nodes
from moeray.cluster.settings import Settings
from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.kernels.cpu import INVARIANT_ISAS, ISAS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.gguf_model import model_name
from moeray.workers.checkpoints.hub import Fetch, fetch_whole, resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.window import Window
from moeray.workers.errors import UserError
from moeray.workers.expert_shard import require_experts
from moeray.workers.gpu.cards import find_card
from moeray.workers.gpu.plan import GpuPlan
from moeray.workers.gpu.planner import plan_gpu
from moeray.workers.host_memory import NodeMemory, node_memory
from moeray.workers.models.spec import Routing
from moeray.workers.plan import Plan, plan_memory
from moeray.workers.speculation.vocabulary import require_same_tokens
from moeray.workers.topology import Topology, discover
from moeray.workers.trades import differences


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    card: ModelCard
    checkpoint: Checkpoint
    placement: Placement
    plan: Plan
    notices: tuple[str, ...]
    draft: Checkpoint | None = None

    @property
    def host_layers(self) -> Sequence[int]:
        """Those whose experts are in RAM."""
        if isinstance(self.plan, GpuPlan):
            return self.plan.host_layers
        return self.checkpoint.spec.expert_layers

    def ram_bytes(self) -> dict[str, int]:
        """Each worker's, with its KV pool full."""
        plan, placement = self.plan, self.placement
        experts = {seat.name: plan.expert_bytes[seat.index] for seat in placement.of("expert")}
        own = plan.attention_bytes + plan.kv_bytes + (0 if experts else sum(plan.expert_bytes[:1]))
        return experts | {seat.name: own for seat in placement.of("attention")}

    def bytes_to_load(self) -> dict[str, int]:
        """How much of the checkpoint each worker packs, for showing progress."""
        tensors = self.checkpoint.tensors
        layers = tuple(f"blk.{layer}." for layer in self.host_layers)
        routed = sum(t.nbytes for n, t in tensors.items() if "_exps." in n and n.startswith(layers))
        total = sum(tensor.nbytes for tensor in tensors.values())
        experts = {seat.name: routed // seat.count for seat in self.placement.of("expert")}
        own = total - routed if experts or self.settings.hosted else total
        own += sum(tensor.nbytes for tensor in self.draft.tensors.values()) if self.draft else 0
        return experts | {seat.name: own for seat in self.placement.of("attention")}


def prepare(
    settings: Settings,
    memory: int | None = None,
    *,
    topology: Topology | None = None,
    find_gpus: bool = True,
    fetch: Fetch = fetch_whole,
) -> Blueprint:
    """All but `settings` are for planning another machine, or a model that is not here."""
    _check_flags(settings)
    gpu_bytes = _gpu_bytes(settings, find_gpus)
    chat_template = _read_template(settings.chat_template)
    mtp = settings.speculate == "mtp"
    trained, vocabulary = open_checkpoint(resolve(settings.model, fetch, mtp), mtp)
    checkpoint = settings.trades.apply(trained)
    ChatTemplate(Tokenizer(vocabulary), chat_template)  # the router must be able to build these
    draft = _open_draft(settings.draft_model, vocabulary, fetch) if settings.draft_model else None

    topology = topology or discover()
    threads = settings.threads or topology.default_threads
    notices = []
    if threads > len(topology.cpus):
        notices.append(f"--threads {threads} is more than the CPUs; using {len(topology.cpus)}.")
    if not (settings.api_key or is_loopback(settings.host)):
        notices.append(f"Anyone who reaches {settings.host} can use the model. Set --api-key.")
    if settings.cache_size and not _can_write_in(settings.cache_dir):
        notices.append(f"No prefix can be saved in {settings.cache_dir}. Check --cache-dir.")
    if not (chat_template or vocabulary.chat_template):
        notices.append(
            "This model has no chat template, so only /v1/completions works. Give one with "
            "--chat-template."
        )
    if settings.hosted:
        require_experts(checkpoint)
    if (dense := not checkpoint.spec.expert_layers) and settings.expert_workers:
        notices.append("This model has no routed experts, so no expert worker starts.")
    placement = place(
        topology,
        threads=threads,
        attention_workers=len(settings.gpus) or settings.attention_workers,
        expert_workers=0 if settings.hosted or dense else settings.expert_workers,
        cache=settings.cache_size > 0,
        gpu=bool(settings.gpus),
    )
    notices += _trade_notices(settings, trained.spec.routing, checkpoint.spec.routing)
    plan = _plan(settings, checkpoint, draft, placement, gpu_bytes, memory)
    if draft and (reach := draft.spec.max_context) < plan.capacity.context:
        notices.append(f"The draft model takes {reach:,} tokens. Longer requests get no drafts.")
    if memory is None:
        notices += advice(placement)
    name = settings.served_model_name or _default_name(settings.model)
    context, vocab_size = plan.capacity.context, checkpoint.spec.vocab_size
    shifts = Window.of(context, settings.context_shift) is not None
    card = ModelCard(name, context, vocab_size, vocabulary, chat_template, shifts=shifts)
    blueprint = Blueprint(settings, card, checkpoint, placement, plan, tuple(notices), draft)
    require_room_on_nodes(placement, blueprint.ram_bytes(), _nodes(topology, memory))
    return blueprint


def require_isa(isa: str | None) -> None:
    if isa is not None and isa not in ISAS:
        raise UserError(f"This CPU cannot run --isa {isa}. Use one of: {', '.join(ISAS)}.")


def _check_flags(settings: Settings) -> None:
    require_isa(settings.isa)
    if settings.hosted and (settings.hot_experts or settings.transport != "auto"):
        raise UserError("Expert hosts are reached only by TCP. Drop hot_experts and transport.")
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


def _open_draft(model: str, target: Vocabulary, fetch: Fetch) -> Checkpoint:
    try:
        draft, vocabulary = open_checkpoint(resolve(model, fetch).absolute())
    except UserError as error:
        raise UserError(f"--speculate takes off, ngram, mtp or a draft model. {error}") from None
    require_same_tokens(target, vocabulary)
    return draft


def _trade_notices(settings: Settings, trained: Routing, traded: Routing) -> Iterator[str]:
    if changes := differences(trained, traded):
        yield (
            f"Answers will differ from the model's own: it runs with {'; '.join(changes)}. "
            "`moeray verify` with the same flags measures by how much."
        )
    if traded.deferred and not (settings.gpus or settings.hosted):
        yield "--deferred-experts gains no speed here: attention and the experts share their cores."


def _gpu_bytes(settings: Settings, find_gpus: bool) -> list[int] | None:
    """What every attention worker may use of its first GPU, its second..., if it has any."""
    gpus = settings.gpus
    if not gpus:
        if settings.gpu_memory or settings.gpu_layers or settings.hot_experts:
            raise UserError("--gpu-memory, --gpu-layers and --hot-experts need --device cuda.")
        return None
    if settings.attention_workers not in (1, len(gpus)):
        raise UserError("Name a GPU for each attention worker, as in --device cuda:0,cuda:1.")
    limits, count = settings.gpu_memory or (sys.maxsize,), len(gpus[0])
    if len(limits) not in (1, count):
        raise UserError(
            f"--gpu-memory has {len(limits)} sizes, but --device gives a worker {count} GPUs. "
            "Give one size, or one for each."
        )
    uses = Counter(gpu for worker in gpus for gpu in worker)
    free = {gpu: find_card(gpu).free_bytes if find_gpus else sys.maxsize for gpu in uses}
    return [
        min(min(limits[at % len(limits)], free[own[at]]) // uses[own[at]] for own in gpus)
        for at in range(count)
    ]


def _plan(
    settings: Settings,
    checkpoint: Checkpoint,
    draft: Checkpoint | None,
    placement: Placement,
    gpu_bytes: list[int] | None,
    memory: int | None,
) -> Plan:
    common: dict[str, Any] = {
        "draft": draft,
        "quantize": settings.quantize,
        "kv_dtype": settings.kv_dtype,
        "kv_tokens": settings.kv_tokens,
        "max_context": settings.max_context,
        "expert_workers": None if settings.hosted else len(placement.of("expert")),
        "attention_workers": len(placement.of("attention")),
        "available": memory,
    }
    if gpu_bytes is None:
        return plan_memory(checkpoint, **common)
    layers, hot = settings.gpu_layers, 0 if settings.hosted else settings.hot_experts
    return plan_gpu(checkpoint, gpu_bytes, gpu_layers=layers, hot_experts=hot, **common)


def _nodes(topology: Topology, memory: int | None) -> dict[int, NodeMemory]:
    """Another machine's memory is taken to be spread evenly."""
    if memory is None:
        return node_memory()
    each = memory // max(len(topology.memory_nodes), 1)
    return dict.fromkeys(topology.memory_nodes, NodeMemory(each, each))


def _read_template(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read the chat template: {error}. Give --chat-template a UTF-8 Jinja file."
        ) from error
    if "messages" not in source:
        raise UserError(f"{path} never uses `messages`. Give --chat-template a chat template.")
    return source


def _default_name(model: str) -> str:
    """A hub name as it is; of a path, only the part that names the model."""
    if not os.path.exists(given := os.path.expanduser(model)):
        return model
    path = Path(os.path.abspath(given))
    name = path.parent.name if path.suffix == ".safetensors" else model_name(path)
    return name.encode(errors="replace").decode()


def _can_write_in(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
