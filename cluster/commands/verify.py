"""`moeray verify`."""

from pydoc_data.topics import topics
from typing import Annotated

import typer

from moeray.cluster.commands.flags import takes_settings
from moeray.cluster.settings import Settings
from moeray.workers.checkpoints.trades import Trades
from moeray.workers.errors import UserError

CPU_FLAGS = {"model", "quantize", "kv_dtype", "deterministic", "threads", "isa"}
GPU_FLAGS = {"device", "gpu_memory", "gpu_layers", "hot_experts"}
TRADE_FLAGS = {"experts_per_token", "expert_scale", "deferred_experts"}


@takes_settings(heeds=CPU_FLAGS | GPU_FLAGS | TRADE_FLAGS)
def verify(
    settings: Settings,
    depth: Annotated[
        int, typer.Option(min=1, help="Tokens of prompt before the logits that are compared.")
    ] = 512,
) -> None:
    """Check that every fast path gives the answer of the CPU's plain path.

    With --experts-per-token, --expert-scale or --deferred-experts, it also measures that trade.
    It takes the other flags of `serve` too, and ignores them.
    """
    from moeray.cluster.planning.blueprint import (  # other commands need no kernels
        Blueprint,
        prepare,
    )
    from moeray.cluster.text import Tokenizer
    from moeray.cluster.verify import checks, losses, paths
    from moeray.kernels.cpu import Pool

    def prepared(flags: set[str]) -> Blueprint:
        blueprint = prepare(Settings(**settings.model_dump(include=flags), expert_workers=0))
        if (needed := paths.context_for(depth)) > blueprint.card.context:
            raise UserError(
                f"Depth {depth} needs a context of {needed} tokens, but the model and this "
                f"machine's memory allow {blueprint.card.context}. Lower --depth."
            )
        return blueprint

    on_gpu = prepared(CPU_FLAGS | GPU_FLAGS | TRADE_FLAGS) if settings.gpus else None
    blueprint = prepared(CPU_FLAGS | TRADE_FLAGS)
    text = "\n".join(topics.values())  # Python's own manual: real prose, and always at hand
    tokens = Tokenizer(blueprint.card.vocabulary).encode(text)
    script = paths.script_at(tokens, depth)
    pool = Pool(blueprint.placement.of("attention")[0].cpus, settings.isa, settings.deterministic)
    print(
        f"{blueprint.card.name} on {pool.isa}: logprob errors in nats, at {len(script.reply)} "
        f"tokens after {len(script.prompt)}\n\n{checks.HEADING}",
        flush=True,
    )
    failed = []
    for verdict in checks.verify(blueprint, pool, script, on_gpu):
        print(verdict, flush=True)
        failed += [] if verdict.agrees else [verdict.path]
    if settings.trades != Trades():
        both = prepared(CPU_FLAGS | GPU_FLAGS), on_gpu or blueprint
        sample = tokens[: min(losses.TEXT_TOKENS, *(each.card.context for each in both))]
        trained, traded = (checks.trial(each, pool, sample) for each in both)
        print("\n" + losses.report(trained, traded, sample))
    if failed:
        raise UserError(
            f"These differ from the plain path: {', '.join(failed)}. "
            "Please report this table, with the model's name and the output of lscpu."
        )
