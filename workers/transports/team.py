"""The expert workers of one host, as the first of them drives them."""

import threading
from collections import deque
from collections.abc import Sequence

import numpy as np

from moeray.kernels import _native
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.expert_shard import ExpertShard
from moeray.workers.transports import wire
from moeray.workers.transports.mailbox import (
    SLOTS_PER_CLIENT,
    TIMEOUT_SECONDS,
    Address,
    Mailbox,
    slot_tokens,
)
from moeray.workers.transports.wire import Floats, Ids

DECODE_TOKENS = 64  # larger batches take the other lane


class Turns:
    """A lock that is handed on in the order it was asked for."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._waiting: deque[threading.Event] = deque()
        self._taken = False

    def __enter__(self) -> None:
        with self._guard:
            if not self._taken:
                self._taken = True
                return
            self._waiting.append(turn := threading.Event())
        turn.wait()

    def __exit__(self, *_: object) -> None:
        with self._guard:
            if self._waiting:
                self._waiting.popleft().set()
            else:
                self._taken = False


class Team:
    """Adds up the workers' slices in the workers' order. Any thread may call it.

    Decode and prefill each have a lane, with a slot at every sibling. Callers take turns within a
    lane, and a worker's pool alternates between the lanes after each wave of experts.
    """

    def __init__(self, shard: ExpertShard) -> None:
        self._shard = shard
        self._turns = [Turns() for _ in range(SLOTS_PER_CLIENT)]
        # A client per lane, and the rows that their slots hold.
        self._siblings: tuple[list[_native.MailboxClient], int] = [], slot_tokens(shard.spec.hidden)

    def attach(self, siblings: Sequence[Address]) -> None:
        shard = self._shard
        if len(siblings) >= shard.count:
            raise ValueError(f"{shard.count} slices cannot have {len(siblings)} siblings.")
        clients, rows = [], self._siblings[1]
        if siblings and len(siblings) == shard.count - 1:
            boxes = [Mailbox(address) for address in siblings]
            shared = any(cpu in shard.pool.cpus for address in siblings for cpu in address.cpus)
            for lane in range(SLOTS_PER_CLIENT):
                clients.append(_native.MailboxClient(shard.pool, 0, shared, TIMEOUT_SECONDS))
                clients[lane].attach([(box.slot(0, lane), box.file, box) for box in boxes])
            rows = min(address.tokens for address in siblings)
        self._siblings = clients, rows

    def compute(self, layer: int, hidden: Floats, ids: Ids, weights: Floats, apart: bool) -> Floats:
        """A row per token; or, if `apart`, per pair, in the order of `wire.pairs_by_expert`."""
        clients, rows = self._siblings
        if self._shard.count > 1 and not clients:
            raise ExpertsUnavailable("Some of its workers are not attached.")
        lane = int(len(hidden) > DECODE_TOKENS)
        client = clients[lane] if clients else None
        tokens = None
        if apart:
            pairs = wire.pairs_by_expert(ids)
            tokens = pairs // ids.shape[1]
            ids, weights = _one_per_row(ids, pairs, -1), _one_per_row(weights, pairs, 0)
        elif not client:
            rows = len(hidden)  # each piece reads the weights again
        out = np.empty((len(ids), hidden.shape[1]), np.float32)
        for first in range(0, len(out), rows):
            piece = slice(first, first + rows)
            inputs = hidden[piece if tokens is None else tokens[piece]], ids[piece], weights[piece]
            with self._turns[lane]:
                self._add_slices(client, layer, inputs, out[piece])
        return out

    def _add_slices(
        self,
        client: "_native.MailboxClient | None",
        layer: int,
        inputs: tuple[Floats, Ids, Floats],
        out: Floats,
    ) -> None:
        if client:
            client.submit(layer, *inputs)
        self._shard.compute(layer, *inputs, out)
        if client:
            theirs = np.empty_like(out)
            client.wait(theirs)
            out += theirs


def _one_per_row(values: np.ndarray, pairs: np.ndarray, filler: int) -> np.ndarray:
    """Rows keep their width, which is that of the siblings' slots."""
    rows = np.full((len(pairs), values.shape[1]), filler, values.dtype)
    rows[:, 0] = values.ravel()[pairs]
    return rows
