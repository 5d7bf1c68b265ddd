"""A heal's byte path between two processes, against a kernel driver."""

import os
import resource
import signal
import threading
from contextlib import closing

import pytest

from otptorch.native import rdma
from otptorch.native.rdma_connection import Connection, Remote
from otptorch.net.memory import memory_of
from otptorch.net.rdma_path import SMALLEST, RdmaPath
from otptorch.net.sockets import cut
from otptorch.training.rank.quorum import Quorum
from tests.rdma.support import MIB, PATIENCE, exit_code, needs_device, noise, peer

needs_device()

SIZES = [SMALLEST, 100, 5 * MIB + 1, SMALLEST + 7]
PIECES = [noise(size, seed) for seed, size in enumerate(SIZES)]


def donor(before=lambda: None, at_third=lambda path, stream: None):
    """It does with bytes what the transport does with tensors."""

    def serve(stream):
        before()
        with closing(RdmaPath(stream)) as path:
            path.answer(None)
            for number, piece in enumerate(PIECES):
                if number == 2:
                    at_third(path, stream)
                if not (path.suits(len(piece)) and path.give(memory_of(piece))):
                    stream.send(piece)
            stream.tell(stream.count)

    return serve


def join(stream):
    """Returns which pieces came by RDMA."""
    by_rdma = []
    with closing(RdmaPath(stream)) as path:
        path.ask(None)
        for expected in PIECES:
            piece = bytearray(len(expected))
            by_rdma.append(path.suits(len(piece)) and path.take(memory_of(piece)))
            if not by_rdma[-1]:
                stream.fill(memoryview(piece))
            assert piece == expected
    assert stream.count == stream.hear(int) > sum(SIZES)
    return by_rdma


def test_large_pieces_cross_by_rdma(caplog):
    with peer(donor()) as (stream, process):
        assert join(stream) == [True, False, True, True]
        assert exit_code(process) == 0 and not caplog.text


@pytest.mark.parametrize("setting", ["off", "no_such_0"])
@pytest.mark.parametrize("end", ["donor", "joiner"])
def test_if_one_end_has_no_port_both_use_tcp(monkeypatch, end, setting):
    def disable():
        monkeypatch.setenv("OTPTORCH_RDMA", setting)

    with peer(donor(disable) if end == "donor" else donor()) as (stream, _):
        if end == "joiner":
            disable()
        assert join(stream) == [False] * 4


def test_if_the_joiner_cannot_connect_both_use_tcp(monkeypatch, caplog):
    connect = Connection.connect
    with peer(donor()) as (stream, _):
        monkeypatch.setattr(Connection, "connect", lambda self, to: connect(self, to) or connect(self, to))
        assert join(stream) == [False] * 4
    assert "ibv_modify_qp failed" in caplog.text


def test_after_a_wrong_key_the_rest_crosses_by_tcp(caplog):
    def spoil_keys(path, stream):
        def tell(message, tell=stream.tell):
            if isinstance(message, tuple):
                message = Remote(message[0].address, message[0].key ^ 1), message[1]
            tell(message)

        stream.tell = tell

    with peer(donor(at_third=spoil_keys)) as (stream, _):
        assert join(stream) == [True, False, False, False]
    assert "key is wrong" in caplog.text


def test_when_the_fabric_stops_delivering_the_rest_crosses_by_tcp(caplog):
    with peer(donor(at_third=lambda path, _: path._connection.close())) as (stream, _):
        assert join(stream) == [True, False, False, False]
    assert "cannot be reached" in caplog.text


def test_a_piece_over_the_limit_on_locked_memory_alone_crosses_by_tcp():
    def limit():
        rdma.nearest()  # Opens the device while we may.
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (2 * MIB, 2 * MIB))
        if os.geteuid() == 0:  # Root has no limit.
            os.setuid(65534)

    with peer(donor(limit)) as (stream, _):
        assert join(stream) == [True, False, False, True]


def test_a_donor_killed_with_a_piece_on_offer_fails_the_heal():
    def die_after_the_offer(path, stream):
        stream.hear = lambda kind: signal.raise_signal(signal.SIGKILL)

    with peer(donor(at_third=die_after_the_offer)) as (stream, process):
        with pytest.raises(ConnectionError):
            join(stream)
        assert exit_code(process) == -signal.SIGKILL


def test_dissolving_the_epoch_interrupts_a_read(monkeypatch):
    epoch, transfer, outcomes = Quorum(1), Connection.transfer, []

    def dissolve_during_the_third(self, region, *args, **options):
        if region.size != SIZES[2]:
            return transfer(self, region, *args, **options)
        (timer := threading.Timer(0.01, epoch.dissolve)).start()
        try:
            return transfer(self, region, *args, **options)
        except Exception as error:
            outcomes.append(type(error))
            raise
        finally:
            timer.join(PATIENCE)

    with peer(donor(at_third=lambda path, _: path._connection.close())) as (stream, _):
        monkeypatch.setattr(Connection, "transfer", dissolve_during_the_third)
        epoch.on_dissolve(lambda: cut(stream.socket))
        with pytest.raises(ConnectionError):
            join(stream)
    assert outcomes == [ConnectionResetError]  # Not PeerUnreachable, which comes only after all the retries.
