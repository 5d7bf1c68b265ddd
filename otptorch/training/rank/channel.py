"""A connection from a donor's rank to the joiner's rank of the same number, and the fastest path beside it.

Both ends prove that they hold the job's secret before anything is unpickled. Tensors travel as raw bytes,
and a closing count shows that all of them arrived.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from otptorch.native.rdma_memory import Memory, memory_of
from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.blocking import BlockingStream
from otptorch.net.sockets import cut
from otptorch.training.rank.devices import current_gpu
from otptorch.training.rank.lane import SMALLEST, Lane
from otptorch.training.rank.stripes import Stripes, accept_nearby, offer_nearby
from otptorch.training.state.landing import Landing
from otptorch.training.state.tensors import TensorSpec, flatten, names_of, raw_bytes, unflatten


class Parcel:
    """A state that is ready to send. Its tensors are not copied."""

    def __init__(self, state: object, gpu: int | None) -> None:
        self.skeleton, self.tensors = flatten(state)
        self.names = names_of(self.tensors, state)
        self.gpu = gpu  # The training thread's. A new thread's is always the first.


class Channel(BlockingStream):
    purpose = "a heal"

    def __init__(self, sock: socket.socket, secret: bytes) -> None:
        super().__init__(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._secret = secret
        self._ways: set[str] = set()
        self._nearby: list[socket.socket] = []
        self._lane: Lane
        self._stripes: Stripes

    @classmethod
    def dial(cls, address: str, secret: bytes) -> "Channel":
        host, port = address.split()
        return cls(socket.create_connection((host, int(port)), timeout=HANDSHAKE_SECONDS), secret)

    @property
    def transport(self) -> str:
        """How the large tensors crossed."""
        return "+".join(sorted(self._ways)) or "tcp"

    def authenticate(self, occasion: bytes, deadline: float, *, is_donor: bool) -> None:
        """The proofs name the occasion too, so a connection left from an earlier heal fails."""
        if is_donor:
            self.deadline = min(self.deadline, deadline)
        else:  # The donor may be busy with its step, and accept only later.
            self.deadline = deadline
        self.prove(self._secret, b"heal " + occasion, dialled=not is_donor)
        self.deadline = deadline

    def cut(self) -> None:
        """From any thread. Sockets that come later do no harm: no transfer ends well without the first."""
        for sock in (self.socket, *self._nearby):
            cut(sock)

    def close(self) -> None:
        cut(self.socket)  # A DataLoader worker may have been forked with a copy.
        self.socket.close()

    def give(self, parcel: Parcel) -> None:
        has_large = any(tensor.nbytes >= SMALLEST for tensor in parcel.tensors)
        self.tell((parcel.names, has_large, len(parcel.skeleton)))
        self.send(parcel.skeleton)
        with self._paths(offer_nearby(self, self._secret) if has_large else []):
            self._lane.answer(parcel.gpu)
            for tensor in parcel.tensors:
                self.send_tensor(tensor)
        self.tell(self.count)
        self.receive(1)

    def take(self, landing: Landing | None = None) -> Any:
        names, has_large, skeleton_size = self.hear(tuple[list[str], bool, int])
        skeleton = self.receive(skeleton_size)
        place = (landing or Landing(None)).place

        def fill(specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
            tensors = [place(name, spec) for name, spec in zip(names, specs, strict=True)]
            for tensor in tensors:
                self.receive_tensor(tensor)
            return tensors

        with self._paths(accept_nearby(self, self._secret) if has_large else []):
            self._lane.ask(current_gpu())
            state = unflatten(skeleton, fill)
        received = self.count
        if self.hear(int) != received:
            raise ConnectionError("the donor sent another number of bytes than we received")
        self.send(b"!")
        return state

    def send_tensor(self, tensor: torch.Tensor) -> None:
        memory = memory_of(raw_bytes(tensor))
        if not (is_rdma := self._suits_lane(memory) and self._lane.give(memory)):
            with memory.on_host() as view:
                self._stripes.send(view)
        self._crossed(memory, is_rdma=is_rdma)

    def receive_tensor(self, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        if not (is_rdma := self._suits_lane(memory) and self._lane.take(memory)):
            with memory.on_host(incoming=True) as view:
                self._stripes.fill(view)
        self._crossed(memory, is_rdma=is_rdma)

    def _suits_lane(self, memory: Memory) -> bool:
        """Within a host, a NIC is the better way only for a GPU's memory, which it need not stage."""
        return self._lane.suits(memory.size) and not (self._nearby and memory.gpu is None)

    def _crossed(self, memory: Memory, *, is_rdma: bool) -> None:
        self.count += 0 if is_rdma else memory.size  # The lane counts for itself.
        if memory.size >= SMALLEST:
            self._ways.add("rdma" if is_rdma else "local" if self._nearby else "tcp")

    @contextmanager
    def _paths(self, nearby: list[socket.socket]) -> Iterator[None]:
        with ExitStack() as stack:
            self._nearby = [*map(stack.enter_context, nearby)]
            self._lane = stack.enter_context(closing(Lane(self)))
            self._stripes = stack.enter_context(closing(Stripes(nearby or [self.socket], self.deadline)))
            try:
                yield
            except BaseException:
                self.cut()
                raise
