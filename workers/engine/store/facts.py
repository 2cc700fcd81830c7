"""A model's settings as they go into its cache keys, format 1.

These names and values are stored on users' disks, whatever the code calls them. A mixer's `facts`
and `rope_facts` are part of the format. A new setting is left out while it has its old value.
"""

import dataclasses
import hashlib

from moeray.kernels.activation import SWIGLU, Activation
from moeray.workers.spec import (
    Facts,
    HyperConnections,
    ModelSpec,
    NgramTable,
    Routing,
    Streams,
    unless_default,
)


def model_facts(spec: ModelSpec) -> Facts:
    mixers = [mixer.facts(spec.mixers) for mixer in spec.mixers]
    alike = all(facts == mixers[0] for facts in mixers)
    tables = [_table_facts(table) for table in spec.tables]
    return {
        "architecture": spec.architecture,
        "vocab_size": spec.vocab_size,
        "hidden": spec.hidden,
        "layers": spec.layers,
        "dense_layers": spec.dense_layers,
        "max_context": spec.max_context,
        "norm_eps": spec.norm_eps,
        **(mixers[0] if alike else {"mixers": mixers}),
        "routing": _routing_facts(spec.routing),
    } | unless_default(
        embedding_scale=(spec.embedding_scale, 1.0),
        residual_scale=(spec.residual_scale, 1.0),
        logit_scale=(spec.logit_scale, 1.0),
        mtp=(spec.mtp, False),
        activation=(_activation_facts(spec.activation), _activation_facts(SWIGLU)),
        streams=(spec.streams and _stream_facts(spec.streams), None),
        table=(tables[0] if len(tables) == 1 else tables, []),
    )


def image_facts(spec: ModelSpec) -> Facts:
    """The sizing is left out, since an image's digest covers what that made of it."""
    assert spec.vision
    facts = dataclasses.asdict(spec.vision)
    del facts["sizing"], facts["most_tokens"]
    sections = {rope.sections for mixer in spec.mixers for rope in mixer.ropes()}
    return facts | {"sections": sorted(sections)}


def _activation_facts(activation: Activation) -> list[str]:
    return [f"{value:.6g}" for value in (activation.limit, activation.gain, activation.shift)]


def _stream_facts(streams: Streams | HyperConnections) -> list[object]:
    if isinstance(streams, Streams):
        return [streams.count, streams.rank]
    return [streams.count, streams.rounds, streams.eps, streams.head, streams.in_mtp]


def _table_facts(table: NgramTable) -> Facts:
    return {
        "layer": table.layer,
        "multipliers": table.multipliers,
        "head_starts": table.head_starts,
        "head_rows": table.head_rows,
        "head_dims": table.head_dims,
        "taps": table.taps,
        "end_token": table.end_token,
    } | unless_default(
        restarts=(table.restarts, True),
        token_map=(table.token_map and hashlib.sha256(table.token_map).hexdigest(), b""),
    )


def _routing_facts(routing: Routing) -> Facts:
    return {
        "experts": routing.experts,
        "active": routing.active,
        "scoring": routing.scoring,
        "normalize": routing.normalize,
    } | unless_default(
        scale=(routing.scale, 1.0),
        groups=(routing.groups, 1),
        kept_groups=(routing.kept_groups, 1),
        group_best=(routing.group_best, 1),
        deferred=(routing.deferred, 0),
        token_layers=(routing.token_layers, 0),
    )
