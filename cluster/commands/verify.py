"""`moeray verify`."""

from pydoc_data.topics import topics
from typing import Annotated

import typer

from moeray.cluster.commands.flags import takes_settings
from moeray.cluster.settings import Settings
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.errors import UserError

CPU_FLAGS = {"model", "quantize", "kv_dtype", "deterministic", "threads", "isa"}
GPU_FLAGS = {"device", "gpu_memory", "gpu_layers", "cpu_layers", "hot_experts"}
TRADE_FLAGS = {"experts_per_token", "expert_scale", "deferred_experts"}


@takes_settings(heeds=CPU_FLAGS | GPU_FLAGS | TRADE_FLAGS)
def verify(
    settings: Settings,
    depth: Annotated[
        int, typer.Option(min=1, help="Tokens of prompt before the logits that are compared.")
    ] = 512,
) -> None:
    """Check that the model computes correctly on this machine.

    It compares every fast path with the CPU's plain one.
    With --experts-per-token, --expert-scale or --deferred-experts, it also measures that trade.
    It takes the other flags of `serve` too, and ignores them.
    """
    from moeray.cluster.planning.config import (  # other commands need no kernels
        ServerConfig,
        prepare,
    )
    from moeray.cluster.text import Tokenizer
    from moeray.cluster.verify import checks, losses, paths
    from moeray.kernels.cpu import ThreadPool
    from moeray.workers.engine.snapshot_places import FEWEST_TOKENS

    def depth_in(config: ServerConfig) -> int:
        """A shorter prompt would leave no snapshot to go on from."""
        return max(depth, FEWEST_TOKENS) if config.checkpoint.spec.has_sequence_state else depth

    def prepared(flags: set[str]) -> ServerConfig:
        given = settings.model_dump(include=flags)
        config = prepare(Settings(**given, expert_workers=0, no_images=True))  # it sends only text
        if (needed := paths.context_for(depth_in(config))) > config.card.context:
            raise UserError(
                f"Depth {depth} needs a context of {needed} tokens, but the model and this "
                f"machine's memory allow {config.card.context}. Lower --depth."
            )
        return config

    on_gpu = prepared(CPU_FLAGS | GPU_FLAGS | TRADE_FLAGS) if settings.gpus else None
    config = prepared(CPU_FLAGS | TRADE_FLAGS)
    text = "\n".join(topics.values())  # Python's own manual: real prose, and always at hand
    tokens = Tokenizer(config.card.vocabulary).encode(text)
    script = paths.script_at(tokens, depth_in(config))
    threads = ThreadPool(
        config.placement.of("attention")[0].cpus, settings.isa, settings.deterministic
    )
    print(
        f"{config.card.name} on {threads.isa}: logprob errors in nats, at {len(script.reply)} "
        f"tokens after {len(script.prompt)}\n\n{checks.HEADING}",
        flush=True,
    )
    failed = []
    for verdict in checks.verify(config, threads, script, on_gpu):
        print(verdict, flush=True)
        failed += [] if verdict.agrees else [verdict.path]
    if settings.trades != Trades():
        both = prepared(CPU_FLAGS | GPU_FLAGS), on_gpu or config
        sample = tokens[: min(losses.TEXT_TOKENS, *(each.card.context for each in both))]
        trained, traded = (checks.trial(each, threads, sample) for each in both)
        print("\n" + losses.report(trained, traded, sample))
    if failed:
        remedy = "Please report this table, with the model's name and the output of lscpu."
        if settings.trades != Trades():
            remedy = "A large trade amplifies rounding that much. Check again without it."
        raise UserError(f"These differ from the plain path: {', '.join(failed)}. {remedy}")
