"""Scenarios that need addresses other than loopback. `test_tunnels.py` runs each in a network of its own."""

import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import trio

from otptorch.runtime.tunnels import Tunnel, Tunnels, TunnelService
from otptorch.training.compat.torchft_import import load_extension
from tests.actors import network
from tests.support import OTPTORCH, PATIENCE, ROOT, wait_for

KEY = b"k" * 32
FIRST, SECOND = "10.99.1.1", "10.99.1.2"
LONG = timedelta(seconds=PATIENCE)


def serve_as_an_agent_does():
    network.ip("link set lo up", f"addr add {FIRST}/32 dev lo", f"addr add {SECOND}/32 dev lo")
    service = TunnelService()
    os.environ.update(service.variables)
    threading.Thread(target=trio.run, args=[service.serve], daemon=True).start()


def listening():
    return {tuple(one.laddr) for one in psutil.Process().net_connections() if one.status == "LISTEN"}


def lighthouse():
    """A client keeps its one address while the Lighthouse moves to another host and port."""
    serve_as_an_agent_does()
    torchft = load_extension()
    owners = [Tunnels(FIRST, KEY), Tunnels(SECOND, KEY)]
    servers, ports = [], []
    for owner in owners:
        with owner.behind_gate(0) as place:
            servers.append(torchft.LighthouseServer(f"{place.host}:{place.port}", 1, 100, 10, 60_000))
        ports.append(place.port)
    tunnel = Tunnel(f"http://{FIRST}:{ports[0]}", KEY)
    client = torchft.LighthouseClient(tunnel.address, LONG)
    assert [each.replica_id for each in client.quorum("before", LONG).participants] == ["before"]

    owners[0].close()
    wait_for(lambda: (FIRST, ports[0]) not in listening())
    client.heartbeat("before")  # A connection outlives its gate's listener.
    (carried,) = [one for one in psutil.Process().net_connections() if one.raddr == (FIRST, ports[0])]
    tunnel.redirect(f"http://{SECOND}:{ports[1]}")
    wait_for(lambda: carried not in psutil.Process().net_connections())

    def members():
        try:
            return [each.replica_id for each in client.quorum("after", LONG).participants]
        except RuntimeError:  # It had yet to see that its connection has ended.
            return None

    # The first Lighthouse would wait for "before" too.
    assert wait_for(members) == ["after"]

    with (
        pytest.raises(OSError, match="Use an address of this host"),
        Tunnels("10.99.1.3", KEY).behind_gate(0),
    ):
        pass
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(OSError, match="Use a free port"), owners[1].behind_gate(taken.getsockname()[1]):
            pass
        assert (SECOND, taken.getsockname()[1]) not in listening()


def http():
    """TorchFT's own checkpoint server, as a script might use it without a Manager."""
    import torch
    from torchft.checkpointing import HTTPTransport

    from otptorch.training.compat.torchft_bind import confine_http_transports

    serve_as_an_agent_does()
    hosts = iter([FIRST, SECOND])
    confine_http_transports(lambda: Tunnels(next(hosts), KEY))
    donor, joiner = HTTPTransport(LONG, 2), HTTPTransport(LONG, 2)
    wait_for(lambda: {host for host, _ in listening()} == {"127.0.0.1", FIRST, SECOND})
    state = {"first": torch.randn(1 << 22), "second": torch.arange(5)}
    donor.send_checkpoint([1], 7, state, LONG)
    torch.testing.assert_close(joiner.recv_checkpoint(0, donor.metadata(), 7, LONG), state, rtol=0, atol=0)
    for transport in (donor, joiner):
        transport.shutdown()
    wait_for(lambda: not listening())


def program():
    """Ranks with nothing of ours inside them find their store at MASTER_ADDR and MASTER_PORT."""
    Path("enough").touch()
    words = ["launch", "--nnodes=2", "--nproc-per-node=2", "--master-addr=10.99.0.11", "--no-python"]
    script = [sys.executable, ROOT / "tests/cli/scripts/ddp.py"]
    env = os.environ | {"OTPTORCH_SECRET": "a secret of this test's"}
    with network.hosts(2) as hosts:
        launchers = [
            subprocess.Popen([*enter, OTPTORCH, *words, f"--node-rank={rank}", *script], env=env)
            for rank, enter in enumerate(hosts.values())
        ]
        assert [each.wait(PATIENCE) for each in launchers] == [0, 0]


if __name__ == "__main__":
    {"lighthouse": lighthouse, "http": http, "program": program}[sys.argv[1]]()
