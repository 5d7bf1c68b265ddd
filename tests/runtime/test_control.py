import socket

import pytest
import trio

import otptorch as otp
from otptorch.controller import control


async def test_the_controller_listens_for_exactly_as_long_as_the_block_runs(tmp_path):
    async with otp.open_tree(otp.Worker("w", trio.sleep_forever), run_dir=tmp_path):
        assert control.is_served(tmp_path)
    assert not (tmp_path / "control.sock").exists()


@pytest.mark.parametrize(
    "request_bytes",
    [b'{"type": "InjectFault", "kind": "\xff"}', b'{"x": ' + b"[" * 50_000],
    ids=["text", "depth"],
)
async def test_a_garbled_control_request_is_refused(tmp_path, monkeypatch, request_bytes):
    monkeypatch.chdir(tmp_path)
    async with otp.open_tree(otp.Worker("w", trio.sleep_forever), run_dir=tmp_path):
        with trio.socket.socket(socket.AF_UNIX) as client:
            await client.connect("control.sock")
            await client.send(request_bytes)
            assert b'"ok":false' in await client.recv(4096)
