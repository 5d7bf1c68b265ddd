"""Only the tree's own processes are heard. Every socket here is one that the test's own mesh opened."""

import dataclasses
import os
import pickle
import socket
import struct
from contextlib import suppress

import psutil
import pytest
import trio

import otptorch as otp
from otptorch.actors.transport import channel
from otptorch.actors.transport.address import Address, listen, new_name
from tests.actors.support import Touch, open_mesh
from tests.support import PATIENCE

pytestmark = pytest.mark.usefixtures("no_leftovers")


def listeners(pid):
    return [one.laddr for one in psutil.Process(pid).net_connections("inet") if one.status == "LISTEN"]


async def test_a_local_mesh_opens_no_port():
    async with open_mesh() as mesh:
        assert not listeners(await mesh.pid.call_one())


async def test_nothing_from_a_peer_without_the_key_is_unpickled(tmp_path):
    payload = pickle.dumps(Touch(tmp_path / "unpickled"))
    frame = struct.pack("!B?QQ", channel.Kind.CALL, False, 0, len(payload)) + payload
    async with open_mesh(transport="tcp") as mesh:
        (address,) = listeners(pid := await mesh.pid.call_one())
        assert address.ip == "127.0.0.1"
        for opening in ("none", "guessed", "reflected"):
            async with await trio.open_tcp_stream(*address) as stream:
                challenge = await stream.receive_some(32)
                if opening == "reflected":
                    await stream.send_all(challenge)
                    await stream.send_all(await stream.receive_some(32) + frame)
                else:
                    await stream.send_all((os.urandom(64) if opening == "guessed" else b"") + frame)
                with trio.fail_after(PATIENCE), suppress(trio.BrokenResourceError):
                    async for _ in stream:  # Until the actor hangs up.
                        pass
        silent = [socket.create_connection(address) for _ in range(300)]
        assert await trio.to_thread.run_sync(mesh.pid.blocking().call_one) == pid  # On a new connection.
        assert psutil.Process(pid).num_fds() < 200
        for sock in silent:
            sock.close()
    assert not (tmp_path / "unpickled").exists()


async def test_a_caller_does_not_trust_a_listener_without_the_key():
    listener, address = listen(new_name(), "127.0.0.1")

    async def impostor():
        await trio.lowlevel.wait_readable(listener)
        with listener.accept()[0] as sock, pytest.raises(OSError):
            await channel.CallChannel(sock, address, b"another key", dialled=False).prove()

    with listener:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(impostor)
            with pytest.raises(PermissionError, match="does not belong"):
                await channel.dial(address, b"the key")


def test_another_users_process_is_refused(monkeypatch):
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with ours, theirs, pytest.raises(PermissionError, match="another user"):
        channel.CallChannel(ours, Address("test"), b"key", dialled=False)


async def test_the_directory_tells_nothing_to_a_handle_with_the_wrong_key():
    async with open_mesh() as mesh:
        directory = dataclasses.replace(mesh._route.directory, key=b"wrong")
        forged = otp.Actors(dataclasses.replace(mesh._route, directory=directory), mesh._region)
        with pytest.raises(PermissionError, match="does not belong"):
            await forged.pid.call_one()
        assert await mesh.echo.call_one(1) == 1


async def test_a_handle_travels_in_a_message_without_the_key(monkeypatch):
    sent, write = [], channel.CallChannel.send
    monkeypatch.setattr(channel.CallChannel, "send", lambda *args: sent.append(args[-1]) or write(*args))
    async with open_mesh() as mesh:
        returned = await mesh.echo.call_one(mesh)
        assert await returned.echo.call_one(1) == 1
    traffic = b"".join(bytes(parcel.data) for parcel in sent)
    assert mesh.path.encode() in traffic and mesh._route.directory.key not in traffic
