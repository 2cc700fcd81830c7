"""From settings to all that the workers are given."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from moeray.cluster.api.model import Defaults, ModelCard
from moeray.cluster.placement import Placement, place
from moeray.cluster.planning.conflicts import require_compatible
from moeray.cluster.planning.gpu_memory import (
    find_cards,
    gpu_nodes,
    require_gpu_flags_agree,
    usable_gpu_bytes,
)
from moeray.cluster.planning.notices import (
    disk_notices,
    draft_notices,
    host_notices,
    model_notices,
    slice_notices,
    trade_notices,
)
from moeray.cluster.planning.preflight import advice, overfull_nodes, require_room_on_nodes
from moeray.cluster.planning.room import Room
from moeray.cluster.saved_text import read_file
from moeray.cluster.settings import Settings
from moeray.cluster.status import Status
from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.cluster.text.rendering.abilities import shows_pictures
from moeray.kernels.gpu.backend import Backend, choose_backend
from moeray.kernels.gpu.toolchain import Architecture
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.gguf_names import model_name
from moeray.workers.checkpoints.hub import Fetch, fetch_whole, resolve
from moeray.workers.checkpoints.hub_headers import hollow_copies
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.context_shift import ContextShift
from moeray.workers.errors import UserError
from moeray.workers.experts.disk import USUAL_RATE, disk_rate
from moeray.workers.experts.shard import require_experts
from moeray.workers.experts.slices import is_even
from moeray.workers.machine.cards import Card
from moeray.workers.machine.topology import Topology, discover
from moeray.workers.planning.paging import stored_expert_bytes
from moeray.workers.planning.plan import GB, Plan
from moeray.workers.planning.planner import make_plan
from moeray.workers.spec import ModelSpec
from moeray.workers.speculation.vocabulary import require_same_tokens
from moeray.workers.vision.tiles import capped


@dataclass(frozen=True)
class ServerConfig:
    settings: Settings
    card: ModelCard
    checkpoint: Checkpoint
    placement: Placement
    plan: Plan
    notices: tuple[str, ...]
    draft: Checkpoint | None
    memory: int  # that it may use
    gpu_bytes: list[int]
    attention: tuple[Backend, ...]  # on the GPUs

    def replan(self, checkpoint: Checkpoint, settings: Settings) -> Plan:
        rate = self.plan.disk_rate or USUAL_RATE
        planner = _planner(checkpoint, self.draft, self.gpu_bytes, lambda: rate)
        return planner(settings, self.placement, self.memory)

    @property
    def host_layers(self) -> Sequence[int]:
        return self.plan.host_layers(self.checkpoint.spec)

    def ram_bytes(self) -> dict[str, int]:
        return _ram_bytes(self.plan, self.placement)

    def bytes_to_load(self) -> dict[str, int]:
        """How much of the checkpoint each worker packs, for showing progress."""
        tensors = self.checkpoint.tensors
        routed = stored_expert_bytes(self.checkpoint, self.host_layers)
        total = sum(tensor.nbytes for tensor in tensors.values())
        resident = round(routed * (1 - self.plan.disk_share(self.checkpoint.spec)))
        experts = {member.name: resident // member.count for member in self.placement.of("expert")}
        own = total - routed + (0 if experts or self.settings.hosted else resident)
        own += sum(tensor.nbytes for tensor in self.draft.tensors.values()) if self.draft else 0
        return experts | {member.name: own for member in self.placement.of("attention")}


def prepare(
    settings: Settings,
    memory: int | None = None,
    *,
    topology: Topology | None = None,
    find_gpus: bool = True,
    fetch: Fetch | None = None,
    running: Sequence[Status] = (),
) -> ServerConfig:
    """`running` has the workers that it replaces. The rest plan another machine or an absent model.

    Without `fetch`, a model is downloaded, unless its headers show that it would be refused.
    """
    if fetch is None:
        again = partial(
            prepare, settings, memory, topology=topology, find_gpus=find_gpus, running=running
        )
        with hollow_copies() as headers:
            config = again(fetch=headers)
            return again(fetch=partial(fetch_whole, headers)) if headers.repos else config
    require_compatible(settings)
    require_gpu_flags_agree(settings)
    cards = find_cards(settings) if find_gpus else {}
    cards_here = cards if memory is None else {}
    gpu_bytes = usable_gpu_bytes(settings, cards, running)
    chat_template = _read_template(settings.chat_template)
    mtp, images = settings.speculate == "mtp", not settings.no_images
    trained, vocabulary = open_checkpoint(resolve(settings.model, fetch, mtp, images), mtp, images)
    template = ChatTemplate(Tokenizer(vocabulary), chat_template)  # as the router must be able to
    checkpoint = _with_vision(settings.trades.apply(trained), settings, template)
    draft = _open_draft(settings.draft_model, vocabulary, fetch) if settings.draft_model else None

    topology = topology or discover()
    if settings.hosted:
        require_experts(checkpoint)
    holds_experts = checkpoint.spec.expert_layers and not settings.hosted
    placed = partial(
        place,
        topology,
        threads=settings.threads or topology.default_threads,
        attention_workers=len(settings.gpus) or settings.attention_workers,
        expert_workers=settings.expert_workers if holds_experts else 0,
        cache=settings.cache_size != 0,
        # Under --deterministic the count of slices is in the prefix cache's keys.
        is_even=lambda count: settings.deterministic or is_even(checkpoint, count),
    )
    placement = placed(gpu_nodes=gpu_nodes(settings, cards_here))
    room = (
        Room.here(settings.memory, running) if memory is None else Room.described(memory, topology)
    )
    rate = cache(lambda: disk_rate(checkpoint) if memory is None else USUAL_RATE)
    planned = _planner(checkpoint, draft, gpu_bytes, rate)
    plan = planned(settings, placement, room.available)
    if plan.cpu_layers:  # which need all the cores
        placement = placed()
        plan = planned(settings, placement, room.available)
    while plan.resident is not None and settings.resident_experts is None:  # it fills all nodes
        if not (full := overfull_nodes(placement, _ram_bytes(plan, placement), room.nodes)):
            break
        excess = max(needed - room.nodes[node].available for node, needed in full.items())
        plan = planned(settings, placement, plan.total_bytes - excess * len(room.nodes))

    notices = [
        *host_notices(settings, topology),
        *model_notices(settings, checkpoint.spec, vocabulary),
        *draft_notices(settings, checkpoint),
        *disk_notices(checkpoint, plan),
        *slice_notices(checkpoint, placement),
        *trade_notices(settings, trained.spec.routing, checkpoint.spec.routing),
    ]
    if plan.cpu_layers and settings.cpu_layers is None:
        whole = settings.model_copy(update={"cpu_layers": 0, "max_context": plan.capacity.context})
        try:
            planned(whole, placement, room.available)
        except UserError as why:
            notices.append(
                f"The first {plan.cpu_layers} layers run on the CPU, which is slower. {why}"
            )
    if draft and (reach := draft.spec.max_context) < plan.capacity.context:
        notices.append(f"The draft model takes {reach:,} tokens. Longer requests get no drafts.")
    if memory is None:
        notices += advice(placement, plan.object_store_bytes)

    name, *aliases = settings.served_model_name or [_default_name(settings.model)]
    context, vocab_size = plan.capacity.context, checkpoint.spec.vocab_size
    shifts = ContextShift.of(checkpoint.spec, context, settings.context_shift) is not None
    card = ModelCard(
        name,
        context,
        vocab_size,
        vocabulary,
        chat_template,
        shifts=shifts,
        aliases=tuple(aliases),
        defaults=_defaults(settings),
        vision=checkpoint.spec.vision,
        why_no_vision=checkpoint.spec.why_no_vision,
    )
    config = ServerConfig(
        settings,
        card,
        checkpoint,
        placement,
        plan,
        tuple(notices),
        draft,
        room.available,
        gpu_bytes,
        _attention(checkpoint.spec, plan, cards_here),
    )
    require_room_on_nodes(placement, config.ram_bytes(), room.nodes)
    return config


def _with_vision(checkpoint: Checkpoint, settings: Settings, template: ChatTemplate) -> Checkpoint:
    spec, vision = checkpoint.spec, checkpoint.spec.vision
    if settings.no_images:
        why = "This server was started with --no-images."
    elif vision and not shows_pictures(template, vision.placeholder):
        why = "The chat template has no place for an image. Give --chat-template one that has."
    elif vision and settings.image_max_tokens:
        vision = capped(vision, settings.image_max_tokens)
        return replace(checkpoint, spec=replace(spec, vision=vision))
    else:
        return checkpoint
    return replace(checkpoint, spec=replace(spec, vision=None, why_no_vision=why), tower=None)


def _ram_bytes(plan: Plan, placement: Placement) -> dict[str, int]:
    """Each worker's, with its KV pool full."""
    experts = {member.name: plan.expert_bytes[member.index] for member in placement.of("expert")}
    own = plan.attention_bytes + plan.kv_bytes + (0 if experts else sum(plan.expert_bytes[:1]))
    return experts | {member.name: own for member in placement.of("attention")}


def _attention(spec: ModelSpec, plan: Plan, cards: Mapping[int, Card]) -> tuple[Backend, ...]:
    """Without `cards`, for another host."""
    kinds = spec.attention_kinds if plan.cards else []
    architectures: list[Architecture | None] = [card.architecture for card in cards.values()]
    found = (
        choose_backend(kind, plan.capacity.kv_dtype, architecture)
        for kind in kinds
        for architecture in architectures or [None]
    )
    return tuple(dict.fromkeys(found))


def _defaults(settings: Settings) -> Defaults:
    return Defaults(
        sampling=settings.sampling,
        max_tokens=settings.max_tokens,
        thinking={"on": True, "off": False}.get(settings.reasoning),
        thinking_budget=settings.reasoning_budget,
        effort=settings.reasoning_effort,
    )


def _open_draft(model: str, target: Vocabulary, fetch: Fetch) -> Checkpoint:
    try:
        draft, vocabulary = open_checkpoint(resolve(model, fetch, images=False), images=False)
    except UserError as error:
        raise UserError(f"--speculate takes off, ngram, mtp or a draft model. {error}") from None
    require_same_tokens(target, vocabulary)
    if draft.spec.has_sequence_state:
        raise UserError(f"{model} has recurrent layers, so it cannot draft. Use --speculate ngram.")
    return draft


def _planner(
    checkpoint: Checkpoint,
    draft: Checkpoint | None,
    gpu_bytes: list[int],
    rate: Callable[[], float],
) -> Callable[[Settings, Placement, int], Plan]:
    """For trying a model with several settings, placements and sizes of memory."""

    def plan(settings: Settings, placement: Placement, memory: int) -> Plan:
        cores = min(len(member.cpus) for member in placement.of("attention"))
        return make_plan(
            checkpoint,
            gpu_bytes,
            draft=draft,
            quantize=settings.quantize,
            kv_dtype=settings.kv_dtype,
            kv_tokens=settings.kv_tokens,
            max_context=settings.max_context,
            gpu_layers=settings.gpu_layers,
            hot_experts=settings.hot_experts,
            cpu_layers=settings.cpu_layers,
            expert_workers=None if settings.hosted else len(placement.of("expert")),
            attention_workers=len(placement.of("attention")),
            cores=1 if settings.hosted else cores,  # nothing is known of the hosts' speed
            available=memory,
            resident_experts=settings.resident_experts,
            disk_rate=lambda: GB * (settings.disk_bandwidth or 0) or rate(),
        )

    return plan


def _read_template(path: Path | None) -> str | None:
    if path is None:
        return None
    source = read_file(path, "The chat template")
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
