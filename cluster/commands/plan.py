"""`moeray plan`."""

from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter

from moeray.cluster.commands.flags import takes_settings
from moeray.cluster.settings import Settings

# A server of a few years ago, for each of its cores.
CORE_GB_PER_SECOND = 7.0
CORE_TOPS = 0.2


def _size(text: str) -> int:
    return TypeAdapter(ByteSize).validate_python(text)


def _rate(help: str) -> typer.models.OptionInfo:
    return typer.Option(help=help, min=0.001)


@takes_settings
def plan(
    settings: Settings,
    memory: Annotated[
        int | None,
        typer.Option(parser=_size, metavar="SIZE", help="The host's RAM. Default: what is free."),
    ] = None,
    memory_bandwidth: Annotated[float | None, _rate("GB/s. Default: 7 for each thread.")] = None,
    cpu_tops: Annotated[float | None, _rate("8-bit. Default: 0.2 for each thread.")] = None,
    gpu_bandwidth: Annotated[float, _rate("GB/s.")] = 900,
    gpu_tflops: Annotated[float, _rate("In bfloat16.")] = 150,
    pcie_bandwidth: Annotated[float, _rate("GB/s.")] = 25,
) -> None:
    """Show what `serve` would put where, and how fast it could be, from the model's header.

    With --gpu-memory, no GPU needs to be there.
    """
    from moeray.cluster.blueprint import prepare  # other commands need no kernels
    from moeray.cluster.summary import summarize, summarize_rates
    from moeray.workers.rates import Speeds

    blueprint = prepare(settings, memory=memory, find_gpus=settings.gpu_memory is None)
    threads = settings.threads or len({c for seat in blueprint.placement.seats for c in seat.cpus})
    speeds = Speeds(
        memory=1e9 * (memory_bandwidth or CORE_GB_PER_SECOND * threads),
        cpu=1e12 * (cpu_tops or CORE_TOPS * threads),
        gpu_memory=1e9 * gpu_bandwidth,
        gpu=1e12 * gpu_tflops,
        pcie=1e9 * pcie_bandwidth,
    )
    print(summarize(blueprint), summarize_rates(blueprint, speeds), *blueprint.notices, sep="\n")
