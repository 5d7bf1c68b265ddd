"""Shared memory for large messages. A segment is a memfd: it has no name, so nothing can be left behind.

New pages cost six times as much as copying into old ones, so a sender reuses its segments. It sends one as a
new open file that holds a shared lock. The kernel keeps that lock for as long as the file is on its way
through a socket or mapped by any receiver, and drops it however they end. So an unlocked segment is free,
and nobody has to say so.

A segment is made of huge pages where the kernel allows. A receiver maps each message anew, and with small
pages that costs it more than half as much as reading the message.

This is for actors' messages, which are copies anyway. A heal must not copy its state, and uses `bulk.py`.
"""

import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress

from otptorch.native import linux

# The most that a sender keeps for reuse.
_POOL_SEGMENTS = 8
_POOL_BYTES = 1 << 30
# Each copy that is on its way holds a descriptor.
_DESCRIPTOR_LIMIT = 128
# A replay buffer may keep any number of messages, but a process can have only about 65,000 mappings.
_MAPPING_LIMIT = 4096
# Advice that Python's mmap module has no names for. Linux has them since 5.14 and 6.1.
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25


class SharedCopy:
    """A filled segment, which is not written again while this or any receiver refers to it."""

    def __init__(self, fd: int, contents: memoryview) -> None:
        self.fd = fd
        self.contents = contents
        weakref.finalize(self, os.close, fd).atexit = False


class _Segment:
    """A memfd of `size` bytes, mapped for writing, with all its pages in place."""

    def __init__(self, size: int) -> None:
        self.fd = linux.memfd_create(b"otptorch-message")
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, size)
        self.memory = linux.MemoryMap(size, self.fd, shared=True)
        # The kernel makes a huge page only of a range that has a page already, and copies all that it has.
        for offset in range(0, size, linux.HUGE_PAGE_BYTES):
            os.pwrite(self.fd, b"\0", offset)
        with suppress(OSError):
            self.memory.advise(_MADV_COLLAPSE)
        os.posix_fallocate(self.fd, 0, size)  # A lack of memory is then an error here, not a later SIGBUS.
        with suppress(OSError):
            self.memory.advise(_MADV_POPULATE_WRITE)

    def is_free(self) -> bool:
        """Whether no SharedCopy, socket or receiver holds its lock."""
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        return True

    def reserve(self, size: int) -> SharedCopy:
        """Take the shared lock, through a new open file that can be sent to receivers."""
        # Not dup: a lock belongs to the open file, which duplicates share.
        fd = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_CLOEXEC)
        shared = SharedCopy(fd, memoryview(self.memory)[:size])
        fcntl.flock(shared.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return shared


class _SegmentPool:
    """This process's segments, for all its threads."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Begin with none. A fork does so too, or it and its parent could both take one free segment."""
        self._lock = threading.Lock()
        self._segments: list[_Segment] = []  # The most recently used comes last.
        self._copies: weakref.WeakSet[SharedCopy] = weakref.WeakSet()

    def clear(self) -> None:
        with self._lock:
            self._segments.clear()

    def take(self, size: int) -> SharedCopy | None:
        """Room for `size` bytes, or None if too many copies are on their way already."""
        with self._lock:
            if len(self._copies) >= _DESCRIPTOR_LIMIT:
                return None
            segment = self._reusable(size) or _Segment(size)
            shared = segment.reserve(size)
            self._copies.add(shared)
            kept = [other for other in self._segments if other is not segment] + [segment]
            while len(kept) > _POOL_SEGMENTS or sum(len(other.memory) for other in kept) > _POOL_BYTES:
                del kept[0]
            self._segments = kept
            return shared

    def _reusable(self, size: int) -> _Segment | None:
        """A free segment that fits. A far larger one would stay tied up for as long as a receiver likes."""
        for segment in reversed(self._segments):
            if size <= len(segment.memory) <= 2 * size and segment.is_free():
                return segment
        return None


_pool = _SegmentPool()
_mappings: "weakref.WeakSet[linux.MemoryMap]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_pool.reset)


def share(chunks: Iterable[bytes | memoryview], size: int) -> SharedCopy | None:
    """Copy `chunks` into a segment, one after another. None if there is no segment to be had."""
    try:
        shared = _pool.take(size)
    except OSError:
        return None
    if shared:
        offset = 0
        for chunk in chunks:
            shared.contents[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
    return shared


def attach(fd: int, size: int) -> memoryview:
    """Map a received segment, and close `fd`. What the receiver writes there stays its own."""
    try:
        mapping = linux.MemoryMap(size, fd)
    finally:
        os.close(fd)
    if len(_mappings) >= _MAPPING_LIMIT:
        return private_copy(memoryview(mapping))
    _mappings.add(mapping)
    return memoryview(mapping)


def private_copy(view: memoryview) -> memoryview:
    """The same bytes in new memory, which is freed when nothing refers to it."""
    if len(view) < linux.HUGE_PAGE_BYTES:
        return memoryview(bytearray(view))
    memory = linux.MemoryMap(len(view))
    with suppress(OSError):
        memory.advise(mmap.MADV_HUGEPAGE)
    copy = memoryview(memory)
    copy[:] = view
    return copy


def release_spares() -> None:
    """Give back the memory that is only kept for reuse."""
    _pool.clear()
