import socket

import pytest
import trio
import trio.testing

import otptorch as otp
from tests.support import until


@pytest.mark.parametrize(
    "request_bytes",
    [b'{"type": "InjectFault", "kind": "\xff"}', b'{"x": ' + b"[" * 50_000],
    ids=["text", "depth"],
)
async def test_a_garbled_control_request_is_refused(tmp_path, monkeypatch, request_bytes):
    monkeypatch.chdir(tmp_path)
    async with otp.open_tree(otp.Worker("w", trio.sleep_forever), run_dir=tmp_path):
        await until((tmp_path / "control.sock").exists)
        await trio.testing.wait_all_tasks_blocked()
        with trio.socket.socket(socket.AF_UNIX) as client:
            await client.connect("control.sock")
            await client.send(request_bytes)
            assert b'"ok":false' in await client.recv(4096)
