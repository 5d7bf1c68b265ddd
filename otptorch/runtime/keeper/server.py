"""An agent's side: the blocks, how much memory they may take, and the answers to clients and controller."""

import mmap
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

import trio

from otptorch.native import linux
from otptorch.net.accept import Admit, ThreadedServer
from otptorch.net.blocking import BlockingStream
from otptorch.net.sockets import listen, listen_unix, tune
from otptorch.runtime import wire
from otptorch.runtime.keeper import requests
from otptorch.runtime.keeper.client import connected
from otptorch.runtime.keeper.free_memory import free_memory
from otptorch.runtime.keeper.requests import FreeBlocks, GetBlock, MapBlocks, PutBlock

# Blocks may grow to this share of the memory that would be free without them.
_GRANTED_SHARE = 1 / 2
# Blocks that exist are refused at this share, which they reach when others have used half of the rest.
_TOLERATED_SHARE = 2 / 3
_THREAD = "otptorch-keeper"


class _Block:
    """Memory that outlives the process that fills it: a memfd, which ranks on this host can map."""

    def __init__(self) -> None:
        self.fd = linux.memfd_create(b"otptorch-snapshot")
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.size = 0
        self.generation = 0
        # It is held while bytes arrive, so that two senders' are never mixed.
        self.receiving = threading.Lock()
        self._mapping: linux.MemoryMap | None = None

    @property
    def label(self) -> bytes:
        return os.pread(self.fd, requests.LABEL_BYTES, 0)

    def grow(self, size: int) -> None:
        """Make it `size` bytes at least. The pages are taken now, so that a lack of them is an error here."""
        if size > self.size:
            os.posix_fallocate(self.fd, 0, size)
            self.size = size

    def view(self, size: int) -> memoryview:
        """Its first `size` bytes, mapped into the agent."""
        mapping = self._mapping
        if mapping is None or len(mapping) < size:
            mapping = self._mapping = linux.MemoryMap(self.size, self.fd, shared=True)
        return memoryview(mapping)[:size]

    def empty(self) -> None:
        """Give its pages back, even if a process still maps it."""
        with suppress(OSError, ValueError):  # It has never had any.
            mapping = linux.MemoryMap(self.size, self.fd, shared=True)
            os.pwrite(self.fd, requests.NO_LABEL, 0)
            mapping.advise(mmap.MADV_REMOVE)


def _gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"


class Keeper:
    """The blocks of one job on this host. Other hosts reach it at `address`."""

    def __init__(self, key: bytes, address: str) -> None:
        self._key = key
        self._blocks: dict[str, _Block] = {}
        # Blocks of earlier generations count as gone, although a thread may have yet to free them.
        self._oldest = 0
        # One thread at a time adds, grows or frees blocks. That takes seconds if they are large.
        self._changing = threading.Lock()
        name = f"otptorch-keeper-{secrets.token_hex(8)}"
        with ExitStack() as stack:
            server = ThreadedServer(listen(address), self._serve, name=_THREAD)
            stack.callback(server.close)
            stack.callback(ThreadedServer(listen_unix(name), self._serve, name=_THREAD).close)
            self._servers = stack.pop_all()
        self.address = wire.KeeperAddress(name, server.host, server.port)

    def labels(self) -> dict[str, bytes]:
        """The first bytes of each block, in which its writer says what it holds."""
        blocks = self._blocks.copy().items()
        return {name: block.label for name, block in blocks if block.generation >= self._oldest}

    def forget(self, before: int) -> None:
        """Blocks of earlier generations are gone at once. Follow it with `sweep`, which frees them."""
        self._oldest = max(self._oldest, before)

    def sweep(self) -> None:
        """Free the blocks that `forget` has given up. That can take seconds, so call it on a thread."""
        with self._changing:
            self._free_forgotten()

    def close(self) -> None:
        self._servers.close()
        with self._changing:
            self._free(list(self._blocks))

    def copy(self, order: wire.CopyBlocks) -> None:
        """Send the order's blocks to another keeper, leaving out any that are gone. Raises OSError."""
        with connected(order.to, self._key) as other:
            for name, size in order.sizes.items():
                block = self._find(name, size)
                if block:
                    other.put(name, block.view(size), block.generation)

    def _find(self, name: str, size: int) -> _Block | None:
        block = self._blocks.get(name)
        if block is None or block.size < size or block.generation < self._oldest:
            return None
        return block

    def _free(self, names: Iterable[str]) -> None:
        for name in self._blocks.keys() & names:
            self._blocks.pop(name).empty()

    def _free_forgotten(self) -> None:
        self._free([name for name, block in self._blocks.items() if block.generation < self._oldest])

    def _serve(self, sock: socket.socket, admit: Admit) -> None:
        """Answer one client's requests, on a thread of its own, until the client hangs up."""
        if sock.family != socket.AF_UNIX:
            tune(sock)
        stream = BlockingStream(sock)
        stream.prove(self._key, requests.PURPOSE, dialled=False)
        admit()
        while True:
            stream.wait_for_peer()
            stream.deadline = requests.deadline_for(0)
            request = stream.hear(MapBlocks | PutBlock | GetBlock | FreeBlocks)
            match request:
                case MapBlocks():
                    self._map(stream, request)
                case PutBlock():
                    self._put(stream, request)
                case GetBlock():
                    self._get(stream, request)
                case FreeBlocks(names):
                    with self._changing:
                        self._free(names)
                    stream.tell(True)

    def _map(self, stream: BlockingStream, request: MapBlocks) -> None:
        blocks = self._grant(stream, request.names, request.size, request.generation)
        if blocks:
            socket.send_fds(stream.socket, [b"!"], [block.fd for block in blocks])

    def _put(self, stream: BlockingStream, request: PutBlock) -> None:
        for block in self._grant(stream, [request.name], request.size, request.generation):
            with block.receiving:
                requests.receive_block(stream, self._key, block.view(request.size))
            stream.tell(True)

    def _get(self, stream: BlockingStream, request: GetBlock) -> None:
        stream.deadline = requests.deadline_for(request.size)
        block = self._find(request.name, request.size)
        stream.tell(block is not None)
        if block and stream.socket.family == socket.AF_UNIX:
            socket.send_fds(stream.socket, [b"!"], [block.fd])
        elif block:
            requests.send_block(stream, self._key, block.view(request.size))

    def _grant(self, stream: BlockingStream, names: list[str], size: int, generation: int) -> list[_Block]:
        """Answer a request for room. Returns no blocks after a refusal."""
        blocks: list[_Block] = []
        refusal = ""
        with self._changing:
            self._free_forgotten()
            try:
                blocks = self._make_room(names, size, generation)
            except OSError as error:
                refusal = error.strerror or str(error)
        stream.deadline = requests.deadline_for(size)
        stream.tell(refusal)
        return blocks

    def _make_room(self, names: list[str], size: int, generation: int) -> list[_Block]:
        """The blocks of these names, made or grown to `size`. A refusal is an OSError."""
        if generation < self._oldest:
            raise OSError("the job has moved on since")
        blocks = [self._blocks.get(name) or _Block() for name in names]
        self._check_memory(sum(max(0, size - block.size) for block in blocks))
        for block in blocks:
            block.generation = max(block.generation, generation)
        self._blocks.update(zip(names, blocks, strict=True))
        for block in blocks:
            block.grow(size)
        return blocks

    def _check_memory(self, more: int) -> None:
        """Raise OSError unless the host can spare the blocks that there are, and `more` bytes."""
        held = sum(block.size for block in self._blocks.values())
        room = held + free_memory()
        share = _GRANTED_SHARE if more else _TOLERATED_SHARE
        if held + more > share * room:
            raise OSError(
                f"they need {_gib(held + more)} on a host, over {share:.0%} of its free {_gib(room)}"
            )


KeeperOrder = wire.AskKeeper | wire.CopyBlocks | wire.ForgetBlocks


class Keepers:
    """An agent's keepers. It has one for each job that has asked, which is known by its key."""

    def __init__(self, nursery: trio.Nursery, send: Callable[[wire.KeeperState], None]) -> None:
        self._nursery = nursery
        self._send = send
        self._by_key: dict[bytes, Keeper] = {}

    def handle(self, order: KeeperOrder) -> None:
        """Carry out an order without waiting. Slow work goes to a thread."""
        keeper = self._by_key.get(order.key)
        match order:
            case wire.AskKeeper(id, key, address) if address and not keeper:
                with suppress(OSError, RuntimeError):  # This host is out of descriptors or threads.
                    keeper = self._by_key[key] = Keeper(key, address)
                self._answer(id, keeper)
            case wire.CopyBlocks(id) if keeper:
                self._nursery.start_soon(self._on_thread, lambda: keeper.copy(order), id)
            case wire.AskKeeper(id) | wire.CopyBlocks(id):
                self._answer(id, keeper)
            case wire.ForgetBlocks(key, None) if keeper:
                self._nursery.start_soon(self._on_thread, self._by_key.pop(key).close)
            case wire.ForgetBlocks(_, int(before)) if keeper:
                keeper.forget(before)
                self._nursery.start_soon(self._on_thread, keeper.sweep)

    def _answer(self, id: int, keeper: Keeper | None) -> None:
        if keeper:
            self._send(wire.KeeperState(id, keeper.address, keeper.labels()))
        else:
            self._send(wire.KeeperState(id))

    async def _on_thread(self, work: Callable[[], None], question: int | None = None) -> None:
        """Do slow `work`. If the controller asked for it in a `question`, tell it how that went."""
        error = ""
        try:
            await trio.to_thread.run_sync(work, abandon_on_cancel=True)
        except (OSError, RuntimeError) as failure:
            error = str(failure)
        if question is not None:
            self._send(wire.KeeperState(question, error=error))
