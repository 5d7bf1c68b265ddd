# Generated from cuda_driver.pyx by generate_hip.py. Do not edit.
# cython: auto_pickle=False, autotestdict=False
"""The HIP driver. Each object keeps its owner alive, and gives its resource back when it is dropped."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from posix.unistd cimport getpid

from hip_driver_abi cimport *
from loader cimport bind, bind_if_present, open_library, text_of

import os

from otptorch.native.gpu import errors, polling

# After one of these, every later call fails too. Only a new process can use the device again.
_FATAL = {
    hipErrorECCNotCorrectable,
    hipErrorIllegalAddress,
    hipErrorLaunchTimeOut,
    hipErrorAssert,
    hipErrorLaunchFailure,
}


@cython.final
cdef class Driver:
    """The library at `path`. Opening it touches no device."""

    cdef Api api
    cdef readonly str path

    def __cinit__(self, str path not None):
        cdef Api *api = &self.api
        cdef void *library = open_library(os.fsencode(path))
        self.path = path
        bind(library, &api.hipGetLastError, b"hipGetLastError")
        bind(library, &api.hipInit, b"hipInit")
        bind(library, &api.hipDriverGetVersion, b"hipDriverGetVersion")
        bind(library, &api.hipDrvGetErrorName, b"hipDrvGetErrorName")
        bind(library, &api.hipDrvGetErrorString, b"hipDrvGetErrorString")
        bind(library, &api.hipGetDeviceCount, b"hipGetDeviceCount")
        bind(library, &api.hipDeviceGet, b"hipDeviceGet")
        bind(library, &api.hipDeviceGetName, b"hipDeviceGetName")
        bind(library, &api.hipDeviceGetPCIBusId, b"hipDeviceGetPCIBusId")
        bind(library, &api.hipDevicePrimaryCtxRetain, b"hipDevicePrimaryCtxRetain")
        bind(library, &api.hipDevicePrimaryCtxRelease, b"hipDevicePrimaryCtxRelease")
        bind(library, &api.hipCtxGetCurrent, b"hipCtxGetCurrent")
        bind(library, &api.hipCtxSetCurrent, b"hipCtxSetCurrent")
        bind(library, &api.hipMemGetInfo, b"hipMemGetInfo")
        bind(library, &api.hipMalloc, b"hipMalloc")
        bind(library, &api.hipFree, b"hipFree")
        bind(library, &api.hipMemGetAddressRange, b"hipMemGetAddressRange")
        bind(library, &api.hipMemcpyHtoD, b"hipMemcpyHtoD")
        bind(library, &api.hipMemcpyDtoH, b"hipMemcpyDtoH")
        bind(library, &api.hipMemcpyDtoDAsync, b"hipMemcpyDtoDAsync")
        bind(library, &api.hipStreamCreateWithFlags, b"hipStreamCreateWithFlags")
        bind(library, &api.hipStreamDestroy, b"hipStreamDestroy")
        bind(library, &api.hipEventCreateWithFlags, b"hipEventCreateWithFlags")
        bind(library, &api.hipEventDestroy, b"hipEventDestroy")
        bind(library, &api.hipEventRecord, b"hipEventRecord")
        bind(library, &api.hipEventQuery, b"hipEventQuery")
        bind(library, &api.hipIpcGetMemHandle, b"hipIpcGetMemHandle")
        bind(library, &api.hipIpcOpenMemHandle, b"hipIpcOpenMemHandle")
        bind(library, &api.hipIpcCloseMemHandle, b"hipIpcCloseMemHandle")
        bind_if_present(library, &api.hipMemGetHandleForAddressRange, b"hipMemGetHandleForAddressRange")

    cdef int check(self, hipError_t code, str call) except -1:
        """Raise the error that `code` means, unless it is success. `call` is named in the message."""
        cdef const char *name = NULL
        cdef const char *meaning = NULL
        if code == hipSuccess:
            return 0
        self.api.hipDrvGetErrorName(code, &name)
        self.api.hipDrvGetErrorString(code, &meaning)
        self.api.hipGetLastError()  # Or torch's next call would report our error as its own.
        message = f"{call} failed with {text_of(name) or 'error'} ({code}): {text_of(meaning) or 'no text'}"
        if code in _FATAL:
            raise errors.FatalGpuError(f"{message}. Only a new process can use this GPU again.", code)
        raise (errors.GpuOutOfMemory if code == hipErrorMemoryAllocation else errors.GpuError)(message, code)

    def version(self):
        """In the vendor's own encoding."""
        cdef int version = 0
        cdef hipError_t code
        with nogil:
            code = self.api.hipDriverGetVersion(&version)
        self.check(code, "hipDriverGetVersion")
        return version

    def device_count(self):
        """This starts the driver, after which a fork of this process cannot use a GPU."""
        cdef int count = 0
        cdef hipError_t code
        with nogil:
            code = self.api.hipInit(0)
        self.check(code, "hipInit")
        self.check(self.api.hipGetDeviceCount(&count), "hipGetDeviceCount")
        return count

    def device(self, index):
        return Device(self, index)


@cython.final
@cython.no_gc_clear
cdef class Device:
    """One GPU, numbered as torch numbers it. It takes none of the GPU's memory."""

    cdef hipDevice_t handle
    cdef readonly Driver driver
    cdef readonly str name
    cdef readonly str pci_id

    def __cinit__(self, Driver driver not None, int index):
        cdef char text[256]
        self.driver = driver
        if not 0 <= index < (count := driver.device_count()):
            raise IndexError(f"There is no GPU {index}: this process sees {count}.")
        driver.check(driver.api.hipDeviceGet(&self.handle, index), "hipDeviceGet")
        text[255] = 0
        driver.check(driver.api.hipDeviceGetName(text, 255, self.handle), "hipDeviceGetName")
        self.name = text_of(text)
        driver.check(driver.api.hipDeviceGetPCIBusId(text, 255, self.handle), "hipDeviceGetPCIBusId")
        self.pci_id = text_of(text).lower()  # As sysfs spells it.

    def open(self):
        return Context(self)


@cython.final
@cython.no_gc_clear
cdef class Context:
    """A device's primary context, which torch uses too. Any thread may use it, whatever its own device."""

    cdef Api *api
    cdef hipCtx_t handle
    cdef int pid
    cdef readonly Device device

    def __cinit__(self, Device device not None):
        cdef hipError_t code
        self.device, self.api = device, &device.driver.api
        with nogil:
            code = self.api.hipDevicePrimaryCtxRetain(&self.handle, device.handle)
        device.driver.check(code, "hipDevicePrimaryCtxRetain")
        self.pid = getpid()

    def __dealloc__(self):
        if self.is_ours():
            with nogil:
                self.api.hipDevicePrimaryCtxRelease(self.device.handle)

    cdef bint is_ours(self) noexcept:
        """A fork, such as a DataLoader's worker, must not give back what belongs to its parent."""
        return self.pid == getpid()

    cdef hipCtx_t enter(self) noexcept nogil:
        """Make this the thread's context, and return the one to put back with `leave`.

        If this fails, so does the call that follows it, and that one is checked.
        """
        cdef hipCtx_t previous = NULL
        self.api.hipCtxGetCurrent(&previous)
        if previous != self.handle:
            self.api.hipCtxSetCurrent(self.handle)
        return previous

    cdef void leave(self, hipCtx_t previous) noexcept nogil:
        if previous != self.handle:
            self.api.hipCtxSetCurrent(previous)

    cdef int finish(self, hipCtx_t previous, hipError_t code, str call) except -1:
        """End a call that began with `enter`: give the thread its context back, and check `code`."""
        self.leave(previous)
        return self.device.driver.check(code, call)

    def make_current(self):
        """Make this the calling thread's device, for libraries that ask the thread."""
        self.device.driver.check(self.api.hipCtxSetCurrent(self.handle), "hipCtxSetCurrent")

    def allocate(self, size_t size):
        return Memory(self, size)

    def open_ipc(self, bytes handle not None):
        return Memory(self, handle)

    def stream(self):
        return Stream(self)

    def record(self, stream=0, keeps=None):
        """An Event at the end of the work now in `stream`. It keeps the object `keeps` alive."""
        return Event(self, stream, keeps)

    def memory_info(self):
        """Free and total bytes, counting every process on the device."""
        cdef size_t free = 0, total = 0
        with nogil:
            previous = self.enter()
            code = self.api.hipMemGetInfo(&free, &total)
        self.finish(previous, code, "hipMemGetInfo")
        return free, total

    cdef tuple allocation_at(self, hipDeviceptr_t address):
        """The start and the size of the allocation that `address` lies in."""
        cdef hipDeviceptr_t start = 0
        cdef size_t size = 0
        with nogil:
            previous = self.enter()
            code = self.api.hipMemGetAddressRange(&start, &size, address)
        self.finish(previous, code, "hipMemGetAddressRange")
        return start, size

    def export_dmabuf(self, hipDeviceptr_t address, size_t size):
        """A descriptor that a NIC can register, and the offset of `address` in it. The caller closes it."""
        cdef int fd = -1
        cdef size_t page = os.sysconf("SC_PAGE_SIZE")
        cdef hipDeviceptr_t start = address - address % page
        cdef size_t length = (address - start + size + page - 1) // page * page
        if self.api.hipMemGetHandleForAddressRange == NULL:
            raise errors.Unavailable(f"{self.device.driver.path} cannot export a dmabuf. Use a newer driver.")
        if not size:
            raise ValueError("An empty range cannot be exported. It needs no transfer.")
        start, length = self.allocation_at(address)  # It exports no less, whatever it is asked.
        with nogil:
            previous = self.enter()
            code = self.api.hipMemGetHandleForAddressRange(
                &fd, start, length, hipMemRangeHandleTypeDmaBufFd, 0
            )
        self.finish(previous, code, "hipMemGetHandleForAddressRange")
        try:
            # No call says where a larger one begins, and a NIC would move the wrong bytes without an error.
            if os.lseek(fd, 0, os.SEEK_END) != length or address + size > start + length:
                raise errors.Unavailable("This memory has no dmabuf of its own. Use peermem, or copy it.")
        except BaseException:
            os.close(fd)
            raise
        return fd, address - start


@cython.final
@cython.no_gc_clear
cdef class Memory:
    """`source` bytes of new device memory, or another process's memory if `source` is its `ipc_handle()`."""

    cdef hipDeviceptr_t address
    cdef bint is_borrowed
    cdef readonly Context context
    cdef readonly size_t nbytes

    def __cinit__(self, Context context not None, source):
        cdef hipIpcMemHandle_t handle
        cdef hipDeviceptr_t address = 0
        self.context, self.is_borrowed = context, isinstance(source, bytes)
        if not self.is_borrowed:
            self.nbytes = source
            with nogil:
                previous = context.enter()
                code = context.api.hipMalloc(&address, self.nbytes)
            context.finish(previous, code, "hipMalloc")
            self.address = address
            return
        if len(source) != sizeof(handle):
            raise ValueError(f"An IPC handle has {sizeof(handle)} bytes. Pass what ipc_handle() returned.")
        memcpy(&handle, <const char *>source, sizeof(handle))
        with nogil:
            previous = context.enter()
            code = context.api.hipIpcOpenMemHandle(&address, handle, hipIpcMemLazyEnablePeerAccess)
        context.finish(previous, code, "hipIpcOpenMemHandle")
        self.address = address
        self.nbytes = context.allocation_at(address)[1]

    def __dealloc__(self):
        if self.address and self.context.is_ours():
            with nogil:
                previous = self.context.enter()
                if self.is_borrowed:
                    self.context.api.hipIpcCloseMemHandle(self.address)
                else:
                    self.context.api.hipFree(self.address)
                self.context.leave(previous)

    cdef hipDeviceptr_t at(self, size_t offset, size_t size) except? 0:
        """The address of a range of this memory. Raises ValueError if the range does not fit."""
        if offset > self.nbytes or size > self.nbytes - offset:
            raise ValueError(f"{size} bytes at offset {offset} do not fit in {self.nbytes} bytes.")
        return self.address + offset

    def data_ptr(self):
        return self.address

    def write(self, const unsigned char[::1] data not None, size_t offset=0):
        """Copy from the host. Before a Stream uses the bytes, wait for `context.record()`."""
        cdef hipDeviceptr_t target = self.at(offset, data.shape[0])
        if data.shape[0]:
            source = &data[0]
            with nogil:
                previous = self.context.enter()
                code = self.context.api.hipMemcpyHtoD(target, source, data.shape[0])
            self.context.finish(previous, code, "hipMemcpyHtoD")

    def read(self, size_t size, size_t offset=0):
        cdef hipDeviceptr_t source = self.at(offset, size)
        data = bytearray(size)
        cdef char *target = data
        with nogil:
            previous = self.context.enter()
            code = self.context.api.hipMemcpyDtoH(target, source, size)
        self.context.finish(previous, code, "hipMemcpyDtoH")
        return data

    def ipc_handle(self):
        """Bytes with which another process on this host opens this memory, through `Context.open_ipc`."""
        cdef hipIpcMemHandle_t handle
        with nogil:
            previous = self.context.enter()
            code = self.context.api.hipIpcGetMemHandle(&handle, self.address)
        self.context.finish(previous, code, "hipIpcGetMemHandle")
        return (<const char *>&handle)[:sizeof(handle)]


@cython.final
@cython.no_gc_clear
cdef class Stream:
    """A queue of work that does not wait for the default stream."""

    cdef hipStream_t stream
    cdef readonly Context context

    def __cinit__(self, Context context not None):
        self.context = context
        with nogil:
            previous = context.enter()
            code = context.api.hipStreamCreateWithFlags(&self.stream, hipStreamNonBlocking)
        context.finish(previous, code, "hipStreamCreateWithFlags")

    def __dealloc__(self):
        if self.stream != NULL and self.context.is_ours():
            with nogil:
                self.context.api.hipStreamDestroy(self.stream)

    @property
    def handle(self):
        return <uintptr_t>self.stream

    def copy(self, Memory target not None, Memory source not None):
        """Queue a copy of all of `source`. Returns its Event, which keeps both alive."""
        cdef hipDeviceptr_t address = target.at(0, source.nbytes)
        with nogil:
            previous = self.context.enter()
            code = self.context.api.hipMemcpyDtoDAsync(address, source.address, source.nbytes, self.stream)
        self.context.finish(previous, code, "hipMemcpyDtoDAsync")
        return Event(self.context, self.handle, (self, target, source))


@cython.final
@cython.no_gc_clear
cdef class Event:
    """The end of the work now in a stream, given by its handle: ours, torch's, or 0 for the default."""

    cdef hipEvent_t event
    cdef Context context
    cdef object keeps

    def __cinit__(self, Context context not None, uintptr_t stream=0, keeps=None):
        self.context, self.keeps = context, keeps
        with nogil:
            previous = context.enter()
            code = context.api.hipEventCreateWithFlags(&self.event, hipEventDisableTiming)
            if code == hipSuccess:
                code = context.api.hipEventRecord(self.event, <hipStream_t>stream)
        context.finish(previous, code, "hipEventRecord")

    def __dealloc__(self):
        if self.event != NULL and self.context.is_ours():
            with nogil:
                self.context.api.hipEventDestroy(self.event)

    def is_done(self):
        with nogil:
            previous = self.context.enter()
            code = self.context.api.hipEventQuery(self.event)
        if code == hipErrorNotReady:
            self.context.api.hipGetLastError()
            self.context.leave(previous)
            return False
        self.context.finish(previous, code, "hipEventQuery")
        return True

    def wait(self, double timeout):
        if not polling.until(self.is_done, timeout):
            raise errors.TimedOut(f"GPU {self.context.device.pci_id} did not finish in {timeout:g} s.")
