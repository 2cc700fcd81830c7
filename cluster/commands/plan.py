"""`moeray plan`."""

from typing import Annotated

import typer
from pydantic import ValidationError

from moeray.cluster.commands.flags import takes_settings
from moeray.cluster.settings import DeploySettings, Settings
from moeray.workers.errors import UserError

# A server of a few years ago.
CORES = 32
CORE_GB_PER_SECOND, SOCKET_GB_PER_SECOND = 7.0, 200.0
CORE_TOPS = 0.2


def _rate(help: str) -> typer.models.OptionInfo:
    return typer.Option(help=help, min=0.001)


@takes_settings()
def plan(
    settings: Settings,
    cores: Annotated[
        int | None,
        typer.Option(
            min=1, max=4096, help=f"Cores of the host that --memory describes. Default: {CORES}."
        ),
    ] = None,
    numa_nodes: Annotated[
        int | None, typer.Option(min=1, max=64, help="NUMA nodes of that host. Default: 1.")
    ] = None,
    expert_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RAM[:NODES[:GB/s]]",
            help="A further host for the experts, such as 256GB:2:200. Repeat it for each.",
        ),
    ] = None,
    memory_bandwidth: Annotated[
        float | None,
        _rate(
            "Assume this many GB/s from RAM. Default: measured; for another host, "
            f"{CORE_GB_PER_SECOND:g} a thread, up to {SOCKET_GB_PER_SECOND:g} a socket."
        ),
    ] = None,
    cpu_tops: Annotated[
        float | None,
        _rate(
            f"Assume this many 8-bit TOPS of the CPU. Default: measured; for another host, "
            f"{CORE_TOPS} for each thread."
        ),
    ] = None,
    gpu_bandwidth: Annotated[float, _rate("Assume this many GB/s from the GPU's memory.")] = 900,
    gpu_tflops: Annotated[float, _rate("Assume this many bfloat16 TFLOPS of the GPU.")] = 150,
    pcie_bandwidth: Annotated[float, _rate("Assume this many GB/s from RAM to the GPU.")] = 25,
    network_bandwidth: Annotated[float, _rate("Assume this many GB/s to the expert hosts.")] = 3,
) -> None:
    """Show what `serve` would put where, and how fast it could be.

    It reads only the model's header, and times this host's kernels for some seconds.
    With --gpu-memory, no GPU needs to be there.
    With --memory, this host is not looked at.
    """
    from moeray.cluster.planning.config import prepare  # other commands need no kernels
    from moeray.cluster.planning.described_hosts import ExpertHost, shares_of, topology_of
    from moeray.cluster.planning.summary import summarize, summarize_hosts, summarize_rates
    from moeray.kernels.ceilings import ceilings
    from moeray.kernels.cpu import ThreadPool
    from moeray.workers.checkpoints.hub_headers import hollow_copies
    from moeray.workers.machine.topology import discover
    from moeray.workers.planning.measured import MeasuredCosts
    from moeray.workers.planning.rates import Hosts, Speeds

    memory = settings.memory
    if memory is None and (cores or numa_nodes):
        raise UserError("--cores and --numa-nodes describe another host. Give its --memory too.")
    cores, numa_nodes = cores or settings.threads or CORES, numa_nodes or 1
    if cores < numa_nodes:
        raise UserError(f"{cores} cores are too few for {numa_nodes} NUMA nodes. Raise --cores.")
    try:
        hosts = [ExpertHost.parse(text) for text in expert_host or ()]
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--expert-host, its {first['loc'][0]}: {first['msg']}.") from None
    if hosts:
        settings = DeploySettings(**settings.model_dump(), expert_hosts=True)

    topology = discover() if memory is None else topology_of(cores, numa_nodes)
    with hollow_copies() as headers:
        config = prepare(
            settings,
            memory,
            topology=topology,
            find_gpus=settings.gpu_memory is None,
            fetch=headers,
        )
    cpus = sorted({cpu for member in config.placement.members for cpu in member.cpus})
    sockets = len({cpu.socket for cpu in topology.cpus})
    reading = 1e9 * min(CORE_GB_PER_SECOND * len(cpus), SOCKET_GB_PER_SECOND * sockets)
    arithmetic, costs = 1e12 * CORE_TOPS * len(cpus), None
    if memory is None and not (memory_bandwidth and cpu_tops):
        threads = ThreadPool(cpus, settings.isa, settings.deterministic)
        reading, arithmetic = ceilings(threads)
        if not (memory_bandwidth or cpu_tops):
            costs = MeasuredCosts(config.checkpoint, config.plan, threads)
    shares = shares_of(config, hosts) if hosts else []
    held = tuple((share.experts, 1e9 * share.host.bandwidth) for share in shares)
    speeds = Speeds(
        memory=1e9 * memory_bandwidth if memory_bandwidth else reading,
        cpu=1e12 * cpu_tops if cpu_tops else arithmetic,
        gpu_memory=1e9 * gpu_bandwidth,
        gpu=1e12 * gpu_tflops,
        pcie=1e9 * pcie_bandwidth,
        hosts=Hosts(held, 1e9 * network_bandwidth) if held else None,
    )
    print(summarize(config, numbered_cpus=memory is None), *summarize_hosts(shares), sep="\n")
    print(summarize_rates(config, speeds, costs), *config.notices, sep="\n")
