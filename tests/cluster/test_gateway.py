"""Who gets in at the controller's port. The agents here are real, or speak for themselves over real TLS."""

import contextlib
import os
import pickle
import random
import ssl

import msgspec
import pytest
import trio

import otptorch as otp
from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.frames import HEADER, framed
from otptorch.runtime import dial, gateway
from otptorch.runtime.credentials import Credentials
from tests.cluster.standin import StandIn
from tests.support import events, until


def seen(on):
    return [msgspec.json.decode(order.credentials, type=Credentials) for order in on.submitted]


def sleeper(on):
    return otp.Supervisor("root", [otp.Supervisor("held", [otp.Command("sleep", ["sleep", "600"])], on=on)])


class Touch:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


async def connect(credentials, *, tls):
    stream = await trio.open_tcp_stream(credentials.address, credentials.port)
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return trio.SSLStream(stream, context, https_compatible=True) if tls else stream


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch, no_leftovers):
    monkeypatch.chdir(tmp_path)


async def test_strangers_are_hung_up_on_and_disturb_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "STRANGERS_AT_ONCE", 16)
    attempts = [
        random.Random(0).randbytes(5000),
        b"GET / HTTP/1.1\r\n\r\n",
        HEADER.pack(1 << 30) + bytes(100),
        framed(pickle.dumps(Touch())),
        framed(b'{"x":' + b"[" * 4000),
        framed(b'{"token": "\xff", "software": "", "agent": ""}'),
        framed(b'{"token": "guess", "software": "other", "agent": "a"}'),
    ]
    async with otp.open_tree(sleeper(on := StandIn()), run_dir="run") as tree:
        pid = tree["root/held/sleep"].pid
        for data, tls in [(data, tls) for data in attempts for tls in (False, True)]:
            with trio.fail_after(5), contextlib.suppress(trio.BrokenResourceError):
                async with await connect(seen(on)[0], tls=tls) as stream:
                    await stream.send_all(data)
                    assert b"otptorch" not in b"".join([answer async for answer in stream])
        assert tree["root/held/sleep"].running and tree["root/held/sleep"].pid == pid

        idlers = [await connect(seen(on)[0], tls=False) for _ in range(64)]
        await tree["root"].terminate_child("held")
        with trio.fail_after(HANDSHAKE_SECONDS * 6):
            await tree["root"].restart_child("held")
        for idler in idlers:
            await idler.aclose()
    assert pid and {event.reason for event in events("run", "child_exited")} == {"shutdown"}
    assert not (tmp_path / "unpickled").exists()
    assert seen(on)[0].token not in (tmp_path / "run/events.jsonl").read_text()


async def test_a_token_admits_only_its_own_hosts_and_only_while_its_allocation_lives():
    async with otp.open_tree(sleeper(on := StandIn())) as tree:
        with pytest.raises(dial.AgentRefused, match="has all its hosts"):
            await dial.Dialler(seen(on)[0]).connect()
        with pytest.raises(dial.AgentRefused, match="not this job's controller"):
            await dial.Dialler(
                msgspec.structs.replace(seen(on)[0], certificate=gateway.new_identity()[0])
            ).connect()
        os.kill(tree["root/held/sleep"]._node.context.allocation.granted[0].agent_pid, 9)
        await until(lambda: len(seen(on)) == 2 and tree["root/held/sleep"].running)
        with pytest.raises(dial.AgentRefused, match="has ended"):
            await dial.Dialler(seen(on)[0]).connect()
    with pytest.raises(dial.AgentRefused, match="the controller has gone"):
        await dial.Dialler(seen(on)[1]).connect()


async def test_another_version_is_refused_with_both_versions_named(monkeypatch):
    monkeypatch.setattr(gateway, "software", lambda: "otptorch 99 on Python 4.0")
    with pytest.raises(otp.StartFailed, match=r"a host has otptorch .* controller otptorch 99 on Python 4.0"):
        async with otp.open_tree(sleeper(StandIn())):
            pass
