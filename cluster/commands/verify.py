"""`moeray verify`."""

from pydoc_data.topics import topics
from typing import Annotated

import typer

from moeray.cluster.commands.flags import takes_settings
from moeray.cluster.settings import Settings
from moeray.workers.errors import UserError


@takes_settings
def verify(
    settings: Settings,
    depth: Annotated[int, typer.Option(min=1, help="Tokens before those compared.")] = 512,
) -> None:
    """Check that every fast path on the CPU gives the plain path's answer.

    Of serve's flags, it heeds --quantize, --threads and --isa.
    """
    from moeray.cluster.blueprint import prepare  # other commands need no kernels
    from moeray.cluster.text import Tokenizer
    from moeray.cluster.verify import checks, paths
    from moeray.kernels.cpu import Pool

    if settings.gpus:
        raise UserError("moeray verify checks only the CPU's paths. Drop the GPU's flags.")
    given = settings.model_dump(include={"model", "quantize", "threads", "isa"})
    blueprint = prepare(Settings(**given, expert_workers=0))
    if (needed := paths.context_for(depth)) > blueprint.card.context:
        raise UserError(
            f"Depth {depth} needs a context of {needed} tokens, but the model and this machine's "
            f"memory allow {blueprint.card.context}. Lower --depth."
        )
    text = "\n".join(topics.values())  # Python's own manual: real prose, and always at hand
    script = paths.script_at(Tokenizer(blueprint.card.vocabulary).encode(text), depth)
    pool = Pool(blueprint.placement.of("attention")[0].cpus, settings.isa)
    print(
        f"{blueprint.card.name} on {pool.isa}: logprob errors in nats, at {len(script.reply)} "
        f"tokens after {len(script.prompt)}\n\n{checks.HEADING}",
        flush=True,
    )
    failed = []
    for verdict in checks.verify(blueprint.checkpoint, settings.quantize, pool, script):
        print(verdict, flush=True)
        failed += [] if verdict.agrees else [verdict.path]
    if failed:
        raise UserError(
            f"These differ from the plain path: {', '.join(failed)}. "
            "Please report this table, with the model's name and the output of lscpu."
        )
