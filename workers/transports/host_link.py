"""An attention worker's end of the TCP channel to one expert host."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.models.spec import ModelSpec
from moeray.workers.transports import wire
from moeray.workers.transports.handshake import HostAddress, connect
from moeray.workers.transports.wire import Floats, Heartbeat, Ids, Refusal, Reply, WireError

RETRY_SECONDS = 0.25
DEADLINE_SECONDS = 600.0  # for a host whose heart beats but whose work is stuck
BACKGROUND_BYTES = 1 << 20  # a larger reply is read as it comes, while attention goes on

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Answer:
    rows: Floats
    seconds: float  # that the host took


@dataclass(slots=True)
class Call:
    sequence: int
    rows: int  # that its reply must have
    sent_bytes: int
    reading: Future[Answer | Refusal] | None = None


class Connection:
    """Several calls may be open. The replies to those that no one finishes are dropped.

    A small call stays on the caller's thread, which is fastest. Whatever could block goes to two
    others, so that both ends never wait to send. Sending has no deadline, since a host reads
    nothing while it computes: it is the receiver that notices silence.
    """

    def __init__(self, address: HostAddress, spec: ModelSpec) -> None:
        self._channel, welcome = connect(address)
        if (welcome.width, welcome.active) != (spec.hidden, spec.routing.active):
            raise WireError("it serves another model")
        self.layer = welcome.layer
        self._width, self._sequence = spec.hidden, 0
        self._unread: deque[Call] = deque()  # those that the receiving thread has not been given
        self._sender = ThreadPoolExecutor(1, "moeray-send")
        self._receiver = ThreadPoolExecutor(1, "moeray-receive")
        self._background: Future[Answer | Refusal] | None = None  # the latest

    def start(self, layer: int, hidden: Floats, ids: Ids, weights: Floats, apart: bool) -> Call:
        self._sequence += 1
        request = wire.Request(self._sequence, layer, len(ids), apart)
        parts = wire.message(request, ids, weights, hidden)
        rows = int(np.count_nonzero(ids >= 0)) if apart else len(ids)
        call = Call(self._sequence, rows, sum(map(len, parts)))
        self._unread.append(call)
        if self._background and self._background.done():
            self._background = None
        if not self._background:
            parts = self._channel.offer(parts)
        if parts:
            self._sender.submit(self._channel.send, parts)  # if it fails, so does receiving
        if parts or 4 * rows * self._width > BACKGROUND_BYTES:
            for unread in self._unread:
                self._background = unread.reading = self._receiver.submit(self._receive, unread)
            self._unread.clear()
        return call

    def finish(self, call: Call) -> Answer:
        if call.reading:
            answer = call.reading.result()
        else:
            while (stale := self._unread.popleft()) is not call:
                self._receive(stale)
            answer = self._receive(call)
        if isinstance(answer, Refusal):
            raise WireError(f"it refused the call. {answer.reason.rstrip('.')}")
        return answer

    def close(self) -> None:
        """The two threads end when the connection is collected."""
        self._channel.hang_up()

    def _receive(self, call: Call) -> Answer | Refusal:
        deadline = time.monotonic() + DEADLINE_SECONDS
        try:
            while isinstance(header := self._channel.header(Reply, Refusal, Heartbeat), Heartbeat):
                if time.monotonic() > deadline:
                    raise WireError("it missed its deadline")
            if isinstance(header, Refusal) and header.sequence == call.sequence:
                return header
            if isinstance(header, Reply) and (header.sequence, header.rows) == (
                call.sequence,
                call.rows,
            ):
                return Answer(self._channel.floats(call.rows, self._width), header.seconds)
            raise WireError("its reply does not fit the request")
        except OSError:
            self.close()
            raise


class HostLink:
    """Keeps a connection to one host. After a failure it tries again on a thread of its own."""

    def __init__(
        self, name: str, address: HostAddress, spec: ModelSpec, experts: Sequence[int]
    ) -> None:
        self.name, self.address = name, address
        self.experts = experts  # that the host should hold
        self.failure: str | None = None
        self._spec = spec
        self._connection: Connection | None = None
        self._tried, self._closed = threading.Event(), threading.Event()
        self._start_connecting()

    def connection(self) -> Connection:
        """It waits only for the first attempt."""
        if not self._connection:
            self._tried.wait(2 * wire.SILENCE_SECONDS)
        if connection := self._connection:
            return connection
        raise ExpertsUnavailable(self.failure or f"Expert host {self.name} has not answered yet.")

    def fail(self, connection: Connection, error: OSError) -> ExpertsUnavailable:
        connection.close()
        failure = self._describe(error)
        if connection is self._connection and not self._closed.is_set():
            self.failure, self._connection = failure, None
            self._start_connecting()
        return ExpertsUnavailable(failure)

    def close(self) -> None:
        self._closed.set()
        if connection := self._connection:
            connection.close()

    def _describe(self, error: OSError) -> str:
        place = f"{self.address.host}:{self.address.port}"
        return f"Expert host {self.name} ({place}) is failing: {error}."

    def _start_connecting(self) -> None:
        threading.Thread(target=self._connect, name="moeray-connect", daemon=True).start()

    def _connect(self) -> None:
        while not self._closed.is_set():
            try:
                connection = Connection(self.address, self._spec)
                if self.failure:
                    self._probe(connection)
                    log.info("Expert host %s answers again.", self.name)
                self.failure, self._connection = None, connection
                return
            except OSError as error:
                self.failure = self._describe(error)
            finally:
                self._tried.set()
            self._closed.wait(RETRY_SECONDS)

    def _probe(self, connection: Connection) -> None:
        """Only a real call shows that every worker of the host lives and holds its experts."""
        active = self._spec.routing.active
        experts = self.experts
        ids = np.full((len(experts) // active + 1, active), -1, np.int32)
        ids.flat[: len(experts)] = experts
        hidden = np.zeros((len(ids), self._spec.hidden), np.float32)
        weights = np.zeros(ids.shape, np.float32)
        connection.finish(connection.start(connection.layer, hidden, ids, weights, False))
