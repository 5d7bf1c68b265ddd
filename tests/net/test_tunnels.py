"""Gates, entrances and the relay, on loopback. A gate at 127.0.0.2 sees its clients as another host's."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
import trio
import trio.testing

from otptorch.net import accept
from otptorch.net.sockets import connect, listen
from otptorch.net.streams import Stream
from otptorch.net.tunnels import owners
from otptorch.net.tunnels.dialling import GateRequest, dial_gate
from otptorch.net.tunnels.entrance import Entrance
from otptorch.net.tunnels.gate import Gate
from otptorch.net.tunnels.ident import AddressTranslated, IdentClient, answer_ident
from otptorch.net.tunnels.relay import Relay
from tests.actors.network import OWN_NETWORK
from tests.cluster.listeners import GREETINGS, NONCE
from tests.support import ROOT, needs_namespaces, until

KEY = b"k" * 32


class Ends:
    """Makes echo servers behind gates, entrances and clients. `served` has the servers' connections."""

    def __init__(self, nursery, stack):
        self.served = []
        self._nursery = nursery
        self._stack = stack
        self._relay = Relay()
        nursery.start_soon(self._relay.run)

    async def _echo(self, sock, admit):
        admit()
        with sock:
            stream = Stream(sock)
            self.served.append(stream)
            while data := await stream.receive():
                await stream.send(data)
                if data.endswith(b"bye"):
                    return

    def _echo_server(self):
        listener = listen("127.0.0.1")
        self._nursery.start_soon(accept.serve_in_tasks, listener, self._echo)
        return listener.getsockname()

    def gate(self, host="127.0.0.2", server=None):
        listener = listen(host)
        gate = Gate(server or self._echo_server(), KEY, self._relay)
        self._nursery.start_soon(partial(gate.serve, listener, strangers=8))
        return listener.getsockname()

    def entrance(self, gate, key=KEY):
        listener = listen("127.0.0.1")
        entrance = Entrance(gate, key, self._relay)
        self._nursery.start_soon(entrance.serve, listener)
        return entrance, listener.getsockname()

    async def client(self, address):
        return Stream(self._stack.enter_context(await connect(address)))


@pytest.fixture
async def ends(nursery):
    with ExitStack() as stack:
        yield Ends(nursery, stack)


@pytest.fixture
def impatient(monkeypatch):
    """For tests in which nobody is to be admitted."""
    monkeypatch.setattr(accept, "HANDSHAKE_SECONDS", 0.2)


def be_another_user(monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)


async def answer(client, data=b"hello"):
    await client.send(data)
    return await client.receive()


async def test_a_tunnel_carries_more_than_its_buffers_hold_and_the_servers_last_words(ends, nursery):
    client = await ends.client(ends.entrance(ends.gate())[1])
    data = os.urandom(24 << 20)
    nursery.start_soon(client.send, data)
    await trio.testing.wait_all_tasks_blocked(0.02)  # Every buffer on the way is full.
    received = bytearray()
    while len(received) < len(data):
        received += await client.receive_exactly(1 << 16)
    assert received == data
    assert await answer(client, b"bye") == b"bye"
    assert await client.receive() == b""


async def test_a_client_that_hangs_up_leaves_no_descriptor_behind(ends):
    _, address = ends.entrance(ends.gate())
    before = psutil.Process().num_fds()
    client = await ends.client(address)
    assert await answer(client) == b"hello"
    client.close()
    await until(lambda: psutil.Process().num_fds() <= before)


async def test_another_jobs_entrance_gets_nobody_through(ends):
    _, address = ends.entrance(ends.gate(), key=b"another")
    assert await answer(await ends.client(address)) == b""
    assert not ends.served


async def test_a_proof_for_one_gate_is_refused_at_another_of_the_same_job(ends):
    client = await ends.client(ends.gate())
    await client.send(GateRequest.CARRY.value)
    with pytest.raises(PermissionError):
        await client.prove(KEY, GateRequest.CARRY.purpose(ends.gate()), dialled=True)
    assert await client.receive() == b""
    assert not ends.served


async def test_an_entrance_lends_its_key_to_no_other_user(ends, monkeypatch):
    _, address = ends.entrance(ends.gate())
    be_another_user(monkeypatch)
    assert await answer(await ends.client(address)) == b""
    assert not ends.served


async def test_idle_strangers_do_not_keep_the_job_out(ends):
    gate = ends.gate()
    strangers = [await ends.client(gate) for _ in range(30)]
    assert await answer(await ends.client(ends.entrance(gate)[1])) == b"hello"
    assert await strangers[0].receive() == b""


async def test_an_entrance_hangs_up_while_its_gate_is_gone_and_follows_one_that_has_moved(ends):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.2", 0))
        entrance, address = ends.entrance(not_listening.getsockname())
        assert await answer(await ends.client(address)) == b""
    entrance.redirect(ends.gate())
    client = await ends.client(address)
    assert await answer(client) == b"hello"
    entrance.redirect(ends.gate())
    assert await client.receive() == b""
    assert await answer(await ends.client(address)) == b"hello"


async def test_a_direct_client_is_served_once_its_host_has_claimed_it(ends, nursery):
    gate = ends.gate()
    early = await ends.client(gate)
    await early.send(b"early")
    await trio.testing.wait_all_tasks_blocked(0.02)
    assert not ends.served
    nursery.start_soon(answer_ident, gate, KEY)
    assert await early.receive_exactly(5) == b"early"
    late = await ends.client(gate)
    await late.send(b"late")
    assert await late.receive_exactly(4) == b"late"


async def test_a_direct_client_on_the_gates_own_host_needs_no_claim(ends):
    assert await answer(await ends.client(ends.gate("127.0.0.1")), b"x") == b"x"


async def test_torchs_store_takes_every_direct_client_at_its_first_try(ends):
    """It hangs up on a first message that comes in pieces, and its client then waits before it retries."""
    from torch.distributed import TCPStore

    listener = listen("127.0.0.1")
    server = listener.getsockname()
    _store = TCPStore(*server, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    gate = ends.gate("127.0.0.1", server)
    for _ in range(100):
        client = await ends.client(gate)
        assert await answer(client, GREETINGS["store"]) == NONCE
        client.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
@pytest.mark.usefixtures("impatient")
async def test_another_users_direct_client_gets_no_byte(ends, nursery, monkeypatch, host):
    gate = ends.gate(host)
    nursery.start_soon(answer_ident, gate, KEY)
    be_another_user(monkeypatch)
    assert await answer(await ends.client(gate)) == b""
    assert not ends.served


@pytest.mark.usefixtures("impatient")
async def test_a_host_without_the_key_claims_nobody(ends):
    gate = ends.gate()
    client = await ends.client(gate)
    await client.send(b"hello")
    await answer_ident(gate, b"another")
    assert await client.receive() == b""
    assert not ends.served


async def test_a_host_stops_answering_once_the_gate_has_gone():
    listener = listen("127.0.0.2")
    gate = listener.getsockname()
    async with trio.open_nursery() as host:
        async with trio.open_nursery() as store:
            store.start_soon(partial(Gate(gate, KEY, Relay()).serve, listener, strangers=8))
            (await dial_gate(gate, KEY, GateRequest.IDENT)).close()
            host.start_soon(answer_ident, gate, KEY)
            await trio.testing.wait_all_tasks_blocked(0.02)
            assert len(host.child_tasks) == 1
            store.cancel_scope.cancel()
        await until(lambda: not host.child_tasks)


async def test_address_translation_between_hosts_is_an_error_that_says_so(ends):
    with listen("127.0.0.1") as listener:
        host = await ends.client(listener.getsockname())
        await host.tell("10.0.0.5")
        with listener.accept()[0] as sock, pytest.raises(AddressTranslated, match=r"10\.0\.0\.5.*Use a"):
            await IdentClient().ask_over(Stream(sock))


@pytest.mark.parametrize("ask", [owners._user_by_sock_diag, owners._user_by_table])
@pytest.mark.parametrize(
    ("host", "dialled"), [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")]
)
def test_the_kernel_names_the_user_of_a_connection_only_while_it_is_held(ask, host, dialled):
    if ask is owners._user_by_sock_diag and not owners._has_sock_diag():
        pytest.skip("this kernel has no sock_diag")
    with ExitStack() as stack:
        try:
            server = stack.enter_context(listen(host)).getsockname()[:2]
            sock = stack.enter_context(socket.create_connection((dialled, server[1])))
        except OSError:
            pytest.skip("this host has no IPv6")
        client = host, sock.getsockname()[1]
        assert ask(client, server) == os.geteuid()
        assert ask(server, (host, 1)) is None  # The kernel would answer with the listener.
        sock.close()
        assert ask(client, server) is None


@pytest.mark.parametrize(
    "scenario",
    ["lighthouse", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("http", "program"))],
)
def test_real_servers_off_loopback(scenario, tmp_path):
    needs_namespaces()
    if not shutil.which("ip"):
        pytest.skip("needs iproute2, to join network namespaces")
    # The shell stays as the first process, which has to reap orphans.
    python = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "tests.net.off_loopback", scenario]
    subprocess.run(
        [*OWN_NETWORK, *python], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )
