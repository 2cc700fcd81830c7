"""Embeddings of n-grams, from a table on disk. Their rows follow from the token ids alone."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import RING_ROWS, Ops, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.mixers.mixer import by_head
from moeray.workers.models.residual import StreamNorms
from moeray.workers.models.step import Span
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import ModelSpec, NgramTable, SequenceArray, Weight


def table_tensors(spec: ModelSpec, table: NgramTable) -> dict[str, Weight]:
    """All but the table itself."""
    wide = spec.residual_dims
    return {
        "ple_key": Weight(wide, table.dims),
        "ple_value": Weight(spec.hidden, table.dims),
        "ple_conv1d": Weight(1, wide * table.taps),
        **{f"ple_norm_{part}": Weight(1, wide) for part in ("key", "query", "conv")},
    }


def table_arrays(spec: ModelSpec, table: NgramTable) -> dict[str, SequenceArray]:
    return {"ngram_history": SequenceArray(RING_ROWS, spec.residual_dims, table.reach)}


def table_rows(
    table: NgramTable, before: Sequence[int], tokens: Sequence[int]
) -> NDArray[np.int64]:
    """[tokens, heads]. `before` ends with the tokens that precede them, if any do."""
    known = table.longest - 1
    ids = np.array([table.end_token] * known + [*before[-known:], *tokens], np.int64)
    newest = len(ids) - len(tokens)
    hashes, ended = [ids[newest:] * table.multipliers[0]], np.zeros(len(tokens), bool)
    for age, multiplier in enumerate(table.multipliers[1:], 1):
        earlier = ids[newest - age : len(ids) - age]
        ended |= earlier == table.end_token
        hashes.append(hashes[-1] ^ np.where(ended, table.end_token, earlier) * multiplier)
    heads = np.stack(hashes[1:], axis=1).repeat(len(table.head_rows) // known, axis=1)
    return heads % table.head_rows + table.head_starts


class NgramLayer:
    def __init__(
        self, weights: WeightSource, table: NgramTable, state: Mapping[str, Tensor]
    ) -> None:
        self._spec, self._table, self._history = weights.spec, table, state["ngram_history"]
        self._disk, weights = weights.table(), weights.layer(table.layer)
        self._key, self._value = weights.matrix("ple_key"), weights.matrix("ple_value")
        self._key_norms, self._query_norms, self._input_norms = (
            StreamNorms(weights, f"ple_norm_{part}") for part in ("key", "query", "conv")
        )
        self._taps = weights.constant(weights.floats("ple_conv1d").reshape(-1, table.taps).T)

    def look_up(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The step's embeddings. The disk then starts on as many of the tokens that follow."""
        table, known = self._table, self._table.longest - 1
        if any(len(span.text) < span.start for span in spans):
            raise ValueError("A span needs its `text`, to find its n-grams.")

        def rows(span: Span, start: int, tokens: Sequence[int]) -> NDArray[np.int64]:
            return table_rows(table, span.text[max(start - known, 0) : start], tokens).ravel()

        found = self._disk.read(np.concatenate([rows(s, s.start, s.tokens) for s in spans]))
        for span in spans:
            if following := span.text[span.stop : span.stop + len(span.tokens)]:
                self._disk.request(rows(span, span.stop, following))
        return found.reshape(-1, table.dims)

    def add(self, ops: Ops, b: Buffers) -> None:
        """From the embeddings in `b.ngrams` to each stream."""
        count = self._spec.residual_dims // self._spec.hidden
        keys, queries, gated = b.read_gates, b.normed, b.ngram_update
        ops.project(b.ngrams, (self._key, keys), (self._value, b.update))
        self._key_norms.apply(ops, keys, keys)
        self._query_norms.apply(ops, b.residual, queries)
        ops.gate_by_match(
            by_head(keys, count), by_head(queries, count), b.update, by_head(gated, count)
        )
        ops.add(gated, 1, b.residual)
        self._input_norms.apply(ops, gated, gated)
        ops.convolve(gated, self._taps, self._table.longest, True, self._history, b.batch, keys)
        ops.add(keys, 1, b.residual)
