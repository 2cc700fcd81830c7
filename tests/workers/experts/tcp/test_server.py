"""Each end of the channel, against peers that are wrong, slow, frozen or dead."""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgpack
import numpy as np
import pytest

from moeray.kernels._native import HEADER_BYTES, MAX_REQUEST_TOKENS
from moeray.kernels.cpu import ThreadPool
from moeray.workers.errors import ExpertsUnavailable
from moeray.workers.experts.mailbox import MailboxServer
from moeray.workers.experts.tcp import handshake, wire
from moeray.workers.experts.tcp.handshake import HostAddress
from moeray.workers.experts.tcp.server import HostServer
from moeray.workers.experts.tcp.wire import HEARTBEAT, REFUSAL, REPLY, REQUEST, Header
from tests.support.running import make_shard
from tests.workers.experts.calls import CPUS, answer, assert_answers, eventually, request

SECRET = b"s" * 32


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 1.0)


@pytest.fixture
def dial(closing):
    def connect(address, introduced=True):
        peer = closing(socket.create_connection((address.host, address.port), 60))
        if introduced:
            handshake.introduce(peer, address.secret, wire.Welcome)
        return peer

    return connect


def heard(peer):
    """The next header that is no heartbeat."""
    while (header := wire.decode(wire.receive(peer), Header)).kind == HEARTBEAT:
        pass
    return header


def assert_hangs_up(peer):
    with pytest.raises((wire.WireError, ConnectionResetError), match=r"closed|reset"):
        heard(peer)


def framed(value):
    packed = msgpack.packb(value)
    return (bytes([len(packed)]) + packed).ljust(HEADER_BYTES, b"\0")


def encoded(asked, sequence=1):
    layer, hidden, ids, weights = asked
    header = wire.encode(Header(REQUEST, sequence, layer, len(ids)))
    return header + ids.tobytes() + weights.tobytes() + hidden.tobytes()


@pytest.fixture
def fake_host(checkpoint, closing):
    """It takes one connection, and leaves it to `script` after the welcome."""
    spec = checkpoint.spec

    def start(script, secret=SECRET, version=wire.VERSION, width=spec.hidden):
        listener = closing(socket.create_server(("127.0.0.1", 0)))

        def serve():
            with contextlib.suppress(OSError), listener, listener.accept()[0] as peer:
                listener.close()
                peer.sendall(wire.encode(wire.Challenge(version, b"n" * 32)))
                response = wire.decode(wire.receive(peer), wire.Response)
                proof = response.proof  # without a secret, it sends the client's own back
                if secret:
                    proof = handshake.prove(secret, b"server", b"n" * 32, response.nonce)
                peer.sendall(wire.encode(wire.Welcome(proof, width, spec.routing.active, 1, False)))
                script(peer, heard(peer))
                while peer.recv(1 << 16):
                    pass

        address = HostAddress(*listener.getsockname(), SECRET)
        threading.Thread(target=serve, daemon=True).start()
        return address

    return start


def test_a_wrong_secret_gets_no_answer(start_host, connect, dial, whole):
    host = start_host()
    with pytest.raises(ExpertsUnavailable, match="another secret"):
        assert_answers(connect(replace(host.address, secret=SECRET)), whole)
    peer = dial(host.address, introduced=False)
    wire.receive(peer)
    peer.sendall(encoded(request(whole.spec, 1)))
    assert_hangs_up(peer)
    assert host.counted("expert_calls") == 0
    assert repr(host.address.secret) not in repr(host.address)


def test_the_secret_is_never_sent_and_a_response_works_once(start_host, dial):
    address, sent, received = start_host().address, [], []
    peer = dial(address, introduced=False)

    class Tapped:
        def sendall(self, data):
            sent.append(data)
            peer.sendall(data)

        def recv(self, size):
            received.append(peer.recv(size))
            return received[-1]

    handshake.introduce(Tapped(), address.secret, wire.Welcome)
    assert address.secret not in b"".join(sent + received)
    again = dial(address, introduced=False)
    wire.receive(again)
    again.sendall(*sent)
    assert heard(again).kind == REFUSAL
    assert_hangs_up(again)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"secret": b"another"}, "does not hold the secret"),
        ({"secret": None}, "does not hold the secret"),
        ({"version": wire.VERSION + 1}, "another version"),
        ({"width": 32}, "another model"),
    ],
)
def test_a_wrong_host_is_sent_no_activations(fake_host, connect, whole, flaw, message):
    requests = []
    experts = connect(fake_host(lambda _, header: requests.append(header), **flaw))
    with pytest.raises(ExpertsUnavailable, match=message):
        assert_answers(experts, whole)
    assert not requests


def test_strangers_hold_no_thread_and_lock_no_one_out(impatient, start_host, connect, dial, whole):
    host = start_host()
    threads = set(os.listdir("/proc/self/task"))
    strangers = [dial(host.address, introduced=False) for _ in range(handshake.MAX_STRANGERS + 8)]
    for stranger in strangers:
        wire.receive(stranger)
    strangers[-1].sendall(b"\x01")
    assert set(os.listdir("/proc/self/task")) <= threads
    assert_answers(connect(host), whole)
    for stranger in strangers:
        assert_hangs_up(stranger)


def test_a_host_hangs_up_on_a_bad_header_and_serves_on(start_host, connect, dial, whole):
    host, rng = start_host(), np.random.default_rng(0)
    good = framed([REQUEST, 1, 1, 1, 0, 0, ""])
    for frame in [
        *(wire.encode(Header(REQUEST, 1, 1, rows)) for rows in (0, -1, 2**32 + 1, 2**64 - 1)),
        wire.encode(Header(REQUEST, 1, 1, MAX_REQUEST_TOKENS + 1)),
        wire.encode(Header(REQUEST, 1, 2**32 + 1, 1)),
        wire.encode(Header(REPLY, 1, 1, 1)),
        framed([REQUEST, 1, 1, 1.0, 0, 0, ""]),
        framed({"rows": 1}),
        *(bytes([length]) + good[1:] for length in range(good[0])),
        *(b"\xff\x97" + rng.bytes(HEADER_BYTES - 2) for _ in range(20)),
    ]:
        peer = dial(host.address)
        # With a payload that would be answered, if the header were taken for one of one token.
        peer.sendall(frame + encoded(request(whole.spec, 1))[HEADER_BYTES:])
        assert_hangs_up(peer)
    assert_answers(connect(host), whole)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_host_refuses_a_bad_layer_or_id_and_answers_the_next(start_host, dial, whole, workers):
    peer = dial(start_host(workers=workers).address)
    layer, hidden, ids, weights = request(whole.spec, 2)
    for sequence, (asked, reason) in enumerate(
        [
            ((0, hidden, ids, weights), "that layer"),
            ((layer, hidden, ids + 1000, weights), "out of range"),
            ((layer, hidden, ids, weights), ""),
        ]
    ):
        peer.sendall(encoded(asked, sequence))
        header = heard(peer)
        assert (header.kind, header.sequence) == (REFUSAL if reason else REPLY, sequence)
        assert reason in header.reason


def test_a_host_shows_life_while_it_owes_a_reply_and_drops_a_stalled_client(
    impatient, start_host, dial, whole
):
    address = start_host().address
    idle, stalled = dial(address), dial(address)
    stalled.sendall(encoded(request(whole.spec, 2))[:-1])
    assert wire.decode(wire.receive(stalled), Header).kind == HEARTBEAT
    assert_hangs_up(stalled)
    idle.sendall(encoded(request(whole.spec, 2)))
    assert heard(idle).kind == REPLY


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sequence": 99}, "does not fit"),
        ({"rows": 2}, "does not fit"),
        ({"rows": 2**32 + 3}, "does not fit"),
        ({"kind": REQUEST}, "does not fit"),
        ({"kind": REFUSAL, "reason": "\x1b[2J"}, "unreadable"),
        ({"rows": -3}, "unreadable"),
        ({}, "fallen silent"),  # within the payload
    ],
)
def test_a_bad_reply_is_no_answer(impatient, fake_host, connect, whole, change, message):
    def reply(peer, header):
        peer.sendall(wire.encode(replace(header, **{"kind": REPLY, **change})) + bytes(100))

    experts = connect(fake_host(reply))
    with pytest.raises(ExpertsUnavailable, match=message):
        assert_answers(experts, whole)
    assert not experts.usable


def test_a_slow_host_is_waited_for_while_its_heart_beats(impatient, fake_host, connect, whole):
    asked = request(whole.spec, 3)

    def reply(peer, header):
        for _ in range(30):
            peer.sendall(wire.encode(Header(HEARTBEAT)))
            time.sleep(wire.SILENCE_SECONDS / 20)
        message = wire.encode(replace(header, kind=REPLY)) + asked[1].tobytes()
        for first in range(0, len(message), 99):
            peer.sendall(message[first : first + 99])
            time.sleep(0.001)

    np.testing.assert_array_equal(answer(connect(fake_host(reply)), asked), asked[1])


def test_a_large_call_moves_while_the_caller_does_other_work(start_host, connect, whole):
    host = start_host()
    experts, asked = connect(host), request(whole.spec, MAX_REQUEST_TOKENS)
    asked[2][:, 1:] = -1
    experts.submit(*asked)
    experts.enqueue(*asked)
    eventually(lambda: host.counted("expert_calls") == 2)


def test_decode_gets_in_while_a_prefill_batch_is_computed(start_host, connect, whole):
    host = start_host(workers=2, slot_tokens=64)
    prefill, decode = connect(host), connect(host)
    batch, token = request(whole.spec, 8000), request(whole.spec, 1)
    answer(decode, token)
    with ThreadPoolExecutor() as threads:
        computing = threads.submit(answer, prefill, batch)
        eventually(lambda: host.counted("expert_calls") > 1)
        answer(decode, token)
        tokens_before_it = host.counted("expert_tokens")
        computing.result()
    assert tokens_before_it < host.counted("expert_tokens")


def serve(checkpoint, index, pipe):
    shard = make_shard(checkpoint, ThreadPool(CPUS[:1]), index, 2)
    server = MailboxServer(shard, 1, 0) if index else HostServer(shard, "127.0.0.1")
    pipe.send(server.address)
    while sibling := pipe.recv():
        pipe.send(server.attach([sibling]))


def test_frozen_workers_are_noticed_and_taken_back_and_dead_ones_noticed(
    checkpoint, connect, whole, monkeypatch, request
):
    context, processes, pipes = multiprocessing.get_context("spawn"), [], []
    for index in range(2):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(checkpoint, index, theirs)))
        processes[-1].start()
        request.addfinalizer(processes[-1].kill)
        pipes.append(ours)
    address = pipes[0].recv()
    pipes[0].send(pipes[1].recv())
    pipes[0].recv()

    monkeypatch.setattr(wire, "SILENCE_SECONDS", 3.0)  # less than it takes to give up a sibling
    experts = connect(address)
    assert_answers(experts, whole)
    for process, message in zip(processes, ["fallen silent", "is frozen"], strict=True):
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        with pytest.raises(ExpertsUnavailable, match=message):
            assert_answers(experts, whole, 2000, seed=1)
        os.kill(process.pid, signal.SIGCONT)
        eventually(lambda: experts.usable)
        assert_answers(experts, whole, seed=2)

    processes[0].kill()
    processes[0].join()
    with pytest.raises(ExpertsUnavailable, match=r"closed|reset|pipe"):
        assert_answers(experts, whole)
