# cython: auto_pickle=False, autotestdict=False
"""NCCL, always in its non-blocking mode: every wait is a poll of ours, with a deadline, that abort can end."""

cimport cython
from cpython.array cimport array
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from posix.unistd cimport getpid

from cuda_collectives_abi cimport *
from loader cimport bind, bind_if_present, open_library, text_of

import os
import threading
from contextlib import contextmanager

from otptorch.native import nccl_settings
from otptorch.native.gpu import errors, polling

_OPS = {"sum": ncclSum, "product": ncclProd, "max": ncclMax, "min": ncclMin, "avg": ncclAvg}
_TYPES = {
    "int8": (ncclInt8, 1),
    "uint8": (ncclUint8, 1),
    "int32": (ncclInt32, 4),
    "uint32": (ncclUint32, 4),
    "int64": (ncclInt64, 8),
    "uint64": (ncclUint64, 8),
    "float16": (ncclFloat16, 2),
    "bfloat16": (ncclBfloat16, 2),
    "float32": (ncclFloat32, 4),
    "float64": (ncclFloat64, 8),
}

cdef enum Kind:
    ALL_REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECEIVE

# 2.14 brought the non-blocking mode. Claiming that version keeps later fields at their defaults.
cdef ncclConfig_t non_blocking = ncclConfig_t(
    sizeof(ncclConfig_t), NCCL_API_MAGIC, 21400, 0, NCCL_CONFIG_UNDEF_INT
)


@cython.final
cdef class Library:
    """The library at `path`. Opening it touches no device."""

    cdef Api api
    cdef readonly str path

    def __cinit__(self, str path not None):
        cdef Api *api = &self.api
        cdef void *library = open_library(os.fsencode(path))
        self.path = path
        bind(library, &api.ncclGetVersion, b"ncclGetVersion")
        bind(library, &api.ncclGetUniqueId, b"ncclGetUniqueId")
        bind(library, &api.ncclGetErrorString, b"ncclGetErrorString")
        bind(library, &api.ncclGetLastError, b"ncclGetLastError")
        bind_if_present(library, &api.ncclCommInitRankConfig, b"ncclCommInitRankConfig")
        bind_if_present(library, &api.ncclCommShrink, b"ncclCommShrink")
        bind(library, &api.ncclCommGetAsyncError, b"ncclCommGetAsyncError")
        bind(library, &api.ncclCommAbort, b"ncclCommAbort")
        bind(library, &api.ncclGroupStart, b"ncclGroupStart")
        bind(library, &api.ncclGroupEnd, b"ncclGroupEnd")
        bind(library, &api.ncclAllReduce, b"ncclAllReduce")
        bind(library, &api.ncclReduceScatter, b"ncclReduceScatter")
        bind(library, &api.ncclBroadcast, b"ncclBroadcast")
        bind(library, &api.ncclAllGather, b"ncclAllGather")
        bind(library, &api.ncclSend, b"ncclSend")
        bind(library, &api.ncclRecv, b"ncclRecv")

    cdef int check(self, ncclResult_t code, str call) except -1:
        """Raise the error that `code` means. It is PeerLost if another rank may be the cause."""
        if code == ncclSuccess or code == ncclInProgress:
            return 0
        detail = text_of(self.api.ncclGetLastError(NULL)).strip() or "Set NCCL_DEBUG=WARN for the reason."
        kind = errors.CollectiveError
        if code == ncclRemoteError or (code == ncclSystemError and errors.names_network_fault(detail)):
            kind = errors.PeerLost
        raise kind(f"{call} failed: {text_of(self.api.ncclGetErrorString(code))} ({code}). {detail}", code)

    @property
    def can_connect(self):
        return self.api.ncclCommInitRankConfig != NULL

    @property
    def can_shrink(self):
        return self.api.ncclCommShrink != NULL

    def version(self):
        cdef int code = 0
        self.check(self.api.ncclGetVersion(&code), "ncclGetVersion")
        major, rest = divmod(code, 10000)
        return major, rest // 100, rest % 100

    def unique_id(self):
        """One rank makes it, and all pass it to `connect`. Use `bootstrap.listening` round that."""
        cdef ncclUniqueId id
        with nogil:
            code = self.api.ncclGetUniqueId(&id)
        self.check(code, "ncclGetUniqueId")
        return (<const char *>&id)[:sizeof(id)]

    def connect(self, bytes unique_id not None, int rank, int size, double timeout):
        """Begin to join, on this thread's device. It returns at once, so that the wait can be aborted."""
        cdef ncclUniqueId id
        cdef ncclConfig_t config = non_blocking
        if not self.can_connect:
            raise errors.Unavailable(f"{self.path} has no non-blocking mode. Use NCCL 2.14 or later.")
        if nccl_settings.lookup("NCCL_COMM_BLOCKING") == "1":  # It overrules the config.
            raise errors.Unavailable("With NCCL_COMM_BLOCKING=1, no wait for a peer could be ended. Unset it.")
        if len(unique_id) != sizeof(id):
            raise ValueError(f"A unique id has {sizeof(id)} bytes. Pass what unique_id() returned.")
        memcpy(&id, <const char *>unique_id, sizeof(id))
        cdef Communicator new = Communicator(self, rank, size, timeout)
        with nogil:
            code = self.api.ncclCommInitRankConfig(&new.handle, size, id, rank, &config)
        self.check(code, "ncclCommInitRankConfig")
        return new


@cython.final
cdef class _Call:
    """One checked operation. What is only moved is moved as bytes, so that every dtype works."""

    cdef Kind kind
    cdef void *source
    cdef void *target
    cdef size_t count
    cdef ncclDataType_t dtype
    cdef int argument  # The reduction, or the other rank.
    cdef cudaStream_t stream
    cdef object keeps

    def __cinit__(self, Kind kind, source, target, size_t nbytes, int argument, uintptr_t stream):
        for buffer in (source, target):
            if hasattr(buffer, "is_contiguous") and not buffer.is_contiguous():
                raise ValueError("The tensor is not contiguous. Pass tensor.contiguous().")
        self.kind, self.argument, self.stream, self.keeps = kind, argument, <cudaStream_t>stream, (source, target)
        self.source, self.target = <void *><uintptr_t>source.data_ptr(), <void *><uintptr_t>target.data_ptr()
        name = _dtype_of(source) if kind == ALL_REDUCE or kind == REDUCE_SCATTER else "uint8"
        if name not in _TYPES:
            raise TypeError(f"{name} cannot be reduced. Use one of {', '.join(_TYPES)}.")
        self.dtype, itemsize = _TYPES[name]
        self.count = nbytes // itemsize

    cdef ncclResult_t issue(self, Api *api, ncclComm_t comm) noexcept nogil:
        source, target, count, dtype, stream = self.source, self.target, self.count, self.dtype, self.stream
        if self.kind == ALL_REDUCE:
            return api.ncclAllReduce(source, target, count, dtype, self.argument, comm, stream)
        if self.kind == REDUCE_SCATTER:
            return api.ncclReduceScatter(source, target, count, dtype, self.argument, comm, stream)
        if self.kind == BROADCAST:
            return api.ncclBroadcast(source, target, count, dtype, self.argument, comm, stream)
        if self.kind == ALL_GATHER:
            return api.ncclAllGather(source, target, count, dtype, comm, stream)
        if self.kind == SEND:
            return api.ncclSend(source, count, dtype, self.argument, comm, stream)
        return api.ncclRecv(target, count, dtype, self.argument, comm, stream)


cdef str _dtype_of(buffer):
    return str(getattr(buffer, "dtype", "uint8")).removeprefix("torch.")


cdef int _op(name) except -1:
    if name not in _OPS:
        raise ValueError(f"{name!r} is not a reduction. Use one of {', '.join(_OPS)}.")
    return _OPS[name]


@contextmanager
def _holding(lock, timeout):
    """Hold `lock`, but do not wait for ever for a thread that is stuck inside the library."""
    if not lock.acquire(timeout=timeout):
        raise errors.TimedOut(f"Another thread has been inside NCCL for {timeout:g} s. Restart the process.")
    try:
        yield
    finally:
        lock.release()


@cython.final
@cython.no_gc_clear
cdef class Communicator:
    """Made by `Library.connect`. Operations return once they are in their stream, not when they are done.

    Keep their buffers until then. Any thread may call `abort` at any time.
    """

    cdef ncclComm_t handle
    cdef ncclComm_t shrunk  # The library fills it in later, from a thread that only abort joins.
    cdef Library library
    cdef int pid
    cdef object inside  # Held round each call into the library, since abort frees what that call uses.
    cdef object turn  # Held from an operation's start until it is in its stream.
    # The operations of the open `group` block, or None outside one.
    cdef list grouped
    cdef readonly bint is_aborted
    cdef readonly int rank
    cdef readonly int size
    cdef readonly double timeout

    def __cinit__(self, Library library not None, int rank, int size, double timeout):
        if not 0 <= rank < size:
            raise ValueError(f"There is no rank {rank} among {size}.")
        if not 0 < timeout < threading.TIMEOUT_MAX:
            raise ValueError(f"timeout is {timeout}. Use a finite number of seconds above 0.")
        self.library, self.rank, self.size, self.timeout, self.pid = library, rank, size, timeout, getpid()
        self.inside, self.turn = threading.Lock(), threading.RLock()

    def __dealloc__(self):
        self.release()

    cdef void release(self) noexcept:
        if self.handle != NULL and self.pid == getpid():  # A fork must not abort its parent's.
            with nogil:
                self.library.api.ncclCommAbort(self.handle)
                if self.shrunk != NULL:
                    self.library.api.ncclCommAbort(self.shrunk)
        self.handle = self.shrunk = NULL

    cdef ncclComm_t live(self) except NULL:
        """The handle. Raises Aborted if it may no longer be used."""
        if self.is_aborted or self.handle == NULL or self.pid != getpid():
            raise errors.Aborted("The communicator was aborted, or is not this process's. Connect a new one.")
        return self.handle

    cdef int peer(self, int rank) except -1:
        if not 0 <= rank < self.size:
            raise ValueError(f"There is no rank {rank} among {self.size}.")
        return rank

    def abort(self):
        """End all work in flight, whose buffers then hold anything, and free the communicator.

        The library opens the calling thread's device, so a new thread calls `Context.make_current` first.
        """
        self.is_aborted = True
        with _holding(self.inside, self.timeout):
            self.release()

    def poll(self):
        """Whether it is ready for another operation. Raises what has gone wrong in the background."""
        cdef ncclResult_t code = ncclSuccess, state = ncclSuccess
        self.live()  # Without waiting for an abort, which can be slow.
        with _holding(self.inside, self.timeout):
            handle = self.live()
            with nogil:
                code = self.library.api.ncclCommGetAsyncError(handle, &state)
        self.library.check(code, "ncclCommGetAsyncError")
        self.library.check(state, "NCCL")
        return state == ncclSuccess

    def wait(self):
        """Until it is ready for an operation. After TimedOut, all that is left to do is `abort`."""
        if not polling.until(self.poll, self.timeout):
            raise errors.TimedOut(
                f"Rank {self.rank} of {self.size} waited {self.timeout:g} s for the others. "
                "Check that they are alive and can reach this host (NCCL_SOCKET_IFNAME)."
            )

    @contextmanager
    def group(self):
        """Start the block's operations together at its end, or none if it raises. Sends need not wait then."""
        with _holding(self.turn, self.timeout):
            if self.grouped is not None:
                yield
                return
            self.grouped = calls = []
            try:
                yield
            finally:
                self.grouped = None
            self.launch(calls)

    cdef int submit(self, _Call call) except -1:
        """Add an operation to the open group, or else launch it alone."""
        with self.group():
            self.grouped.append(call)
        return 0

    cdef int launch(self, list calls) except -1:
        """Give the library these operations as one group, and wait until they are in their streams."""
        cdef Api *api = &self.library.api
        cdef _Call call
        cdef ncclResult_t code = ncclSuccess
        self.wait()
        with _holding(self.inside, self.timeout):
            handle = self.live()
            self.library.check(api.ncclGroupStart(), "ncclGroupStart")
            try:
                for call in calls:
                    with nogil:
                        code = call.issue(api, handle)
                    self.library.check(code, "An operation of NCCL")
            finally:  # A group left open would swallow this thread's later calls, torch's too.
                with nogil:
                    code = api.ncclGroupEnd()
            self.library.check(code, "ncclGroupEnd")
        try:
            self.wait()
        except BaseException:
            # The library's thread may yet launch the calls, on buffers that have been reused by then. Before
            # 2.27 it also uses this thread's group state, which torch needs. Only an abort joins it.
            self.abort()
            raise
        return 0

    cdef size_t share(self, whole, part) except? 0:
        """The bytes of one rank's part, if `whole` is made of one such part for each rank."""
        if whole.nbytes != part.nbytes * self.size or _dtype_of(whole) != _dtype_of(part):
            raise ValueError(f"Use one dtype, and make the whole {self.size} times the size of the part.")
        return part.nbytes

    def all_reduce(self, buffer, op="sum", stream=0):
        self.submit(_Call(ALL_REDUCE, buffer, buffer, buffer.nbytes, _op(op), stream))

    def reduce_scatter(self, part, whole, op="sum", stream=0):
        self.submit(_Call(REDUCE_SCATTER, whole, part, self.share(whole, part), _op(op), stream))

    def all_gather(self, whole, part, stream=0):
        self.submit(_Call(ALL_GATHER, part, whole, self.share(whole, part), 0, stream))

    def broadcast(self, buffer, root, stream=0):
        self.submit(_Call(BROADCAST, buffer, buffer, buffer.nbytes, self.peer(root), stream))

    def send(self, buffer, peer, stream=0):
        self.submit(_Call(SEND, buffer, buffer, buffer.nbytes, self.peer(peer), stream))

    def receive(self, buffer, peer, stream=0):
        self.submit(_Call(RECEIVE, buffer, buffer, buffer.nbytes, self.peer(peer), stream))

    def shrink(self, without):
        """A communicator of the other ranks, which must all call this. This one is aborted.

        The library refuses once this one has met an error. Abort then, and connect a new one.
        """
        cdef ncclConfig_t config = non_blocking
        cdef array gone = array("i", sorted({self.peer(rank) for rank in without}))
        cdef int count = len(gone)
        cdef ncclResult_t code = ncclSuccess
        if not self.library.can_shrink:
            raise errors.Unavailable(f"{self.library.path} cannot shrink. Abort, and connect a new one.")
        if not count or self.rank in gone:
            raise ValueError("Name at least one rank to leave out, and not the caller's own.")
        rank = self.rank - len([other for other in gone if other < self.rank])
        cdef Communicator new = Communicator(self.library, rank, self.size - count, self.timeout)
        with _holding(self.turn, self.timeout):
            try:
                self.wait()
                with _holding(self.inside, self.timeout):
                    handle = self.live()
                    with nogil:
                        code = self.library.api.ncclCommShrink(
                            handle, gone.data.as_ints, count, &self.shrunk, &config, NCCL_SHRINK_ABORT
                        )
                self.library.check(code, "ncclCommShrink")
                self.wait()  # Progress and failure show only here. The new one says "ready" even if it failed.
                with _holding(self.inside, self.timeout):
                    self.live()
                    new.handle, self.shrunk = self.shrunk, NULL
            finally:
                self.abort()
        return new
