# The part of the driver's interface that we use. tests/native/test_headers.py turns each line into a
# compile-time check against the vendor's header. dlsym bypasses that header's macros, so names are in full.

ctypedef int CUresult
ctypedef int CUdevice
ctypedef int CUmemRangeHandleType
ctypedef unsigned long long CUdeviceptr
ctypedef void *CUcontext
ctypedef void *CUstream
ctypedef void *CUevent

ctypedef struct CUipcMemHandle:
    char reserved[64]

cdef enum:
    CU_STREAM_NON_BLOCKING = 1
    CU_EVENT_DISABLE_TIMING = 2
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_ECC_UNCORRECTABLE = 214
    CUDA_ERROR_NVLINK_UNCORRECTABLE = 220  # cuda only
    CUDA_ERROR_CONTAINED = 226  # cuda only
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_LAUNCH_TIMEOUT = 702
    CUDA_ERROR_ASSERT = 710
    CUDA_ERROR_HARDWARE_STACK_ERROR = 714  # cuda only
    CUDA_ERROR_ILLEGAL_INSTRUCTION = 715  # cuda only
    CUDA_ERROR_MISALIGNED_ADDRESS = 716  # cuda only
    CUDA_ERROR_INVALID_ADDRESS_SPACE = 717  # cuda only
    CUDA_ERROR_INVALID_PC = 718  # cuda only
    CUDA_ERROR_LAUNCH_FAILED = 719

ctypedef struct Api:
    # hip only: hipError_t (*hipGetLastError)() noexcept nogil
    CUresult (*cuInit)(unsigned int) noexcept nogil
    CUresult (*cuDriverGetVersion)(int *) noexcept nogil
    CUresult (*cuGetErrorName)(CUresult, const char **) noexcept nogil
    CUresult (*cuGetErrorString)(CUresult, const char **) noexcept nogil
    CUresult (*cuDeviceGetCount)(int *) noexcept nogil
    CUresult (*cuDeviceGet)(CUdevice *, int) noexcept nogil
    CUresult (*cuDeviceGetName)(char *, int, CUdevice) noexcept nogil
    CUresult (*cuDeviceGetPCIBusId)(char *, int, CUdevice) noexcept nogil
    CUresult (*cuDevicePrimaryCtxRetain)(CUcontext *, CUdevice) noexcept nogil
    CUresult (*cuDevicePrimaryCtxRelease_v2)(CUdevice) noexcept nogil
    CUresult (*cuCtxGetCurrent)(CUcontext *) noexcept nogil
    CUresult (*cuCtxSetCurrent)(CUcontext) noexcept nogil
    CUresult (*cuMemGetInfo_v2)(size_t *, size_t *) noexcept nogil
    CUresult (*cuMemAlloc_v2)(CUdeviceptr *, size_t) noexcept nogil
    CUresult (*cuMemFree_v2)(CUdeviceptr) noexcept nogil
    CUresult (*cuMemGetAddressRange_v2)(CUdeviceptr *, size_t *, CUdeviceptr) noexcept nogil
    CUresult (*cuMemcpyHtoD_v2)(CUdeviceptr, const void *, size_t) noexcept nogil
    CUresult (*cuMemcpyDtoH_v2)(void *, CUdeviceptr, size_t) noexcept nogil
    CUresult (*cuMemcpyDtoDAsync_v2)(CUdeviceptr, CUdeviceptr, size_t, CUstream) noexcept nogil
    CUresult (*cuStreamCreate)(CUstream *, unsigned int) noexcept nogil
    CUresult (*cuStreamDestroy_v2)(CUstream) noexcept nogil
    CUresult (*cuEventCreate)(CUevent *, unsigned int) noexcept nogil
    CUresult (*cuEventDestroy_v2)(CUevent) noexcept nogil
    CUresult (*cuEventRecord)(CUevent, CUstream) noexcept nogil
    CUresult (*cuEventQuery)(CUevent) noexcept nogil
    CUresult (*cuIpcGetMemHandle)(CUipcMemHandle *, CUdeviceptr) noexcept nogil
    CUresult (*cuIpcOpenMemHandle_v2)(CUdeviceptr *, CUipcMemHandle, unsigned int) noexcept nogil
    CUresult (*cuIpcCloseMemHandle)(CUdeviceptr) noexcept nogil
    CUresult (*cuMemGetHandleForAddressRange)(void *, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long) noexcept nogil
