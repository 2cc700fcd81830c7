"""Which host serves which of a call's token-expert pairs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from moeray.workers.errors import ExpertsUnavailable


def assign(
    pairs: Mapping[int, int], holders: Sequence[Sequence[str]], failing: Collection[str], turn: int
) -> dict[str, list[int]]:
    """Each host's experts, from each expert's count of pairs.

    An expert goes whole to one replica, so that its weights are read once: to the one with the
    least work so far. Those with no choice come first, and `turn` rotates the ties.
    """
    experts: dict[str, list[int]] = {}
    work: Counter[str] = Counter()
    for expert in sorted(pairs, key=lambda expert: (len(holders[expert]), -pairs[expert])):
        able = [host for host in holders[expert] if host not in failing]
        if not able:
            raise ExpertsUnavailable(f"No host answers for expert {expert}.")
        first = turn % len(able)
        host = min(able[first:] + able[:first], key=work.__getitem__)
        experts.setdefault(host, []).append(expert)
        work[host] += pairs[expert]
    return experts
