"""The compiled module and Connection, against a kernel driver."""

import errno
import gc
import mmap
import os
import signal
import socket
import threading
import time
import weakref
from array import array
from unittest.mock import Mock

import pytest
import trio
import trio.testing

from otptorch.native import rdma, rdma_connection
from otptorch.native.rdma_connection import Connection, QueuePairAddress, Remote
from otptorch.native.rdma_errors import AccessDenied, PeerUnreachable, RdmaError, Stalled, VerbsCallFailed
from tests.rdma.support import MIB, PATIENCE, exit_code, needs_device, noise, peer

needs_device()

from otptorch.native import verbs  # noqa: E402


@pytest.fixture
def port():
    return rdma.nearest()


@pytest.fixture
def device(port):
    return rdma.open_device(port.device)


@pytest.fixture
def connection(port):
    ours, theirs = Connection(port), Connection(port)
    ours.connect(theirs.address)
    theirs.connect(ours.address)
    yield ours
    theirs.close()


@pytest.fixture
def unanswered(port):
    """A connection whose peer drops every packet, because it has not connected."""
    ours, theirs = Connection(port), Connection(port)
    ours.connect(theirs.address)
    yield ours
    theirs.close()


def place(region, offset=0):
    return Remote(region.address + offset, region.key)


def move(connection, data, remote, *, write=False, seconds=PATIENCE, **options):
    with connection.device.register(data) as region:
        connection.transfer(region, remote, write=write, deadline=time.monotonic() + seconds, **options)
    return data


def lend(data):
    """A peer that opens `data` to us, and then only sends it by the socket when asked to."""

    def serve(stream):
        connection = Connection(rdma.nearest())
        connection.connect(stream.hear(QueuePairAddress))
        with connection.device.register(data, remote_read=True, remote_write=True) as region:
            stream.tell((connection.address, place(region)))
            stream.receive(1)
            stream.send(data)

    return serve


def borrow(stream, port):
    stream.tell((connection := Connection(port)).address)
    address, remote = stream.hear(tuple[QueuePairAddress, Remote])
    connection.connect(address)
    return connection, remote


def test_the_port_is_described(port):
    assert port in rdma.ports() and port.state == "active" and port.gid in port.gids and rdma.is_wanted()
    assert f"{port} is active: {port.link}" in rdma.describe() and "rdma-core" in rdma.describe()


def test_settings_that_leave_no_port_are_explained(monkeypatch):
    for name, value, cure in [
        ("OTPTORCH_RDMA", "no_such_0", "not named in OTPTORCH_RDMA"),
        ("OTPTORCH_RDMA_GID_INDEX", "255", "correct OTPTORCH_RDMA_GID_INDEX"),
        ("OTPTORCH_RDMA_GID_INDEX", "one", "a number from 0 to 255"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(rdma.RdmaUnavailable, match=cure):
            patch.setenv(name, value)
            rdma.describe()


@pytest.mark.parametrize("size", [1, 4097, 9 * MIB + 3])  # The last is over Soft-RoCE's largest message.
def test_another_process_is_read_and_written(port, size):
    with peer(lend(noise(size, 1))) as (stream, _):
        connection, remote = borrow(stream, port)
        assert move(connection, bytearray(size), remote) == noise(size, 1)
        move(connection, bytes(noise(size, 2)), remote, write=True)
        stream.send(b"?")
        assert stream.receive(size) == noise(size, 2)


async def test_trio_awaits_more_pieces_than_the_queue_holds(connection, device, monkeypatch):
    monkeypatch.setattr(rdma_connection, "_PIECE_BYTES", 5000)
    source, target = noise(5000 * verbs.QUEUE_DEPTH * 4 + 77), bytearray(5000 * verbs.QUEUE_DEPTH * 4)
    with device.register(source, remote_read=True) as theirs, device.register(target) as ours:
        await connection.transfer_async(ours, place(theirs, 77), write=False)
    assert target == source[77:]


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize("mistake", ["key", "past the end", "permission", "closed"])
def test_a_wrong_access_is_denied_and_changes_nothing(connection, device, mistake, write):
    theirs, ours = noise(512), bytearray(512)
    allowed = mistake != "permission"
    region = device.register(theirs, remote_read=allowed or write, remote_write=allowed or not write)
    remote = Remote(region.address + (mistake == "past the end"), region.key ^ (mistake == "key"))
    if mistake == "closed":
        region.close()
    with pytest.raises(AccessDenied, match="key is wrong"):
        move(connection, ours, remote, write=write)
    assert theirs == noise(512) and not any(ours)
    with pytest.raises(RdmaError, match="Connect a new one"):
        move(connection, ours, place(region))


def test_a_closed_regions_address_does_not_reach_the_same_memory_registered_anew(connection, device):
    data = noise(512)
    with device.register(data, remote_read=True) as old:
        pass
    with device.register(data, remote_read=True) as new, pytest.raises(AccessDenied):
        move(connection, bytearray(512), Remote(old.address, new.key))  # As if the key had been reused.


def test_a_frozen_peer_is_read_and_a_killed_one_is_reported(port):
    with peer(lend(noise(4096))) as (stream, process):
        connection, remote = borrow(stream, port)
        os.kill(process.pid, signal.SIGSTOP)
        assert move(connection, bytearray(4096), remote) == noise(4096)
        process.kill()
        assert exit_code(process) == -signal.SIGKILL
        with pytest.raises(PeerUnreachable, match="has died"):
            move(connection, bytearray(4096), remote)


def test_a_deadline_ends_a_transfer_and_frees_its_memory(unanswered):
    data = bytearray(64)
    with pytest.raises(Stalled, match="deadline"):
        move(unanswered, data, Remote(0, 0), seconds=0.05)
    data.clear()  # A BufferError if it were still pinned.


def test_a_path_that_has_never_worked_is_given_up_early(unanswered, monkeypatch):
    monkeypatch.setattr(rdma_connection, "FIRST_CONTACT_SECONDS", 0.05)
    with pytest.raises(Stalled, match="moved nothing"):
        move(unanswered, bytearray(64), Remote(0, 0))


def test_a_path_that_has_worked_gets_all_the_nics_retries(port, device, monkeypatch):
    monkeypatch.setenv("NCCL_IB_TIMEOUT", "15")
    ours, theirs = Connection(port), Connection(port)
    ours.connect(theirs.address)
    theirs.connect(ours.address)
    with device.register(noise(64), remote_read=True) as region:
        move(ours, bytearray(64), place(region))
        theirs.close()
        monkeypatch.setattr(rdma_connection, "FIRST_CONTACT_SECONDS", 0.01)
        with pytest.raises(PeerUnreachable):
            move(ours, bytearray(64), place(region))


def test_nccls_marks_are_given_to_the_queue_pair(port, device, monkeypatch):
    monkeypatch.setenv("NCCL_IB_TC", "106")
    monkeypatch.setenv("NCCL_IB_SL", "3")
    connection = Connection(port)
    connection._pair = spy = Mock(wraps=connection._pair)
    connection.connect(connection.address)
    assert spy.connect.call_args.kwargs.items() >= {"traffic_class": 106, "service_level": 3}.items()
    with device.register(noise(64), remote_read=True) as region:
        assert move(connection, bytearray(64), place(region)) == noise(64)
    assert device.relaxed_ordering


def test_a_peer_on_another_kind_of_link_is_refused(port):
    connection = Connection(port)
    other = {"RoCE": "InfiniBand", "InfiniBand": "RoCE"}[port.link]
    with pytest.raises(rdma.RdmaUnavailable, match="one fabric"):
        connection.connect(connection.address._replace(link=other))


@pytest.mark.parametrize("write", [False, True])
def test_a_flush_reads_the_target_back(connection, device, write):
    """Only a target that is closed to reads can tell that it is read."""

    def flushed(is_readable):
        source, target = noise(9000), bytearray(9000)
        with (
            device.register(source, remote_read=True) as origin,
            device.register(target, remote_read=is_readable, remote_write=True) as destination,
        ):
            ours, theirs = (origin, destination) if write else (destination, origin)
            connection.transfer(
                ours, place(theirs), write=write, deadline=time.monotonic() + PATIENCE, flush=True
            )
        return target

    assert flushed(is_readable=True) == flushed(is_readable=True) == noise(9000)
    with pytest.raises(AccessDenied):
        flushed(is_readable=False)


async def test_cutting_the_watched_socket_ends_an_awaited_transfer(unanswered, device):
    ours, theirs = socket.socketpair()
    with ours, device.register(bytearray(64)) as region, pytest.raises(ConnectionResetError):
        theirs.close()
        await unanswered.transfer_async(region, Remote(0, 0), write=True, watch=ours)


def test_cutting_the_watched_socket_ends_a_transfer(unanswered):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ConnectionResetError):
        ours.shutdown(socket.SHUT_RDWR)
        move(unanswered, bytearray(64), Remote(0, 0), watch=ours)


async def test_trio_runs_on_during_a_transfer_and_cancels_it(unanswered, device):
    with device.register(bytearray(64)) as region:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: unanswered.transfer_async(region, Remote(0, 0), write=True))
            await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(RdmaError, match="A transfer is using this region"):
                region.close()
            with pytest.raises(RdmaError, match="middle of a transfer"):
                unanswered.transfer(region, Remote(0, 0), write=True, deadline=0)
            nursery.cancel_scope.cancel()
        with pytest.raises(RdmaError, match="was closed"):
            await unanswered.transfer_async(region, Remote(0, 0), write=True)


def test_misuse_raises(connection, device, port):
    pair, region = connection._pair, device.register(bytearray(64))
    closed, foreign = device.register(bytearray(64)), verbs.Device(port.device).register(bytearray(64))
    closed.close()
    closed.close()
    for error, mistake in [
        (VerbsCallFailed, lambda: verbs.Device("no_such_0")),
        (VerbsCallFailed, lambda: device.port(200)),
        (VerbsCallFailed, lambda: verbs.QueuePair(device, 200)),
        (VerbsCallFailed, lambda: connection.connect(connection.address)),
        (TypeError, lambda: verbs.QueuePair(None, 1)),
        (TypeError, lambda: verbs.QueuePair.__new__(verbs.QueuePair)),
        (TypeError, lambda: device.register("text")),
        (TypeError, lambda: pair.post(None, 0, 1, 0, 0, write=True)),
        (BufferError, lambda: device.register(memoryview(bytearray(8))[::2])),
        (OverflowError, lambda: pair.post(region, -1, 1, 0, 0, write=True)),
        (ValueError, lambda: device.register(b"")),
        (ValueError, lambda: device.register(b"constant", remote_write=True)),
        (ValueError, lambda: connection.connect(connection.address._replace(gid=b"short"))),
        (ValueError, lambda: pair.post(device.register(b"constant"), 0, 1, 0, 0, write=False)),
        (ValueError, lambda: pair.post(region, 1, 64, 0, 0, write=True)),
        (ValueError, lambda: pair.post(region, 2**64 - 1, 2, 0, 0, write=True)),
        (ValueError, lambda: pair.post(closed, 0, 1, 0, 0, write=True)),
        (ValueError, lambda: pair.post(foreign, 0, 1, 0, 0, write=True)),
        (ValueError, lambda: pair.post(verbs.Region(), 0, 1, 0, 0, write=True)),
        (RdmaError, lambda: verbs.QueuePair(device, port.number).post(region, 0, 1, 0, 0, write=True)),
    ]:
        with pytest.raises(error):
            mistake()


def test_memory_in_flight_outlives_every_reference_to_it(unanswered, device):
    data = array("B", bytes(64))
    watched = weakref.ref(data)
    unanswered._pair.post(device.register(data), 0, 64, 0, 0, write=False)
    with pytest.raises(BufferError):
        data.append(0)
    del data
    gc.collect()
    assert watched() is not None
    unanswered.close()
    assert watched() is None


def test_dropped_objects_give_back_their_descriptors(port):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for _ in range(10):
        device = verbs.Device(port.device)
        kept = [verbs.QueuePair(device, port.number), device.register(bytearray(64))]
        del device, kept
    assert len(os.listdir("/proc/self/fd")) == before  # noqa: PTH208


def test_closing_from_another_thread_ends_a_polling_thread(unanswered):
    polling, errors = threading.Event(), []

    def poll():
        try:
            while unanswered._pair.poll() == 0:
                polling.set()
        except RdmaError as error:
            errors.append(error)

    (thread := threading.Thread(target=poll)).start()
    polling.wait(PATIENCE)
    unanswered.close()
    thread.join(PATIENCE)
    assert "was closed" in str(errors[0])


def test_a_fork_can_neither_use_nor_destroy_its_parents_objects(connection, device):
    region = device.register(noise(64), remote_read=True)

    def child(_):
        with pytest.raises(RdmaError, match="forked"):
            connection._pair.poll()
        region.close()
        connection.close()

    with peer(child) as (_, process):
        assert exit_code(process) == 0
    assert move(connection, bytearray(64), place(region)) == noise(64)


def test_the_calls_for_gpu_memory_with_host_memory_in_its_place(connection, device):
    """Peermem is an ordinary registration by pointer. No GPU, and so no real dmabuf, is involved."""
    data = array("B", noise(4096))
    with device.register_gpu(*data.buffer_info(), data, remote_read=True) as region:
        assert region.is_on_gpu
        assert move(connection, bytearray(4096), place(region)) == noise(4096)
    with pytest.raises(VerbsCallFailed, match="peermem") as unmapped:
        device.register_gpu(mmap.PAGESIZE, 4096, data)
    assert unmapped.value.errno == errno.EFAULT
    with (
        os.fdopen(os.memfd_create("no dmabuf"), "rb") as file,
        pytest.raises(VerbsCallFailed, match="ibv_reg_dmabuf_mr"),
    ):
        device.register_gpu(*data.buffer_info(), data, dmabuf=file.fileno())
