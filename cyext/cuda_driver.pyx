# cython: auto_pickle=False, autotestdict=False
"""The CUDA driver. Each object keeps its owner alive, and gives its resource back when it is dropped."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from posix.unistd cimport getpid

from cuda_driver_abi cimport *
from loader cimport bind, bind_if_present, open_library, text_of

import os

from otptorch.native.gpu import errors, polling

# After one of these, every later call fails too. Only a new process can use the device again.
_FATAL = {
    CUDA_ERROR_ECC_UNCORRECTABLE,
    CUDA_ERROR_NVLINK_UNCORRECTABLE,  # cuda only
    CUDA_ERROR_CONTAINED,  # cuda only
    CUDA_ERROR_ILLEGAL_ADDRESS,
    CUDA_ERROR_LAUNCH_TIMEOUT,
    CUDA_ERROR_ASSERT,
    CUDA_ERROR_HARDWARE_STACK_ERROR,  # cuda only
    CUDA_ERROR_ILLEGAL_INSTRUCTION,  # cuda only
    CUDA_ERROR_MISALIGNED_ADDRESS,  # cuda only
    CUDA_ERROR_INVALID_ADDRESS_SPACE,  # cuda only
    CUDA_ERROR_INVALID_PC,  # cuda only
    CUDA_ERROR_LAUNCH_FAILED,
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
        # hip only: bind(library, &api.hipGetLastError, b"hipGetLastError")
        bind(library, &api.cuInit, b"cuInit")
        bind(library, &api.cuDriverGetVersion, b"cuDriverGetVersion")
        bind(library, &api.cuGetErrorName, b"cuGetErrorName")
        bind(library, &api.cuGetErrorString, b"cuGetErrorString")
        bind(library, &api.cuDeviceGetCount, b"cuDeviceGetCount")
        bind(library, &api.cuDeviceGet, b"cuDeviceGet")
        bind(library, &api.cuDeviceGetName, b"cuDeviceGetName")
        bind(library, &api.cuDeviceGetPCIBusId, b"cuDeviceGetPCIBusId")
        bind(library, &api.cuDevicePrimaryCtxRetain, b"cuDevicePrimaryCtxRetain")
        bind(library, &api.cuDevicePrimaryCtxRelease_v2, b"cuDevicePrimaryCtxRelease_v2")
        bind(library, &api.cuCtxGetCurrent, b"cuCtxGetCurrent")
        bind(library, &api.cuCtxSetCurrent, b"cuCtxSetCurrent")
        bind(library, &api.cuMemGetInfo_v2, b"cuMemGetInfo_v2")
        bind(library, &api.cuMemAlloc_v2, b"cuMemAlloc_v2")
        bind(library, &api.cuMemFree_v2, b"cuMemFree_v2")
        bind(library, &api.cuMemGetAddressRange_v2, b"cuMemGetAddressRange_v2")
        bind(library, &api.cuMemcpyHtoD_v2, b"cuMemcpyHtoD_v2")
        bind(library, &api.cuMemcpyDtoH_v2, b"cuMemcpyDtoH_v2")
        bind(library, &api.cuMemcpyDtoDAsync_v2, b"cuMemcpyDtoDAsync_v2")
        bind(library, &api.cuStreamCreate, b"cuStreamCreate")
        bind(library, &api.cuStreamDestroy_v2, b"cuStreamDestroy_v2")
        bind(library, &api.cuEventCreate, b"cuEventCreate")
        bind(library, &api.cuEventDestroy_v2, b"cuEventDestroy_v2")
        bind(library, &api.cuEventRecord, b"cuEventRecord")
        bind(library, &api.cuEventQuery, b"cuEventQuery")
        bind(library, &api.cuIpcGetMemHandle, b"cuIpcGetMemHandle")
        bind(library, &api.cuIpcOpenMemHandle_v2, b"cuIpcOpenMemHandle_v2")
        bind(library, &api.cuIpcCloseMemHandle, b"cuIpcCloseMemHandle")
        bind_if_present(library, &api.cuMemGetHandleForAddressRange, b"cuMemGetHandleForAddressRange")

    cdef int check(self, CUresult code, str call) except -1:
        """Raise the error that `code` means, unless it is success. `call` is named in the message."""
        cdef const char *name = NULL
        cdef const char *meaning = NULL
        if code == CUDA_SUCCESS:
            return 0
        self.api.cuGetErrorName(code, &name)
        self.api.cuGetErrorString(code, &meaning)
        # hip only: self.api.hipGetLastError()  # Or torch's next call would report our error as its own.
        message = f"{call} failed with {text_of(name) or 'error'} ({code}): {text_of(meaning) or 'no text'}"
        if code in _FATAL:
            raise errors.FatalGpuError(f"{message}. Only a new process can use this GPU again.", code)
        raise (errors.GpuOutOfMemory if code == CUDA_ERROR_OUT_OF_MEMORY else errors.GpuError)(message, code)

    def version(self):
        """In the vendor's own encoding."""
        cdef int version = 0
        cdef CUresult code
        with nogil:
            code = self.api.cuDriverGetVersion(&version)
        self.check(code, "cuDriverGetVersion")
        return version

    def device_count(self):
        """This starts the driver, after which a fork of this process cannot use a GPU."""
        cdef int count = 0
        cdef CUresult code
        with nogil:
            code = self.api.cuInit(0)
        self.check(code, "cuInit")
        self.check(self.api.cuDeviceGetCount(&count), "cuDeviceGetCount")
        return count

    def device(self, index):
        return Device(self, index)


@cython.final
@cython.no_gc_clear
cdef class Device:
    """One GPU, numbered as torch numbers it. It takes none of the GPU's memory."""

    cdef CUdevice handle
    cdef readonly Driver driver
    cdef readonly str name
    cdef readonly str pci_id

    def __cinit__(self, Driver driver not None, int index):
        cdef char text[256]
        self.driver = driver
        if not 0 <= index < (count := driver.device_count()):
            raise IndexError(f"There is no GPU {index}: this process sees {count}.")
        driver.check(driver.api.cuDeviceGet(&self.handle, index), "cuDeviceGet")
        text[255] = 0
        driver.check(driver.api.cuDeviceGetName(text, 255, self.handle), "cuDeviceGetName")
        self.name = text_of(text)
        driver.check(driver.api.cuDeviceGetPCIBusId(text, 255, self.handle), "cuDeviceGetPCIBusId")
        self.pci_id = text_of(text).lower()  # As sysfs spells it.

    def open(self):
        return Context(self)


@cython.final
@cython.no_gc_clear
cdef class Context:
    """A device's primary context, which torch uses too. Any thread may use it, whatever its own device."""

    cdef Api *api
    cdef CUcontext handle
    cdef int pid
    cdef readonly Device device

    def __cinit__(self, Device device not None):
        cdef CUresult code
        self.device, self.api = device, &device.driver.api
        with nogil:
            code = self.api.cuDevicePrimaryCtxRetain(&self.handle, device.handle)
        device.driver.check(code, "cuDevicePrimaryCtxRetain")
        self.pid = getpid()

    def __dealloc__(self):
        if self.is_ours():
            with nogil:
                self.api.cuDevicePrimaryCtxRelease_v2(self.device.handle)

    cdef bint is_ours(self) noexcept:
        """A fork, such as a DataLoader's worker, must not give back what belongs to its parent."""
        return self.pid == getpid()

    cdef CUcontext enter(self) noexcept nogil:
        """Make this the thread's context, and return the one to put back with `leave`.

        If this fails, so does the call that follows it, and that one is checked.
        """
        cdef CUcontext previous = NULL
        self.api.cuCtxGetCurrent(&previous)
        if previous != self.handle:
            self.api.cuCtxSetCurrent(self.handle)
        return previous

    cdef void leave(self, CUcontext previous) noexcept nogil:
        if previous != self.handle:
            self.api.cuCtxSetCurrent(previous)

    cdef int finish(self, CUcontext previous, CUresult code, str call) except -1:
        """End a call that began with `enter`: give the thread its context back, and check `code`."""
        self.leave(previous)
        return self.device.driver.check(code, call)

    def make_current(self):
        """Make this the calling thread's device, for libraries that ask the thread."""
        self.device.driver.check(self.api.cuCtxSetCurrent(self.handle), "cuCtxSetCurrent")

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
            code = self.api.cuMemGetInfo_v2(&free, &total)
        self.finish(previous, code, "cuMemGetInfo")
        return free, total

    cdef tuple allocation_at(self, CUdeviceptr address):
        """The start and the size of the allocation that `address` lies in."""
        cdef CUdeviceptr start = 0
        cdef size_t size = 0
        with nogil:
            previous = self.enter()
            code = self.api.cuMemGetAddressRange_v2(&start, &size, address)
        self.finish(previous, code, "cuMemGetAddressRange")
        return start, size

    def export_dmabuf(self, CUdeviceptr address, size_t size):
        """A descriptor that a NIC can register, and the offset of `address` in it. The caller closes it."""
        cdef int fd = -1
        cdef size_t page = os.sysconf("SC_PAGE_SIZE")
        cdef CUdeviceptr start = address - address % page
        cdef size_t length = (address - start + size + page - 1) // page * page
        if self.api.cuMemGetHandleForAddressRange == NULL:
            raise errors.Unavailable(f"{self.device.driver.path} cannot export a dmabuf. Use a newer driver.")
        if not size:
            raise ValueError("An empty range cannot be exported. It needs no transfer.")
        # hip only: start, length = self.allocation_at(address)  # It exports no less, whatever it is asked.
        with nogil:
            previous = self.enter()
            code = self.api.cuMemGetHandleForAddressRange(
                &fd, start, length, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0
            )
        self.finish(previous, code, "cuMemGetHandleForAddressRange")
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

    cdef CUdeviceptr address
    cdef bint is_borrowed
    cdef readonly Context context
    cdef readonly size_t nbytes

    def __cinit__(self, Context context not None, source):
        cdef CUipcMemHandle handle
        cdef CUdeviceptr address = 0
        self.context, self.is_borrowed = context, isinstance(source, bytes)
        if not self.is_borrowed:
            self.nbytes = source
            with nogil:
                previous = context.enter()
                code = context.api.cuMemAlloc_v2(&address, self.nbytes)
            context.finish(previous, code, "cuMemAlloc")
            self.address = address
            return
        if len(source) != sizeof(handle):
            raise ValueError(f"An IPC handle has {sizeof(handle)} bytes. Pass what ipc_handle() returned.")
        memcpy(&handle, <const char *>source, sizeof(handle))
        with nogil:
            previous = context.enter()
            code = context.api.cuIpcOpenMemHandle_v2(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        context.finish(previous, code, "cuIpcOpenMemHandle")
        self.address = address
        self.nbytes = context.allocation_at(address)[1]

    def __dealloc__(self):
        if self.address and self.context.is_ours():
            with nogil:
                previous = self.context.enter()
                if self.is_borrowed:
                    self.context.api.cuIpcCloseMemHandle(self.address)
                else:
                    self.context.api.cuMemFree_v2(self.address)
                self.context.leave(previous)

    cdef CUdeviceptr at(self, size_t offset, size_t size) except? 0:
        """The address of a range of this memory. Raises ValueError if the range does not fit."""
        if offset > self.nbytes or size > self.nbytes - offset:
            raise ValueError(f"{size} bytes at offset {offset} do not fit in {self.nbytes} bytes.")
        return self.address + offset

    def data_ptr(self):
        return self.address

    def write(self, const unsigned char[::1] data not None, size_t offset=0):
        """Copy from the host. Before a Stream uses the bytes, wait for `context.record()`."""
        cdef CUdeviceptr target = self.at(offset, data.shape[0])
        if data.shape[0]:
            source = &data[0]
            with nogil:
                previous = self.context.enter()
                code = self.context.api.cuMemcpyHtoD_v2(target, source, data.shape[0])
            self.context.finish(previous, code, "cuMemcpyHtoD")

    def read(self, size_t size, size_t offset=0):
        cdef CUdeviceptr source = self.at(offset, size)
        data = bytearray(size)
        cdef char *target = data
        with nogil:
            previous = self.context.enter()
            code = self.context.api.cuMemcpyDtoH_v2(target, source, size)
        self.context.finish(previous, code, "cuMemcpyDtoH")
        return data

    def ipc_handle(self):
        """Bytes with which another process on this host opens this memory, through `Context.open_ipc`."""
        cdef CUipcMemHandle handle
        with nogil:
            previous = self.context.enter()
            code = self.context.api.cuIpcGetMemHandle(&handle, self.address)
        self.context.finish(previous, code, "cuIpcGetMemHandle")
        return (<const char *>&handle)[:sizeof(handle)]


@cython.final
@cython.no_gc_clear
cdef class Stream:
    """A queue of work that does not wait for the default stream."""

    cdef CUstream stream
    cdef readonly Context context

    def __cinit__(self, Context context not None):
        self.context = context
        with nogil:
            previous = context.enter()
            code = context.api.cuStreamCreate(&self.stream, CU_STREAM_NON_BLOCKING)
        context.finish(previous, code, "cuStreamCreate")

    def __dealloc__(self):
        if self.stream != NULL and self.context.is_ours():
            with nogil:
                self.context.api.cuStreamDestroy_v2(self.stream)

    @property
    def handle(self):
        return <uintptr_t>self.stream

    def copy(self, Memory target not None, Memory source not None):
        """Queue a copy of all of `source`. Returns its Event, which keeps both alive."""
        cdef CUdeviceptr address = target.at(0, source.nbytes)
        with nogil:
            previous = self.context.enter()
            code = self.context.api.cuMemcpyDtoDAsync_v2(address, source.address, source.nbytes, self.stream)
        self.context.finish(previous, code, "cuMemcpyDtoDAsync")
        return Event(self.context, self.handle, (self, target, source))


@cython.final
@cython.no_gc_clear
cdef class Event:
    """The end of the work now in a stream, given by its handle: ours, torch's, or 0 for the default."""

    cdef CUevent event
    cdef Context context
    cdef object keeps

    def __cinit__(self, Context context not None, uintptr_t stream=0, keeps=None):
        self.context, self.keeps = context, keeps
        with nogil:
            previous = context.enter()
            code = context.api.cuEventCreate(&self.event, CU_EVENT_DISABLE_TIMING)
            if code == CUDA_SUCCESS:
                code = context.api.cuEventRecord(self.event, <CUstream>stream)
        context.finish(previous, code, "cuEventRecord")

    def __dealloc__(self):
        if self.event != NULL and self.context.is_ours():
            with nogil:
                self.context.api.cuEventDestroy_v2(self.event)

    def is_done(self):
        with nogil:
            previous = self.context.enter()
            code = self.context.api.cuEventQuery(self.event)
        if code == CUDA_ERROR_NOT_READY:
            # hip only: self.context.api.hipGetLastError()
            self.context.leave(previous)
            return False
        self.context.finish(previous, code, "cuEventQuery")
        return True

    def wait(self, double timeout):
        if not polling.until(self.is_done, timeout):
            raise errors.TimedOut(f"GPU {self.context.device.pci_id} did not finish in {timeout:g} s.")
