"""Which host should hold which experts. An expert's id stands for it in every layer."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from moeray.workers.errors import UserError


@dataclass(frozen=True)
class Room:
    experts: int  # that fit in the host's memory
    bandwidth: float


def assign(
    experts: int, rooms: Mapping[str, Room], held: Mapping[str, Set[int]], replicas: int = 1
) -> dict[str, frozenset[int]]:
    """Shares follow bandwidth as far as memory allows, and an expert stays where it is if it can.

    Each expert gets `replicas` holders, or as many as there is room for.
    """
    if (fit := sum(room.experts for room in rooms.values())) < experts:
        raise UserError(
            f"The expert hosts have memory for {fit} of the {experts} experts. Add a host."
        )
    quotas = _quotas(experts, rooms, replicas)
    shares: dict[str, set[int]] = {host: set() for host in sorted(rooms)}

    def give(expert: int, hosts: list[str]) -> bool:
        if hosts := [host for host in hosts if expert not in shares[host]]:
            shares[max(hosts, key=lambda host: quotas[host] - len(shares[host]))].add(expert)
        return bool(hosts)

    def keepers(expert: int) -> list[str]:
        return [h for h in shares if expert in held.get(h, ()) and len(shares[h]) < quotas[h]]

    for _ in range(replicas):
        for expert in [expert for expert in range(experts) if not give(expert, keepers(expert))]:
            give(expert, [host for host in shares if len(shares[host]) < rooms[host].experts])
    return {host: frozenset(share) for host, share in shares.items()}


def _quotas(experts: int, rooms: Mapping[str, Room], replicas: int) -> dict[str, int]:
    """Each copy goes to the host that would be the first to finish reading."""
    quotas = dict.fromkeys(sorted(rooms), 0)
    for _ in range(experts * replicas):
        if hosts := [host for host in quotas if quotas[host] < min(rooms[host].experts, experts)]:
            quotas[min(hosts, key=lambda host: (quotas[host] + 1) / rooms[host].bandwidth)] += 1
    return quotas
