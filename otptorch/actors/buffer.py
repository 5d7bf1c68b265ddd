"""Memory that other processes read and write without its actor's help."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from otptorch.actors.blocking import block_on, under_trio
from otptorch.actors.buffers import owner, wire
from otptorch.actors.buffers.user import OwnerConnection, connected_to
from otptorch.net.memory import Memory, memory_of

# The default timeout of a transfer, and the longest that may be given.
_SECONDS = 300.0
_LONGEST = 7 * 24 * 3600.0


class BufferLost(Exception):
    """An RdmaBuffer was dropped, or its owner has ended. A replacement actor has buffers of its own."""


class RdmaBuffer:
    """A handle to memory of this process. Whoever is sent it can read and write that memory directly.

    The memory is not copied, and is held until some holder calls `drop` or this process ends. Transfers use
    RDMA where both ends have it, and TCP otherwise. Each returns `"rdma"` or `"tcp"`, and by default has a
    `timeout` of 300 s.

    Args:
        data: A contiguous tensor on the CPU or a GPU, an array, or any other buffer.
        readonly: Whether to refuse writes.

    Raises:
        TypeError: `data` is none of those.
        ValueError: Its elements do not lie in order in memory.

    Example:
        ```python
        buffer = otp.RdmaBuffer(weights)  # In the actor that has them, which returns the buffer.
        await buffer.read_into(copy)  # In any process that has been sent it.
        ```
    """

    def __init__(self, data: object, *, readonly: bool = False) -> None:
        memory = memory_of(data, lend=True)
        self._info = owner.register(memory, writable=not (readonly or memory.readonly))

    def __repr__(self) -> str:
        return f"<RdmaBuffer of {self.size:,} bytes in {self._info.owner.name}>"

    @property
    def size(self) -> int:
        """In bytes."""
        return self._info.size

    async def read_into(self, target: object, *, offset: int = 0, timeout: float = _SECONDS) -> str:
        """Fill all of `target` with the buffer's bytes, from byte `offset` on, and return the transport.

        Raises:
            BufferLost: The buffer was dropped, or its owner has ended.
            TimeoutError: The transfer took longer than `timeout` seconds.
            ValueError: `target` is read-only, or would reach past the end of the buffer.
        """
        return await under_trio(partial(self._move, memory_of(target), offset, timeout, write=False))

    async def write_from(self, source: object, *, offset: int = 0, timeout: float = _SECONDS) -> str:
        """Put all of `source` into the buffer, from byte `offset` on, and return the transport.

        Raises:
            BufferLost: The buffer was dropped, or its owner has ended.
            TimeoutError: The transfer took longer than `timeout` seconds.
            ValueError: The buffer is read-only, or `source` would reach past its end.
        """
        return await under_trio(partial(self._move, memory_of(source), offset, timeout, write=True))

    async def drop(self, *, timeout: float = _SECONDS) -> None:
        """End every holder's access, and let go of the memory. It may be gone already."""
        await under_trio(partial(self._drop, timeout))

    def blocking(self, timeout: float = _SECONDS) -> "BlockingBuffer":
        """The same three methods, for code that is not async, such as a plain endpoint."""
        return BlockingBuffer(self, timeout)

    async def _drop(self, timeout: float) -> None:
        with suppress(BufferLost):
            async with self._connected("", None, timeout) as connection:
                await connection.in_thread(partial(connection.ask, wire.Drop(self._info.id)))

    async def _move(self, memory: Memory, offset: int, timeout: float, *, write: bool) -> str:
        if write and not self._info.writable:
            raise ValueError(f"{self} is read-only. Its owner must lend writable memory, without readonly=.")
        if not write and memory.readonly:
            raise ValueError("Cannot read into read-only memory. Pass a tensor, an array or a bytearray.")
        if not isinstance(offset, int) or not 0 <= offset <= self.size - memory.size:
            raise ValueError(
                f"{memory.size:,} bytes at offset {offset!r} are not within {self}. Both count bytes."
            )
        async with self._connected(self._info.nic, memory.gpu, timeout) as connection:
            return await connection.move(self._info, memory, offset, write=write)

    @asynccontextmanager
    async def _connected(self, nic: str, gpu: int | None, timeout: float) -> AsyncIterator[OwnerConnection]:
        """A connection to the owner for `timeout` seconds. Its failures become the public errors."""
        if not 0 < timeout <= _LONGEST:
            raise ValueError(f"timeout is {timeout!r}. Give a number of seconds above 0, and at most a week.")
        try:
            with trio.fail_after(timeout):
                async with connected_to(self._info.owner, nic, gpu, timeout) as connection:
                    yield connection
        except (trio.TooSlowError, TimeoutError):
            raise TimeoutError(
                f"{self} did not answer within {timeout:g} s. If its owner is only slow, raise timeout=."
            ) from None
        except ConnectionError as error:
            raise BufferLost(
                f"{self} was dropped, or its owner has ended ({error}). Ask the actor for a new one."
            ) from None


class BlockingBuffer:
    """What `RdmaBuffer.blocking` returns: the same methods, which wait in the calling thread."""

    def __init__(self, buffer: RdmaBuffer, timeout: float) -> None:
        self._buffer = buffer
        self._timeout = timeout

    def read_into(self, target: object, *, offset: int = 0) -> str:
        return self._move(target, offset, write=False)

    def write_from(self, source: object, *, offset: int = 0) -> str:
        return self._move(source, offset, write=True)

    def drop(self) -> None:
        block_on(partial(self._buffer.drop, timeout=self._timeout))

    def _move(self, data: object, offset: int, *, write: bool) -> str:
        # `memory_of` must run on the caller's thread, whose stream has a GPU tensor's pending work.
        return block_on(partial(self._buffer._move, memory_of(data), offset, self._timeout, write=write))
