"""The proof of membership, byte by byte, and the blocking stream that heals and buffers put round it."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from otptorch.net.blocking import BlockingStream
from otptorch.net.frames import HEADER, framed
from otptorch.net.proof import Handshake
from tests.mutations import chances, with_bad_bytes


def deliver(handshake, data, most=32):
    """Feeds it as a driver would, and returns its reply."""
    reply = b""
    while data and not handshake.is_proven:
        size = min(handshake.missing, most)
        reply += handshake.feed(data[:size])
        data = data[size:]
    return reply


def listener():
    return Handshake(b"key", b"purpose", dialled=False)


def opening(dialler, to):
    """All that `dialler` sends to the handshake `to`."""
    return dialler.challenge + deliver(dialler, to.challenge)


@pytest.mark.parametrize("most", [1, 7, 32])
def test_both_ends_are_proven_however_the_bytes_are_cut(most):
    ours, theirs = listener(), Handshake(b"key", b"purpose", dialled=True)
    deliver(theirs, deliver(ours, opening(theirs, ours), most), most)
    assert ours.is_proven and theirs.is_proven


@pytest.mark.parametrize(
    ("key", "purpose", "dialled"),
    [(b"other", b"purpose", True), (b"key", b"other", True), (b"key", b"purpose", False)],
)
def test_another_key_purpose_or_role_is_refused(key, purpose, dialled):
    ours = listener()
    with pytest.raises(PermissionError):
        deliver(ours, opening(Handshake(key, purpose, dialled=dialled), ours))
    assert not ours.is_proven


def test_a_proof_from_another_connection_or_an_echo_is_refused():
    recorded = opening(Handshake(b"key", b"purpose", dialled=True), listener())
    with pytest.raises(PermissionError):
        deliver(listener(), recorded)
    ours = listener()
    with pytest.raises(PermissionError):
        deliver(ours, deliver(ours, ours.challenge))


def test_no_damaged_opening_is_trusted():
    for chance in chances(300):
        ours = listener()
        sent = opening(Handshake(b"key", b"purpose", dialled=True), ours)
        arrived = with_bad_bytes(chance, sent)
        with suppress(PermissionError):
            deliver(ours, arrived)
        assert ours.is_proven == arrived.startswith(sent)


@pytest.fixture
def streams():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield BlockingStream(ours), BlockingStream(theirs)


def test_both_streams_learn_that_their_keys_differ(streams):
    with ThreadPoolExecutor() as pool:
        ends = [
            pool.submit(streams[0].prove, b"one", b"", dialled=True),
            pool.submit(streams[1].prove, b"two", b"", dialled=False),
        ]
    assert [type(end.exception()) for end in ends] == [ConnectionRefusedError] * 2


def test_sending_and_receiving_end_at_the_deadline(streams):
    stream, _ = streams
    for call in (lambda: stream.receive(1), lambda: stream.send(bytes(16 << 20))):
        stream.deadline = time.monotonic() + 0.02
        with pytest.raises(TimeoutError):
            call()


@pytest.mark.parametrize("data", [HEADER.pack(1 << 31), framed(b"\xc1"), framed(b"\xa1x")])
def test_a_message_that_is_too_large_or_of_another_type_ends_the_connection(streams, data):
    streams[0].deadline = float("inf")
    streams[0].send(data)
    with pytest.raises(ConnectionError, match="another version"):
        streams[1].hear(int)
