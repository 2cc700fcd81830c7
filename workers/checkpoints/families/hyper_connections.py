"""The settings of residual streams that mix."""

from typing import Any, Literal

from moeray.workers.checkpoints.files import Fields
from moeray.workers.spec import HyperConnections

_MOST_STREAMS, _MOST_ROUNDS = 4, 1000


def hyper_connections(
    config: Fields, head: Literal["learned", "mean", "lagging"]
) -> HyperConnections:
    count, rounds = config.positive("hc_mult", 4), config.positive("hc_sinkhorn_iters", 20)
    if not 1 < count <= _MOST_STREAMS:
        raise config.invalid("hc_mult", f"from 2 to {_MOST_STREAMS}")
    if rounds > _MOST_ROUNDS:
        raise config.invalid("hc_sinkhorn_iters", f"at most {_MOST_ROUNDS}")
    if (eps := config.get("hc_eps", float, 1e-6)) < 0:
        raise config.invalid("hc_eps", "zero or more")
    return HyperConnections(count, rounds, eps, head)


def hyper_connections_from_gguf(keys: Fields) -> dict[str, Any]:
    own = keys.under("hyper_connection")
    return {
        "hc_mult": own.positive("count"),
        "hc_sinkhorn_iters": own.positive("sinkhorn_iterations"),
        "hc_eps": own.get("epsilon", float),
    }


# As transformers has them in memory.
TENSOR_NAMES = {
    f"{sublayer}_hc.{part}": f"hc_{sublayer}_{part}"
    for sublayer in ("attn", "ffn")
    for part in ("fn", "base", "scale")
}
