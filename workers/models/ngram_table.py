"""Embeddings of n-grams, from a table on disk. Their rows follow from the token ids alone."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.ops import Ops, Tensor
from moeray.workers.models.buffers import Buffers
from moeray.workers.models.mixers.mixer import by_head, ring_array
from moeray.workers.models.residual import StreamNorms
from moeray.workers.models.step import Span
from moeray.workers.models.weights import WeightSource
from moeray.workers.spec import ModelSpec, NgramTable, SequenceArray, Weight

JOINED = {"ple_key_value": ("ple_key", "ple_value")}


def table_tensors(spec: ModelSpec, table: NgramTable, found: Container[str]) -> dict[str, Weight]:
    """All but the table itself."""
    wide, norm = spec.stream_dims, Weight(1, spec.stream_dims)
    tensors = {
        "ple_key": Weight(wide, table.dims),
        "ple_value": Weight(spec.hidden, table.dims),
        "ple_norm_key": norm,
    }
    if table.taps or "ple_norm_query" in found:  # Engram's GGUF multiplies it into the key's
        tensors["ple_norm_query"] = norm
    if table.taps:
        tensors |= {"ple_conv1d": Weight(1, wide * table.taps), "ple_norm_conv": norm}
    return tensors


def table_arrays(spec: ModelSpec, table: NgramTable) -> dict[str, SequenceArray]:
    return {"ngram_history": ring_array(table.reach, spec.stream_dims)} if table.taps else {}


def table_rows(
    table: NgramTable, before: Sequence[int], tokens: Sequence[int]
) -> NDArray[np.int64]:
    """[tokens, heads]. `before` ends with the tokens that precede them, if any do."""
    known = table.longest - 1
    ids = np.array([table.end_token] * known + [*before[-known:], *tokens], np.int64)
    if table.token_map:
        ids = np.frombuffer(table.token_map, np.int32)[ids].astype(np.int64)
    newest = len(ids) - len(tokens)
    hashes, ended = [ids[newest:] * table.multipliers[0]], np.zeros(len(tokens), bool)
    for age, multiplier in enumerate(table.multipliers[1:], 1):
        earlier = ids[newest - age : len(ids) - age]
        ended |= (earlier == table.end_token) & table.restarts
        hashes.append(hashes[-1] ^ np.where(ended, table.end_token, earlier) * multiplier)
    heads = np.stack(hashes[1:], axis=1).repeat(len(table.head_rows) // known, axis=1)
    return heads % table.head_rows + table.head_starts


class NgramLayer:
    def __init__(
        self, weights: WeightSource, table: NgramTable, state: Mapping[str, Tensor]
    ) -> None:
        self._spec, self._table, self._history = weights.spec, table, state.get("ngram_history")
        start = sum(other.dims for other in weights.spec.tables if other.layer < table.layer)
        self.columns = slice(start, start + table.dims)  # of the buffer `ngrams`
        self._disk, weights = weights.table(table), weights.layer(table.layer)
        self._key, self._value = weights.matrix("ple_key"), weights.matrix("ple_value")
        self._key_norms, self._query_norms = (
            StreamNorms(weights, f"ple_norm_{part}") for part in ("key", "query")
        )
        if table.taps:
            self._input_norms = StreamNorms(weights, "ple_norm_conv")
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
        wide = self._spec.stream_dims
        count, streams = wide // self._spec.hidden, b.residual[:, :wide]
        keys, queries, gated = b.read_gates, b.normed[:, :wide], b.ngram_update
        ops.project(b.ngrams[:, self.columns], (self._key, keys), (self._value, b.update))
        self._key_norms.apply(ops, keys, keys)
        self._query_norms.apply(ops, streams, queries)
        ops.gate_by_match(
            by_head(keys, count), by_head(queries, count), b.update, by_head(gated, count)
        )
        ops.add(gated, 1, streams)
        if self._table.taps:
            self._input_norms.apply(ops, gated, gated)
            ops.convolve(gated, self._taps, self._table.longest, True, self._history, b.batch, keys)
            ops.add(keys, 1, streams)
