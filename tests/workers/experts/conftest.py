from contextlib import ExitStack

import pytest

from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.experts.mailbox import MailboxServer
from moeray.workers.experts.tcp.client import Table, TcpExperts
from moeray.workers.experts.tcp.server import HostServer
from tests.support.running import make_shard
from tests.workers.experts.calls import CPUS


@pytest.fixture(scope="module")
def checkpoint(models):
    return open_checkpoint(models.gguf("v3"))[0]


@pytest.fixture(scope="module")
def whole(checkpoint):
    return make_shard(checkpoint, ThreadPool(CPUS))


class Host:
    """All of a host's workers, in this process."""

    def __init__(self, checkpoint, experts, workers, slot_tokens, shares_cores):
        self.shards = [
            make_shard(
                checkpoint, ThreadPool(CPUS[:1], invariant=True), i, workers, experts=experts
            )
            for i in range(workers)
        ]
        self.siblings = [MailboxServer(shard, 1, 0, slot_tokens) for shard in self.shards[1:]]
        self.server = HostServer(self.shards[0], "127.0.0.1", shares_cores)
        self.address = self.server.address
        self.attach()

    def attach(self):
        self.server.attach([sibling.address for sibling in self.siblings])

    def hold(self, experts):
        for shard in self.shards:
            shard.hold(experts)

    def counted(self, name):
        return self.shards[0].counters()[name]

    def close(self):
        self.server.close()
        for sibling in self.siblings:
            sibling.close()


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield lambda thing: stack.callback(thing.close) and thing


@pytest.fixture
def start_host(checkpoint, closing):
    return lambda experts=None, workers=1, slot_tokens=None, shares_cores=True: closing(
        Host(checkpoint, experts, workers, slot_tokens, shares_cores)
    )


@pytest.fixture
def table_of(checkpoint):
    """A host holds what its first shard holds; a bare address, everything."""

    def table(*hosts, version=1):
        named = {f"host{index}": host for index, host in enumerate(hosts)}
        holders = [
            [name for name, h in named.items() if not isinstance(h, Host) or e in h.shards[0].held]
            for e in range(checkpoint.spec.routing.experts)
        ]
        return Table(version, {n: getattr(h, "address", h) for n, h in named.items()}, holders)

    return table


@pytest.fixture
def connect(checkpoint, closing, table_of):
    def connect(*hosts, invariant=False):
        experts = closing(TcpExperts(checkpoint.spec, invariant))
        experts.follow(table_of(*hosts))
        return experts

    return connect
