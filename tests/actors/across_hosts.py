"""The scenarios of test_hosts.py. Each runs as a controller in a network namespace of its own."""

import os
import pickle
import socket
import struct
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import trio

import otptorch as otp
from otptorch.actors.transport.address import DIAL_SECONDS
from otptorch.actors.transport.channel import Kind
from otptorch.journal.causes import LostHost
from tests.actors import network
from tests.actors.support import AsyncPuppet, Gate, Touch, puppets
from tests.cluster.standin import StandIn
from tests.support import PATIENCE

LEASE = 6


def away(nodes, mesh, hosts=1, lease=LEASE):
    on = StandIn(nodes=nodes, address=network.CONTROLLER, hosts=hosts, lease=lease)
    return otp.Supervisor(f"for-{mesh.name}", [mesh], on=on)


def host(_actor):
    return os.environ.get("OTPTORCH_HOST")


def listening(_actor=None):
    return [tuple(one.laddr) for one in psutil.Process().net_connections("inet") if one.status == "LISTEN"]


def is_shared(_actor, array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return "otptorch-message" in line
    raise LookupError


def lend(actor, value):
    actor.array = np.full(1 << 20, value)
    return otp.RdmaBuffer(actor.array)


def add_one(_actor, buffer):
    buffer.blocking().read_into(array := np.zeros(1 << 20, int))
    buffer.blocking().write_from(array + 1)


def relay(_actor, target, fn, *args):
    return target.do.blocking().call_one(fn, *args)


def report(actor, value):
    actor.notes.append(value)


async def check_calls(home, far):
    first, neighbour, other = (far.slice(p=rank) for rank in range(3))
    assert list((await far.do.call(host)).values()) == ["n1", "n1", "n2", "n2"]
    assert await first.do.call_one(relay, other, host) == "n2"
    assert not await home.do.call_one(listening)
    assert await other.do.call_one(relay, home, host) is None
    assert [address for address, _ in await home.do.call_one(listening)] == [network.CONTROLLER]
    assert [address for address, _ in await other.do.call_one(listening)] == ["10.99.0.12"]
    assert {address for address, _ in listening()} == {network.CONTROLLER, "127.0.0.1"}  # Our buffer.

    array = np.arange(1 << 21)
    assert all((echo == array).all() for echo in (await far.echo.call(array)).values())
    pair = far.slice(p=slice(1, 3))
    shared = await first.do.call_one(lambda _: list(pair.do.blocking().call(is_shared, array).values()))
    assert shared == [True, False] and await home.do.call_one(is_shared, array)
    assert await neighbour.pid.choose() == far.pids()[1]


async def check_buffers(home, far, older):
    first, other = far.slice(p=0), far.slice(p=2)
    for owner, users in [(first, (other, home)), (home, (first, other))]:
        buffer = await owner.do.call_one(lend, 5)
        for user in users:
            await user.do.call_one(add_one, buffer)
        assert await owner.do.call_one(lambda actor: set(actor.array)) == {7}
    await other.do.call_one(add_one, older)
    await other.do.call_one(lambda _: older.blocking().drop())
    with pytest.raises(otp.ActorError, match="BufferLost"):
        await first.do.call_one(add_one, older)


def pester(targets, flag):
    """Returns the connections that it leaves idle."""
    payload = pickle.dumps(Touch(flag))
    frames = [struct.pack("!B?QQ", Kind.CALL, False, 0, size) + payload for size in (len(payload), 1 << 62)]
    idle = ExitStack()
    for target in targets:
        for junk in (os.urandom(1 << 16), *frames, *(os.urandom(64) + frame for frame in frames)):
            with socket.create_connection(target) as sock, suppress(OSError):
                sock.sendall(junk)
        for _ in range(200):
            idle.enter_context(socket.create_connection(target))
    return idle


async def check_strangers(home, far, folder):
    target, caller = far.slice(p=0), far.slice(p=3)
    pids, buffer = far.pids(), await target.do.call_one(lend, 0)
    descriptors = psutil.Process(pids[0]).num_fds()
    ports = [*await target.do.call_one(listening), *await home.do.call_one(listening), *listening()]
    with await trio.to_thread.run_sync(pester, ports, folder / "unpickled"):
        # This one has made no connection yet: it needs the directory, and each of those ports.
        assert await caller.do.call_one(relay, target, host) == "n1"
        assert await caller.do.call_one(relay, home, host) is None
        await caller.do.call_one(add_one, buffer)
        assert psutil.Process(pids[0]).num_fds() < descriptors + 2 * 140
    assert far.pids() == pids and not (folder / "unpickled").exists()


async def calls(nodes, folder):
    """The handle and the buffer that other hosts get here are older than the tree's first cluster."""
    async with otp.open_tree(otp.Supervisor("root", [puppets(name="home")], max_restarts=0)) as tree:
        home = tree["root/home"]
        assert not listening()
        older = otp.RdmaBuffer(array := np.full(1 << 20, 1))
        await tree["root"].start_child(away(nodes, puppets(4, AsyncPuppet), hosts=2, lease=60))
        await check_calls(home, far := tree["root/for-m/m"])
        await check_buffers(home, far, older)
        assert set(array) == {2}
        await check_strangers(home, far, folder)
        process = otp.Process("p", relay, None, home, report, "from afar", restart="temporary")
        await tree["root/for-m"].start_child(process)
        while not await home.noted.call_one():
            await trio.sleep(0.01)


async def check_a_short_cut(one, peer, name):
    """Calls in flight, and one that has yet to dial, get their answers."""
    pid = await one.pid.call_one()

    async def expect(call, *args):
        assert await call(*args) == pid

    network.cut(name)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(expect, one.pid.call_one)
        nursery.start_soon(expect, peer.do.call_one, relay, one, lambda _: os.getpid())
        await trio.sleep(2)  # The length of the cut.
        network.mend(name)


async def check_a_lost_host(one, peer, name, gate):
    buffer = await one.do.call_one(lend, 0)
    await peer.do.call_one(add_one, buffer)
    failed = {}

    async def fails(what, error, match, call, *args):
        with pytest.raises(error, match=match):
            await call(*args)
        failed[what] = time.monotonic()

    async def dials_into_silence():
        assert await trio.to_thread.run_sync(one.do.blocking().call_one, host) not in (name, None)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(fails, "here", otp.ActorDied, "before it answered", one.do.call_one, gate.hold)
        await gate.reached()
        network.cut(name)
        nursery.start_soon(fails, "afar", otp.ActorError, "ActorDied", peer.do.call_one, relay, one, host)
        nursery.start_soon(fails, "buffer", otp.BufferLost, "silent", buffer.read_into, bytearray(8))
        nursery.start_soon(dials_into_silence)
        assert isinstance((await one.wait()).cause, LostHost)
        declared = time.monotonic()
    assert len(failed) == 3 and max(failed.values()) < declared + DIAL_SECONDS
    assert await peer.do.call_one(relay, one, host) == await one.do.call_one(host) != name
    with trio.fail_after(LEASE), pytest.raises(otp.BufferLost):
        await buffer.read_into(bytearray(8))


async def cuts(nodes, folder):
    meshes = [away(nodes, puppets(name="one", shutdown=1)), away(nodes, puppets(name="peer"), lease=60)]
    async with otp.open_tree(otp.Supervisor("root", meshes, max_restarts=1)) as tree:
        one, peer = tree["root/for-one/one"], tree["root/for-peer/peer"]
        name = await one.do.call_one(host)
        await peer.pid.call_one()
        await check_a_short_cut(one, peer, name)
        await check_a_lost_host(one, peer, name, Gate(folder))


async def distributed(nodes, folder):
    import torch

    mesh = puppets({"hosts": 2}, distributed="cpu")
    async with otp.open_tree(otp.Supervisor("root", [away(nodes, mesh, hosts=2, lease=60)])) as tree:
        grid, whole = tree["root/for-m/m"], torch.randn(512, 256)
        assert list((await grid.do.call(host)).values()) == ["n1", "n2"]
        halves = await otp.shard(grid, whole, hosts=0)
        summed = await (await halves.apply(torch.sum, 0)).reduce()
        torch.testing.assert_close(await summed.fetch(), whole.sum(0), atol=1e-3, rtol=0)
        assert torch.equal(await halves.fetch(), whole)


async def main(scenario, folder):
    with network.hosts(3) as nodes, trio.fail_after(PATIENCE):
        await globals()[scenario](nodes, Path(folder))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
