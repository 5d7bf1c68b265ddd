"""The healing transport: state goes from a donor's rank straight to the joiner's rank of the same number.

Both ends prove that they hold the job's secret before anything is unpickled. Tensors travel as raw bytes, by
RDMA where both ends have it, and a closing count shows that all of them arrived. The donor serves only while
its quorum waits for the heal, so the state cannot change under it.
"""

import math
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torchft.checkpointing import CheckpointTransport

from otptorch.native.rdma_memory import memory_of
from otptorch.native.rdma_stream import Stream
from otptorch.runtime.store import listen
from otptorch.training.rank.epoch import Dissolved, Epoch, cut
from otptorch.training.rank.lane import Lane
from otptorch.training.rank.tensors import TensorSpec, empty, flatten, raw_bytes, unflatten

_SIZE = struct.Struct("!Q")
_HANDSHAKE_SECONDS = 10.0
_STRANGERS_AT_ONCE = 32


class TcpPath(Stream):
    """A heal's socket. It carries all but the tensors that an RdmaPath takes off it."""

    purpose = "a heal"

    def send_tensor(self, tensor: torch.Tensor) -> None:
        self.send(raw_bytes(tensor).cpu().numpy().data)

    def receive_tensor(self, spec: TensorSpec) -> torch.Tensor:
        self.fill(raw_bytes(tensor := empty(spec)).numpy().data)
        return tensor.to(spec[2])


class RdmaPath:
    """Tensors by the lane where it can take them, and otherwise by the socket."""

    def __init__(self, lane: Lane, tcp: TcpPath) -> None:
        self._lane = lane
        self._tcp = tcp

    def send_tensor(self, tensor: torch.Tensor) -> None:
        if not (self._lane.suits(tensor.nbytes) and self._lane.give(memory_of(raw_bytes(tensor)))):
            self._tcp.send_tensor(tensor)

    def receive_tensor(self, spec: TensorSpec) -> torch.Tensor:
        shape, dtype = spec[0], getattr(torch, spec[1])
        if self._lane.suits(math.prod(shape) * dtype.itemsize):
            if self._lane.take(memory_of(tensor := torch.empty(shape, dtype=dtype, device=spec[2]))):
                return tensor
            del tensor  # There may be no room for two.
        return self._tcp.receive_tensor(spec)


def _current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


class Transport(CheckpointTransport):  # type: ignore[misc]
    def __init__(self, address: str, secret: bytes, seconds: float, epoch: Callable[[], Epoch]) -> None:
        self.last_received = (0, 0.0)  # Bytes and seconds.
        self.last_path = "tcp"
        self._listener = listen(address)
        self._secret = secret
        self._seconds = seconds
        self._epoch = epoch

    def metadata(self) -> str:
        return "{} {}".format(*self._listener.getsockname())

    def shutdown(self, wait: bool = True) -> None:
        self._listener.close()

    def _authenticate(self, path: TcpPath, step: int, *, ours: bytes, theirs: bytes) -> None:
        """The proofs name the epoch and the step too, so a connection left from an earlier heal fails."""
        heal = b" %d %d" % (self._epoch().number, step)
        if not path.is_trusted(self._secret, ours=ours + heal, theirs=theirs + heal):
            raise ConnectionRefusedError("the other end of a heal does not belong to this quorum")

    def send_checkpoint(
        self, dst_ranks: Sequence[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        epoch, deadline = self._epoch(), time.monotonic() + self._seconds
        skeleton, tensors = flatten(state_dict)
        gpu = _current_gpu()  # Asked here: a new thread's is always the first.
        served: list[socket.socket] = []
        room = threading.Semaphore(len(dst_ranks) + _STRANGERS_AT_ONCE)
        connections: list[socket.socket] = []
        bell, ringer = socket.socketpair()

        def ring() -> None:
            with suppress(OSError):
                ringer.send(b"!")

        def serve(sock: socket.socket) -> None:
            path = TcpPath(sock, min(deadline, time.monotonic() + _HANDSHAKE_SECONDS))
            with suppress(OSError), closing(Lane(path)) as lane:
                self._authenticate(path, step, ours=b"donor", theirs=b"joiner")
                path.deadline = deadline
                lane.answer(gpu)
                path.send(_SIZE.pack(len(skeleton)) + skeleton)
                best = RdmaPath(lane, path)
                for tensor in tensors:
                    best.send_tensor(tensor)
                path.send(_SIZE.pack(path.count))
                path.receive(1)
                served.append(sock)
            sock.close()
            room.release()
            ring()

        epoch.on_dissolve(ring)
        with bell, ringer, selectors.PollSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(bell, selectors.EVENT_READ)
            try:
                while len(served) < len(dst_ranks):
                    if epoch.is_dissolved:
                        raise Dissolved
                    if (
                        not (ready := selector.select(deadline - time.monotonic()))
                        or time.monotonic() > deadline
                    ):
                        raise ConnectionError(
                            f"a joiner did not heal in {self._seconds:g} s; raise Timeouts.heal"
                        )
                    if any(key.fileobj is bell for key, _ in ready):
                        bell.recv(1024)
                    elif room.acquire(timeout=0.1):
                        sock, _ = self._listener.accept()
                        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        connections = [*(other for other in connections if other.fileno() >= 0), sock]
                        threading.Thread(
                            target=serve, args=[sock], name="otptorch-donor", daemon=True
                        ).start()
            finally:
                for sock in connections:
                    cut(sock)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        start = time.monotonic()
        host, port = metadata.split()
        with socket.create_connection((host, int(port)), timeout=_HANDSHAKE_SECONDS) as sock:
            self._epoch().on_dissolve(partial(cut, sock))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            path = TcpPath(sock, start + self._seconds)
            self._authenticate(path, step, ours=b"joiner", theirs=b"donor")
            with closing(Lane(path)) as lane:
                lane.ask(_current_gpu())
                skeleton = path.receive(*_SIZE.unpack(path.receive(_SIZE.size)))
                best = RdmaPath(lane, path)
                state = unflatten(skeleton, lambda specs: [best.receive_tensor(spec) for spec in specs])
            size = path.count
            if _SIZE.unpack(path.receive(_SIZE.size)) != (size,):
                raise ConnectionError("the donor sent another number of bytes than we received")
            path.send(b"!")
        self.last_received = size, time.monotonic() - start
        self.last_path = lane.transport
        return state
