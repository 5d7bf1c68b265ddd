"""The healing transport, between threads, over real sockets."""

import errno
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import torch

from otptorch.training.rank.quorum import Dissolved, Quorum
from otptorch.training.script.transport import Transport
from otptorch.training.state.heal.channel import HealChannel
from otptorch.training.state.heal.destination import Destination
from tests.training.probes import digest

UNUSED = timedelta(0)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def transport(pool):
    made = []

    def make(secret=b"ours", quorum=1):
        made.append((quorum := Quorum(quorum), Transport("127.0.0.1", secret, 60, lambda: quorum)))
        return made[-1][1], quorum

    yield make
    for quorum, each in made:
        quorum.dissolve()
        each.shutdown()


def receive(joiner, donor):
    return joiner[0].recv_checkpoint(0, donor[0].metadata(), 7, UNUSED)


def test_any_state_arrives_equal(pool, transport):
    shared = torch.randn(3)
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.int64]
    state = {
        "dtypes": [torch.randn(4, 3).to(dtype) for dtype in dtypes],
        "odd": [
            torch.randn(4, 6).T[::2],
            torch.tensor(1.5),
            torch.empty(0, 3),
            torch.nn.Parameter(shared + 1),
        ],
        "tied": [shared, shared],
        "plain": (1, "two", None),
    }
    donor = transport()
    sending = pool.submit(donor[0].send_checkpoint, [1, 2], 7, state, UNUSED)
    for _ in range(2):
        received = receive(transport(), donor)
        assert digest(received) == digest(state) and received["tied"][0] is received["tied"][1]
        assert [each.dtype for each in received["dtypes"]] == dtypes and received["odd"][0].shape == (3, 4)
    sending.result(30)


def test_strangers_get_nothing_and_disturb_nothing(pool, transport):
    donor = transport()
    sending = pool.submit(donor[0].send_checkpoint, [1], 7, {"secret": torch.ones(2)}, UNUSED)
    host, port = donor[0].metadata().split()[:2]
    with (
        closing(socket.create_connection((host, int(port)))),
        socket.create_connection((host, int(port))) as noisy,
    ):
        noisy.sendall(bytes(64))
        assert len(noisy.makefile("rb").read()) == 64  # A challenge and a proof, and then the end.
        for stranger in (transport(secret=b"theirs"), transport(quorum=0)):
            with pytest.raises(ConnectionError):
                receive(stranger, donor)
        assert receive(transport(), donor)["secret"].tolist() == [1, 1]
        sending.result(30)


def test_a_transfer_that_breaks_off_gives_no_state(pool, transport, monkeypatch):
    donor, send = transport(), HealChannel.send_tensor

    def send_and_fail(self, tensor):
        send(self, tensor)
        raise BrokenPipeError

    monkeypatch.setattr(HealChannel, "send_tensor", send_and_fail)
    sending = pool.submit(donor[0].send_checkpoint, [1], 7, [torch.ones(2), torch.ones(2)], UNUSED)
    with pytest.raises(ConnectionError, match="middle of a heal"):
        receive(transport(), donor)
    donor[1].dissolve()
    with pytest.raises(Dissolved):
        sending.result(30)


def large():
    return torch.randn(900_001)


@pytest.mark.parametrize("way", ["local", "tcp"])
def test_large_tensors_land_in_the_joiners_own_where_those_fit(pool, transport, monkeypatch, way):
    if way == "tcp":  # As from another host.
        monkeypatch.setattr(socket.socket, "connect_ex", lambda *_: errno.ECONNREFUSED)
    tied, flat = large(), large()
    theirs = {name: large() for name in ("same", "new", "shape", "dtype", "a", "b", "whole", "strided")}
    theirs |= {"tied": [tied, tied.detach()], "part": large()[:500_000], "small": torch.ones(3)}
    ours = {"same": torch.nn.Parameter(large()), "shape": large()[1:], "dtype": large().double()}
    ours |= {"a": (one := large()), "b": one, "whole": flat, "part": flat[100:500_100]}
    ours |= {
        "strided": torch.randn(900_001, 2)[:, 0],
        "tied": [(one := large()), one],
        "small": torch.zeros(3),
    }
    donor, joiner, destination = transport(), transport(), Destination(ours)
    joiner[0].destination = lambda: destination
    sending = pool.submit(donor[0].send_checkpoint, [1], 7, theirs, UNUSED)
    received = receive(joiner, donor)
    sending.result(30)
    assert digest(received) == digest(theirs) and joiner[0].last_path == way
    received["tied"], ours["tied"] = received["tied"][0], ours["tied"][0]
    in_place = {name for name in ours if ours[name].data_ptr() == received[name].data_ptr()}
    assert in_place == {"same", "a", "whole", "tied"}
    destination.seal()
    assert destination.is_intact
    flat.zero_()
    assert not destination.is_intact


def test_a_dissolved_quorum_frees_a_joiner_whose_donor_has_stopped_sending(pool, transport, monkeypatch):
    donor, joiner, resume = transport(), transport(), threading.Event()
    monkeypatch.setattr(HealChannel, "send_tensor", lambda *_: (joiner[1].dissolve(), resume.wait(60)))
    pool.submit(donor[0].send_checkpoint, [1], 7, [large()], UNUSED)
    try:
        assert isinstance(pool.submit(receive, joiner, donor).exception(30), ConnectionError)
    finally:
        resume.set()
