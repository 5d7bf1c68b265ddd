"""A process's side of the memory that agents keep. Any call raises OSError if the keeper is gone or slow."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from otptorch.native import linux
from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.blocking import BlockingStream
from otptorch.net.sockets import cut, tune
from otptorch.runtime.keeper import requests
from otptorch.runtime.wire import KeeperAddress

# Python has no name for this advice, which Linux knows since 5.14.
_MADV_POPULATE_WRITE = 23


class NoRoom(OSError):
    """The keeper has refused. The message says why, with the figures."""


class MappedBlock(NamedTuple):
    """A block of this host's keeper, mapped into this process."""

    memory: memoryview
    # It tells this block from an earlier one of the same name, which the keeper has freed.
    inode: int


def _dial(address: KeeperAddress) -> socket.socket:
    """Connect by the keeper's Unix address, which works only on its own host, or else by TCP."""
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(HANDSHAKE_SECONDS)
    if sock.connect_ex(f"\0{address.local}") == 0:
        return sock
    sock.close()
    sock = socket.create_connection((address.host, address.port), timeout=HANDSHAKE_SECONDS)
    tune(sock)
    return sock


def _mapped(fd: int, earlier: Sequence[MappedBlock]) -> MappedBlock:
    """Map a block's file, unless one of the `earlier` mappings is of the same file at the same size."""
    status = os.fstat(fd)
    for block in earlier:
        if (block.inode, len(block.memory)) == (status.st_ino, status.st_size):
            return block
    memory = linux.MemoryMap(status.st_size, fd, shared=True)
    with suppress(OSError):  # Otherwise the first write takes a fault for each page.
        memory.advise(_MADV_POPULATE_WRITE)
    return MappedBlock(memoryview(memory), status.st_ino)


class KeeperClient(BlockingStream):
    """A proven connection to one keeper."""

    purpose = "a snapshot"

    def __init__(self, address: KeeperAddress, key: bytes) -> None:
        super().__init__(_dial(address))
        self.address = address
        self._key = key
        try:
            self.prove(key, requests.PURPOSE, dialled=True)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        cut(self.socket)  # A DataLoader's worker may have been forked with a copy.
        self.socket.close()

    def map(
        self, names: list[str], size: int, generation: int, earlier: Sequence[MappedBlock] = ()
    ) -> list[MappedBlock]:
        """Blocks of this host to write to, of `size` bytes or more, with what they hold. Raises NoRoom.

        Those of the `earlier` mappings that still serve are returned as they are.
        """
        self._ask_for_room(requests.MapBlocks(names, size, generation), len(names) * size)
        with self._files(len(names)) as fds:
            return [_mapped(fd, earlier) for fd in fds]

    def put(self, name: str, block: memoryview, generation: int) -> None:
        """Have the keeper hold a copy of a block, with its label. Raises NoRoom."""
        self._ask_for_room(requests.PutBlock(name, len(block), generation), len(block))
        requests.send_block(self, self._key, block)
        self.hear(bool)

    def get(self, name: str, size: int) -> memoryview:
        """The first `size` bytes of a block, to read. On this host they are not copied.

        Check the label after reading: if it is still the one that was expected, so were the contents.
        """
        self.deadline = requests.deadline_for(size)
        self.tell(requests.GetBlock(name, size))
        if not self.hear(bool):
            raise FileNotFoundError(f"the agent at {self.address.host} no longer keeps {name}")
        if self.socket.family == socket.AF_UNIX:
            with self._files(1) as (fd,):
                return memoryview(linux.MemoryMap(size, fd, shared=True))
        block = memoryview(linux.MemoryMap(size))
        requests.receive_block(self, self._key, block)
        return block

    def free(self, names: list[str]) -> None:
        """Have the keeper give these blocks' memory back."""
        self.deadline = requests.deadline_for(0)
        self.tell(requests.FreeBlocks(names))
        self.hear(bool)

    def _ask_for_room(self, request: requests.MapBlocks | requests.PutBlock, size: int) -> None:
        """Send a request that needs `size` bytes of the keeper's memory. Raises NoRoom."""
        self.deadline = requests.deadline_for(size)
        self.tell(request)
        refusal = self.hear(str)
        if refusal:
            raise NoRoom(refusal)

    @contextmanager
    def _files(self, count: int) -> Iterator[list[int]]:
        """Receive the descriptors of so many blocks. They are closed after the block, and mappings outlive
        them.
        """
        _, fds, _, _ = socket.recv_fds(self.socket, 1, count)
        with ExitStack() as stack:
            for fd in fds:
                stack.callback(os.close, fd)
            if len(fds) < count:
                raise ConnectionError(f"the agent handed over no memory for {self.purpose}")
            yield fds


def connected(address: KeeperAddress, key: bytes) -> closing[KeeperClient]:
    """A connection for one `with` block."""
    return closing(KeeperClient(address, key))
