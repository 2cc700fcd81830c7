"""Everything that can be decided, or refused, before Ray starts and weights load."""

from dataclasses import dataclass
from pathlib import Path

from moeray.cluster.api.model import ModelCard
from moeray.cluster.listener import is_loopback
from moeray.cluster.placement import Placement, place
from moeray.cluster.settings import Settings
from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.kernels.cpu import ISAS
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.errors import UserError
from moeray.workers.plan import Plan, plan_memory
from moeray.workers.topology import discover


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    card: ModelCard
    checkpoint: Checkpoint
    placement: Placement
    plan: Plan
    notices: tuple[str, ...]

    def bytes_to_load(self) -> dict[str, int]:
        """How much of the checkpoint each worker packs, for showing progress."""
        tensors = self.checkpoint.tensors
        routed = sum(tensor.nbytes for name, tensor in tensors.items() if "_exps." in name)
        total = sum(tensor.nbytes for tensor in tensors.values())
        experts = {seat.name: routed // seat.count for seat in self.placement.of("expert")}
        own = total - routed if experts else total
        return experts | {seat.name: own for seat in self.placement.of("attention")}


def prepare(settings: Settings) -> Blueprint:
    if settings.isa is not None and settings.isa not in ISAS:
        raise UserError(f"This CPU cannot run --isa {settings.isa}. Use one of: {', '.join(ISAS)}.")
    if settings.transport == "object-ref" and settings.expert_workers == 0:
        raise UserError("--transport object-ref needs expert workers. Drop --expert-workers 0.")
    chat_template = _read_template(settings.chat_template)
    checkpoint, vocabulary = open_checkpoint(resolve(settings.model).absolute())
    ChatTemplate(Tokenizer(vocabulary), chat_template)  # the router must be able to build these

    topology = discover()
    threads = settings.threads or topology.default_threads
    notices = []
    if threads > len(topology.cpus):
        notices.append(f"--threads {threads} is more than the CPUs; using {len(topology.cpus)}.")
    if not (settings.api_key or is_loopback(settings.host)):
        notices.append(f"Anyone who reaches {settings.host} can use the model. Set --api-key.")
    placement = place(
        topology,
        threads=threads,
        attention_workers=settings.attention_workers,
        expert_workers=settings.expert_workers,
        cache=settings.cache_size > 0,
    )
    plan = plan_memory(
        checkpoint,
        quantize=settings.quantize,
        max_context=settings.max_context,
        expert_workers=len(placement.of("expert")),
        attention_workers=settings.attention_workers,
    )
    name = settings.served_model_name or _default_name(settings.model)
    context, vocab_size = plan.capacity.context, checkpoint.spec.vocab_size
    card = ModelCard(name, context, vocab_size, vocabulary, chat_template)
    return Blueprint(settings, card, checkpoint, placement, plan, tuple(notices))


def _read_template(path: Path | None) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path else None
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read the chat template: {error}. Give --chat-template a Jinja file."
        ) from error


def _default_name(model: str) -> str:
    """A hub name as it is; of a path, only the last part."""
    path = Path(model)
    name = path.absolute().name.removesuffix(".gguf") if path.exists() else model
    return name.encode(errors="replace").decode()
