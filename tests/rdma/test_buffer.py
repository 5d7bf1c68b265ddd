"""RDMA buffers between real actors: over TCP in `make test`, and over Soft-RoCE in `make test-rdma`."""

import copy
import os
import pickle
import signal
import socket
import weakref
from array import array
from dataclasses import replace

import psutil
import pytest
import trio

import otptorch as otp
from otptorch.actors.buffers import user as users_side
from otptorch.actors.buffers import wire
from otptorch.native.rdma_connection import Remote
from tests.actors.support import Gate, freeze, kill, puppets
from tests.rdma.support import HAS_DEVICE, MIB, noise
from tests.support import events, leaving_nothing, until

TRANSPORT = "rdma" if HAS_DEVICE else "tcp"
SIZE = 2 * MIB + 5


def lend(actor):
    actor.data = noise(SIZE)
    return otp.RdmaBuffer(actor.data)


def altered(buffer, **changes):
    other = copy.copy(buffer)
    other._info = replace(buffer._info, **changes)
    return other


async def read(buffer, size=None):
    data = bytearray(size or buffer.size)
    assert await buffer.read_into(data) == TRANSPORT
    return data


async def check_that_a_busy_owner_is_read_and_written(owner, user, gate):
    def read_then_write(_actor, buffer):
        data = bytearray(buffer.size)
        ways = buffer.blocking().read_into(data), buffer.blocking().write_from(b"mark", offset=MIB)
        return data == noise(SIZE), ways

    buffer = await owner.do.call_one(lend)
    await owner.do.broadcast(gate.hold)
    await gate.reached()
    assert await user.do.call_one(read_then_write, buffer) == (True, (TRANSPORT, TRANSPORT))
    expected = noise(SIZE)
    expected[MIB : MIB + 4] = b"mark"
    assert await read(buffer) == expected
    gate.open()
    assert await owner.do.call_one(lambda actor: actor.data) == expected


async def check_a_frozen_owner(owner):
    buffer, pid = await owner.do.call_one(lend), await owner.pid.call_one()
    await read(buffer, 8)
    await freeze(pid)
    late = bytearray(SIZE)
    if HAS_DEVICE:  # Its processor plays no part.
        assert await read(buffer) == noise(SIZE)
    else:
        with pytest.raises(TimeoutError, match="raise timeout="):
            await buffer.read_into(late, timeout=0.1)
    os.kill(pid, signal.SIGCONT)
    assert await read(buffer) == noise(SIZE) and late == bytes(SIZE)


async def check_that_any_holder_drops_it_for_all(owner, user):
    buffer = await owner.do.call_one(lend)
    await read(buffer, 8)
    await user.do.call_one(lambda _: buffer.blocking().drop())
    with pytest.raises(otp.BufferLost, match="was dropped"):
        await buffer.write_from(b"too late")
    assert await owner.do.call_one(lambda actor: actor.data) == noise(SIZE)


async def check_a_killed_owner(owner):
    buffer = await owner.do.call_one(lend)
    await read(buffer, 8)
    await kill(await owner.pid.call_one())
    with pytest.raises(otp.BufferLost, match="root/m/0"):
        await buffer.read_into(bytearray(8))
    await buffer.drop()
    assert await read(await owner.do.call_one(lend), 8) == noise(8)


async def test_between_actors(tmp_path):
    """One tree for all the checks, because an interpreter takes seconds to start in the guest."""
    with leaving_nothing():
        async with otp.open_tree(otp.Supervisor("root", [puppets(2)]), run_dir=tmp_path / "run") as tree:
            owner, user = tree["root/m"].slice(p=0), tree["root/m"].slice(p=1)
            await check_that_a_busy_owner_is_read_and_written(owner, user, Gate(tmp_path))
            connections = psutil.Process(await owner.pid.call_one()).net_connections("inet")
            assert [each.laddr.ip for each in connections if each.status == "LISTEN"] == ["127.0.0.1"]
            await check_a_frozen_owner(owner)
            await check_that_any_holder_drops_it_for_all(owner, user)
            await check_a_killed_owner(owner)
    lines = events(tmp_path / "run", "buffer_connected")
    us = f"process {os.getpid()}"
    assert sorted(line.user for line in lines) == [us, us, "root/m/1"]  # We met the replacement too.
    for line in lines:
        assert (line.owner, line.transport) == ("root/m/0", TRANSPORT)
        assert (bool(line.port), bool(line.reason)) == (HAS_DEVICE, not HAS_DEVICE)


async def test_many_tasks_write_their_parts_at_once():
    buffer = pickle.loads(pickle.dumps(otp.RdmaBuffer(data := bytearray(8 * 5000))))
    async with trio.open_nursery() as nursery:
        for n in range(8):
            nursery.start_soon(lambda n=n: buffer.write_from(noise(5000, n), offset=5000 * n))
    assert data == b"".join(noise(5000, n) for n in range(8))
    await buffer.drop()


async def test_the_memory_is_held_until_it_is_dropped():
    buffer = otp.RdmaBuffer(data := array("d", [1.5, 2.5]))
    watched = weakref.ref(data)
    del data
    assert await buffer.read_into(second := array("d", [0]), offset=8) == TRANSPORT and second[0] == 2.5
    await buffer.drop()
    await until(lambda: watched() is None)


async def test_mistakes_are_refused_with_the_cure():
    buffer, constant = otp.RdmaBuffer(bytearray(8)), otp.RdmaBuffer(bytearray(8), readonly=True)
    for error, cure, mistake in [
        (ValueError, "not within", lambda: buffer.read_into(bytearray(9))),
        (ValueError, "not within", lambda: buffer.write_from(b"ab", offset=7)),
        (ValueError, "not within", lambda: buffer.write_from(b"ab", offset=-1)),
        (ValueError, "read-only memory", lambda: buffer.read_into(b"constant")),
        (ValueError, "is read-only", lambda: constant.write_from(b"a")),
        (ValueError, "is read-only", lambda: otp.RdmaBuffer(b"bytes").write_from(b"a")),
        (ValueError, "contiguous copy", lambda: buffer.write_from(memoryview(b"abcd")[::2])),
        (ValueError, "seconds above 0", lambda: buffer.write_from(b"a", timeout=0)),
        (TypeError, "not list", lambda: buffer.write_from([1])),
    ]:
        with pytest.raises(error, match=cure):
            await mistake()
    assert await otp.RdmaBuffer(b"").read_into(bytearray()) == "tcp"


async def test_the_owner_enforces_the_key_the_bounds_and_readonly():
    data = noise(64)
    buffer = otp.RdmaBuffer(memoryview(data)[:32], readonly=True)
    owner = buffer._info.owner
    assert owner.key.hex() not in repr(buffer._info) and repr(owner.key) not in repr(buffer._info)
    with socket.create_connection((owner.host, owner.port)):  # A silent stranger holds nobody up.
        for attempt in [
            lambda: altered(buffer, owner=replace(owner, key=b"wrong")).read_into(bytearray(8)),
            lambda: altered(buffer, size=64).read_into(bytearray(64)),
            lambda: altered(buffer, writable=True).write_from(bytes(8)),
        ]:
            with pytest.raises(otp.BufferLost):
                await attempt()
        assert await read(buffer) == noise(32) and data == noise(64)


@pytest.mark.skipif(not HAS_DEVICE, reason="needs an RDMA device; `make test-rdma` runs it on Soft-RoCE")
async def test_where_rdma_fails_tcp_takes_over(monkeypatch):
    from otptorch.actors.buffers import user

    buffer = otp.RdmaBuffer(noise(4096))
    address, key = buffer._info.remote
    for handle, setting in [(altered(buffer, remote=Remote(address, key ^ 1)), ""), (buffer, "off")]:
        with monkeypatch.context() as patch:
            patch.setattr(user, "_idle", idle := [])
            patch.setenv("OTPTORCH_RDMA", setting)
            assert await handle.read_into(data := bytearray(4096)) == "tcp" and data == noise(4096)
            idle.pop().close()


@pytest.mark.skipif(not HAS_DEVICE, reason="needs an RDMA device; `make test-rdma` runs it on Soft-RoCE")
async def test_rdma_is_tried_again_after_a_failure_but_not_at_once_after_two(monkeypatch):
    from otptorch.actors.buffers import user

    monkeypatch.setattr(user, "_idle", idle := [])
    monkeypatch.setattr(user, "_RDMA_PAUSES", (0, 1000))
    buffer = otp.RdmaBuffer(noise(64))
    address, key = buffer._info.remote
    broken = altered(buffer, remote=Remote(address, key ^ 1))
    ways = [await each.read_into(bytearray(64)) for each in (broken, buffer, broken, broken, buffer)]
    assert ways == ["tcp", "rdma", "tcp", "tcp", "tcp"]
    idle[0]._try_rdma_at -= 1000
    assert await read(buffer) == noise(64)
    idle.pop().close()


def test_a_user_forgets_the_oldest_addresses_of_an_owner_that_keeps_restarting(monkeypatch):
    monkeypatch.setattr(users_side, "_known_ways", {})
    monkeypatch.setattr(users_side, "_KNOWN_WAYS_LIMIT", 3)
    attempts = [wire.OwnerAddress("owner", "127.0.0.1", port, b"key") for port in range(5)]
    assert all(users_side._is_new_way(attempt, "tcp") for attempt in attempts)
    assert not any(users_side._is_new_way(attempt, "tcp") for attempt in attempts[2:])
    assert len(users_side._known_ways) == 3
