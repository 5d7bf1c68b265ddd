"""The accept loops, on loopback. A client proves itself here by sending "!"."""

import os
import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest
import trio

from otptorch.net import accept
from otptorch.net.accept import Strangers, ThreadedServer, serve_in_tasks
from otptorch.net.sockets import listen

PATIENCE = 30


def echo(sock, admit):
    sock.sendall(b"?")
    if sock.recv(1) == b"!":
        admit()
        sock.sendall(b"+")
        while data := sock.recv(1):
            sock.sendall(data)


async def echo_in_a_task(sock, admit):
    async with trio.SocketStream(trio.socket.from_stdlib_socket(sock)) as stream:
        await stream.send_all(b"?")
        with suppress(trio.BrokenResourceError):
            if await stream.receive_some(1) == b"!":
                admit()
                await stream.send_all(b"+")
                async for data in stream:
                    await stream.send_all(data)


@pytest.fixture
def dial():
    """Gives a function that connects to a port, and returns once a handler has the connection."""
    with ExitStack() as stack:

        def connect(port):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            assert sock.recv(1) == b"?"
            return sock

        yield connect


def answer(sock, data):
    sock.sendall(data)
    return sock.recv(1)


def check_that_a_flood_drops_only_the_oldest_strangers(dial, port):
    early = dial(port)
    assert answer(early, b"!") == b"+"
    flood = [dial(port) for _ in range(10)]
    assert [sock.recv(1) for sock in flood[:8]] == [b""] * 8
    assert answer(flood[8], b"!") == answer(dial(port), b"!") == b"+"
    assert answer(early, b"x") == b"x"


def test_the_oldest_stranger_makes_room():
    dropped = []
    strangers = Strangers(dropped.append, limit=2)
    for name in "abc":
        strangers.add(name)
    strangers.discard("b")
    strangers.add("d")
    assert dropped == ["a"]
    for _ in range(3):
        strangers.drop_oldest()
    assert dropped == ["a", "c", "d"]


def test_threads_serve_peers_through_a_flood(dial):
    with closing(ThreadedServer(listen("127.0.0.1"), echo, name="test", strangers=2)) as server:
        check_that_a_flood_drops_only_the_oldest_strangers(dial, server.port)


async def test_tasks_serve_peers_through_a_flood(dial):
    listener = listen("127.0.0.1")
    port = listener.getsockname()[1]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: serve_in_tasks(listener, echo_in_a_task, strangers=2))
        await trio.to_thread.run_sync(check_that_a_flood_drops_only_the_oldest_strangers, dial, port)
        nursery.cancel_scope.cancel()
    assert listener.fileno() == -1


async def test_only_a_stranger_runs_out_of_time(dial, mock_clock):
    listener = listen("127.0.0.1")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(serve_in_tasks, listener, echo_in_a_task)
        peer, stranger = [await trio.to_thread.run_sync(dial, listener.getsockname()[1]) for _ in range(2)]
        assert await trio.to_thread.run_sync(answer, peer, b"!") == b"+"
        mock_clock.jump(accept.HANDSHAKE_SECONDS + 1)
        assert await trio.to_thread.run_sync(stranger.recv, 1) == b""
        assert await trio.to_thread.run_sync(answer, peer, b"x") == b"x"
        nursery.cancel_scope.cancel()


def test_peers_have_a_limit_and_one_that_leaves_makes_room(dial):
    with closing(ThreadedServer(listen("127.0.0.1"), echo, name="test", peers=1)) as server:
        first = dial(server.port)
        assert answer(first, b"!") == b"+"
        assert answer(dial(server.port), b"!") == b""
        first.shutdown(socket.SHUT_WR)
        assert first.recv(1) == b""
        assert answer(dial(server.port), b"!") == b"+"


def test_closing_ends_the_listener_the_connections_and_the_threads(dial):
    server = ThreadedServer(listen("127.0.0.1"), echo, name="closing")
    peer, stranger = dial(server.port), dial(server.port)
    assert answer(peer, b"!") == b"+"
    threads = [thread for thread in threading.enumerate() if thread.name == "closing"]
    server.close()
    assert peer.recv(1) == stranger.recv(1) == b""
    for thread in threads:
        thread.join(PATIENCE)
    assert [thread.is_alive() for thread in threads] == [False] * 3
    with pytest.raises(ConnectionRefusedError):
        dial(server.port)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_keeps_no_socket_and_cannot_end_its_parents(dial):
    served = []
    listener = listen("127.0.0.1")
    server = ThreadedServer(
        listener, lambda sock, admit: (served.append(sock), echo(sock, admit)), name="test"
    )
    with closing(server):
        peer = dial(server.port)
        child = os.fork()
        if not child:
            status = 1
            try:
                status = int(listener.fileno() != -1 or served[0].fileno() != -1)
                server.close()
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert answer(peer, b"!") == answer(dial(server.port), b"!") == b"+"
