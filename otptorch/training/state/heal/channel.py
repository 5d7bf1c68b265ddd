"""A connection from a donor's rank to the joiner's rank of the same number, and the fastest path beside it.

Both ends prove that they hold the job's secret before anything is unpickled. Tensors travel as raw bytes,
and a closing count shows that all of them arrived.
"""

import socket
from collections.abc import Sequence
from typing import Any

import torch

from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.blocking import BlockingStream
from otptorch.net.bulk import Bulk
from otptorch.net.memory import memory_of
from otptorch.net.rdma_path import SMALLEST
from otptorch.net.sockets import tune
from otptorch.net.tensors import raw_bytes
from otptorch.training.rank.devices import current_gpu
from otptorch.training.state.heal.destination import Destination
from otptorch.training.state.tensors import TensorSpec, flatten, names_of, unflatten


class PackedState:
    """A state that is ready to send. Its tensors are not copied."""

    def __init__(self, state: object, gpu: int | None) -> None:
        self.skeleton, self.tensors = flatten(state)
        self.names = names_of(self.tensors, state)
        self.gpu = gpu  # The training thread's. A new thread's is always the first.


class HealChannel(BlockingStream):
    """One end of a heal. Call `authenticate`, and then `give` at the donor and `take` at the joiner."""

    purpose = "a heal"

    def __init__(self, sock: socket.socket, secret: bytes) -> None:
        super().__init__(sock)
        tune(sock)
        self._secret = secret
        self._bulk = Bulk(self, secret)

    @classmethod
    def dial(cls, address: str, secret: bytes) -> "HealChannel":
        """Connect to a donor. `address` is its host and port, with a space between them."""
        host, port = address.split()
        return cls(socket.create_connection((host, int(port)), timeout=HANDSHAKE_SECONDS), secret)

    @property
    def transport(self) -> str:
        """How the large tensors crossed."""
        return self._bulk.transport

    def authenticate(self, occasion: bytes, deadline: float, *, is_donor: bool) -> None:
        """Exchange proofs of the job's secret. `deadline` then bounds all that follows.

        The proofs name the occasion too, so that one made for another kind of server raises ConnectionError.
        """
        if is_donor:
            self.deadline = min(self.deadline, deadline)
        else:  # The donor may be busy with its step, and accept only later.
            self.deadline = deadline
        self.prove(self._secret, b"heal " + occasion, dialled=not is_donor)
        self.deadline = deadline

    def cut(self) -> None:
        """From any thread: make the heal fail at both ends."""
        self._bulk.cut()

    def close(self) -> None:
        """End the connection, even if a DataLoader's worker has been forked with a copy of it."""
        self.cut()
        self.socket.close()

    def give(self, packed: PackedState) -> None:
        """Send a state. It returns once the joiner has said that it has all of it."""
        has_large = any(tensor.nbytes >= SMALLEST for tensor in packed.tensors)
        self.tell((packed.names, has_large, len(packed.skeleton)))
        self.send(packed.skeleton)
        with self._bulk.sending(packed.gpu, has_large=has_large):
            for tensor in packed.tensors:
                self.send_tensor(tensor)
        self.tell(self.count)
        self.hear(bool)

    def take(self, destination: Destination | None = None) -> Any:
        """Receive a state, into the tensors of `destination` where they fit and into new ones otherwise."""
        names, has_large, skeleton_size = self.hear(tuple[list[str], bool, int])
        skeleton = self.receive(skeleton_size)
        place = (destination or Destination(None)).place

        def fill(specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
            tensors = [place(name, spec) for name, spec in zip(names, specs, strict=True)]
            for tensor in tensors:
                self.receive_tensor(tensor)
            return tensors

        with self._bulk.receiving(current_gpu(), has_large=has_large):
            state = unflatten(skeleton, fill)
        received = self.count
        if self.hear(int) != received:
            raise ConnectionError("the donor sent another number of bytes than we received")
        self.tell(True)
        return state

    def send_tensor(self, tensor: torch.Tensor) -> None:
        """One tensor of a `give`."""
        self._bulk.send(memory_of(raw_bytes(tensor)))

    def receive_tensor(self, tensor: torch.Tensor) -> None:
        """One tensor of a `take`."""
        self._bulk.receive(memory_of(tensor))
