"""What lies between tensors and the byte paths. The guest cannot import torch, so RDMA is a stand-in here."""

import errno
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import otptorch as otp
from otptorch.native import rdma
from otptorch.native.rdma_connection import QueuePairAddress
from otptorch.net import rdma_path
from otptorch.net.memory import GpuMemory
from otptorch.training.rank.quorum import Quorum
from otptorch.training.script.transport import Transport

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


class StandInNic:
    """Stands in for a Device and for every Connection on it, by copying within this process."""

    address = QueuePairAddress(0, 0, bytes(16), 0, 1024, 1, "RoCE")

    def __init__(self, reads_before_failing=100):
        self.device = self
        self.regions = []
        self.reads = 0
        self._limit = reads_before_failing

    def register(self, view, **access):
        key = len(self.regions)
        self.regions.append(SimpleNamespace(view=view, size=len(view), address=0, key=key, is_on_gpu=False))
        return nullcontext(self.regions[-1])

    def register_gpu(self, *args, **options):
        raise rdma.RdmaError("the stand-in reaches no GPU")

    def transfer(self, region, remote, **options):
        if self.reads == self._limit:
            raise rdma.RdmaError("the stand-in fails")
        region.view[:] = self.regions[remote.key].view
        self.reads += 1

    def connect(self, peer):
        assert peer == self.address

    def close(self):
        self.closed = True


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("reads", "transport"), [(3, "rdma"), (1, "rdma+tcp"), (0, "tcp")])
def test_a_heal_takes_large_tensors_by_rdma(monkeypatch, device, reads, transport):
    nic, quorum = StandInNic(reads), Quorum(1)
    monkeypatch.setattr(rdma, "is_wanted", lambda: True)
    monkeypatch.setattr(socket.socket, "connect_ex", lambda *_: errno.ECONNREFUSED)  # Another host.
    monkeypatch.setattr(rdma_path, "port_for", lambda gpu: None)
    monkeypatch.setattr(rdma_path, "Connection", lambda port: nic)
    state = [
        torch.randn(400, 300, device=device).T,
        torch.randn(3, device=device),
        torch.nn.Parameter(torch.randn(1 << 17, device=device).bfloat16()),
        torch.empty(0),
        torch.randn(1 << 15, dtype=torch.complex64).conj(),
    ]
    donor, joiner = (Transport("127.0.0.1", b"secret", 60, lambda: quorum) for _ in range(2))
    ending = SimpleNamespace(close=lambda: (quorum.dissolve(), donor.shutdown(), joiner.shutdown()))
    with ThreadPoolExecutor() as pool, closing(ending):
        sending = pool.submit(donor.send_checkpoint, [1], 7, state, timedelta(0))
        received = joiner.recv_checkpoint(0, donor.metadata(), 7, timedelta(0))
        sending.result()
    for ours, theirs in zip(state, received, strict=True):
        assert torch.equal(ours, theirs) and (type(ours), ours.device) == (type(theirs), theirs.device)
    assert (joiner.last_path, nic.reads, nic.closed) == (transport, reads, True)
    assert joiner.last_received[0] > sum(tensor.nbytes for tensor in state)


def test_memory_that_the_nic_cannot_reach_is_staged_and_kept_only_if_it_all_arrives(monkeypatch):
    monkeypatch.setattr(GpuMemory, "settle", lambda self: None)  # A CPU tensor stands in for the GPU's.
    memory = GpuMemory(tensor := torch.zeros(4, dtype=torch.uint8)).part(1, 2)
    with pytest.raises(ConnectionError), memory.pinned(StandInNic(), incoming=True) as region:
        region.view[:] = b"\7\7"
        raise ConnectionError
    assert not tensor.any()
    with memory.pinned(StandInNic(), incoming=True) as region:
        region.view[:] = b"\1\2"
    assert tensor.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize("device", DEVICES)
async def test_a_buffer_is_the_tensors_own_memory(device):
    weights = torch.nn.Parameter(torch.zeros(4, 6, dtype=torch.bfloat16, device=device))
    buffer = otp.RdmaBuffer(weights)
    await buffer.write_from(torch.ones(6, dtype=torch.bfloat16), offset=weights[0].nbytes)
    assert buffer.size == 48 and weights.sum(1).tolist() == [0, 6, 0, 0]
    weights.data += 2
    copies = torch.zeros(2, 4, 6, dtype=torch.bfloat16, device=device)
    await buffer.read_into(copies[1])
    assert torch.equal(copies[1], weights) and not copies[0].any()
    await buffer.drop()


@pytest.mark.parametrize("data", [np.arange(6.0).reshape(2, 3), torch.tensor(1.5), torch.ones(3, 2)[:1, 1]])
async def test_any_contiguous_shape_will_do(data):
    buffer = otp.RdmaBuffer(data)
    await buffer.read_into(raw := bytearray(buffer.size))
    assert raw == np.asarray(data).tobytes()
    await buffer.drop()


def test_what_could_only_be_lent_as_a_copy_is_refused():
    complex_ = torch.ones(2, dtype=torch.complex64)
    for data in (torch.ones(2, 3).T, np.ones((2, 3)).T, complex_.conj(), torch.eye(2).to_sparse()):
        with pytest.raises(ValueError, match="contiguous copy"):
            otp.RdmaBuffer(data)
    with pytest.raises(TypeError, match="tensor with data"):
        otp.RdmaBuffer(torch.ones(2, device="meta"))
