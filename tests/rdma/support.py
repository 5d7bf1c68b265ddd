"""What the RDMA tests share. Nothing here imports torch, which takes minutes in the emulated guest."""

import multiprocessing
import os
import random
import socket
import time
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import IPv6Address

import pytest

from otptorch.native.rdma import Gid, Port
from otptorch.net.blocking import BlockingStream

PATIENCE = 120
MIB = 1 << 20
# Asked for, not detected: a guest whose device is broken must fail, not skip.
HAS_DEVICE = os.environ.get("OTPTORCH_TEST_RDMA") == "1"


LINK_LOCAL = Gid(0, IPv6Address("fe80::1"), 1)


def port(device, **changes):
    return replace(Port(device, 1, "active", "RoCE", 0, 1024, 1 << 30, (LINK_LOCAL,)), **changes)


def needs_device():
    if not HAS_DEVICE:
        pytest.skip("needs an RDMA device; `make test-rdma` runs it on Soft-RoCE", allow_module_level=True)


def noise(size, seed=0):
    """The period is a prime, so bytes that land in the wrong place show."""
    block = random.Random(seed).randbytes(65_537)
    return bytearray((block * (size // len(block) + 1))[:size])


def stream_on(sock):
    return BlockingStream(sock, time.monotonic() + PATIENCE)


@contextmanager
def peer(function):
    """Runs `function(stream)` in a fork, and gives the other end of that stream and the process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = socket.create_connection(listener.getsockname())
        theirs, _ = listener.accept()

    def run():
        ours.close()
        function(stream_on(theirs))

    process = multiprocessing.get_context("fork").Process(target=run)
    with ours:
        with theirs:
            process.start()
        try:
            yield stream_on(ours), process
        finally:
            process.kill()
            process.join(PATIENCE)


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode
