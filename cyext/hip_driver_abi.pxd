# Generated from cuda_driver_abi.pxd by generate_hip.py. Do not edit.
# The part of the driver's interface that we use. tests/native/test_headers.py turns each line into a
# compile-time check against the vendor's header. dlsym bypasses that header's macros, so names are in full.

ctypedef int hipError_t
ctypedef int hipDevice_t
ctypedef int hipMemRangeHandleType
ctypedef unsigned long long hipDeviceptr_t
ctypedef void *hipCtx_t
ctypedef void *hipStream_t
ctypedef void *hipEvent_t

ctypedef struct hipIpcMemHandle_t:
    char reserved[64]

cdef enum:
    hipStreamNonBlocking = 1
    hipEventDisableTiming = 2
    hipIpcMemLazyEnablePeerAccess = 1
    hipMemRangeHandleTypeDmaBufFd = 1
    hipSuccess = 0
    hipErrorMemoryAllocation = 2
    hipErrorECCNotCorrectable = 214
    hipErrorNotReady = 600
    hipErrorIllegalAddress = 700
    hipErrorLaunchTimeOut = 702
    hipErrorAssert = 710
    hipErrorLaunchFailure = 719

ctypedef struct Api:
    hipError_t (*hipGetLastError)() noexcept nogil
    hipError_t (*hipInit)(unsigned int) noexcept nogil
    hipError_t (*hipDriverGetVersion)(int *) noexcept nogil
    hipError_t (*hipDrvGetErrorName)(hipError_t, const char **) noexcept nogil
    hipError_t (*hipDrvGetErrorString)(hipError_t, const char **) noexcept nogil
    hipError_t (*hipGetDeviceCount)(int *) noexcept nogil
    hipError_t (*hipDeviceGet)(hipDevice_t *, int) noexcept nogil
    hipError_t (*hipDeviceGetName)(char *, int, hipDevice_t) noexcept nogil
    hipError_t (*hipDeviceGetPCIBusId)(char *, int, hipDevice_t) noexcept nogil
    hipError_t (*hipDevicePrimaryCtxRetain)(hipCtx_t *, hipDevice_t) noexcept nogil
    hipError_t (*hipDevicePrimaryCtxRelease)(hipDevice_t) noexcept nogil
    hipError_t (*hipCtxGetCurrent)(hipCtx_t *) noexcept nogil
    hipError_t (*hipCtxSetCurrent)(hipCtx_t) noexcept nogil
    hipError_t (*hipMemGetInfo)(size_t *, size_t *) noexcept nogil
    hipError_t (*hipMalloc)(hipDeviceptr_t *, size_t) noexcept nogil
    hipError_t (*hipFree)(hipDeviceptr_t) noexcept nogil
    hipError_t (*hipMemGetAddressRange)(hipDeviceptr_t *, size_t *, hipDeviceptr_t) noexcept nogil
    hipError_t (*hipMemcpyHtoD)(hipDeviceptr_t, const void *, size_t) noexcept nogil
    hipError_t (*hipMemcpyDtoH)(void *, hipDeviceptr_t, size_t) noexcept nogil
    hipError_t (*hipMemcpyDtoDAsync)(hipDeviceptr_t, hipDeviceptr_t, size_t, hipStream_t) noexcept nogil
    hipError_t (*hipStreamCreateWithFlags)(hipStream_t *, unsigned int) noexcept nogil
    hipError_t (*hipStreamDestroy)(hipStream_t) noexcept nogil
    hipError_t (*hipEventCreateWithFlags)(hipEvent_t *, unsigned int) noexcept nogil
    hipError_t (*hipEventDestroy)(hipEvent_t) noexcept nogil
    hipError_t (*hipEventRecord)(hipEvent_t, hipStream_t) noexcept nogil
    hipError_t (*hipEventQuery)(hipEvent_t) noexcept nogil
    hipError_t (*hipIpcGetMemHandle)(hipIpcMemHandle_t *, hipDeviceptr_t) noexcept nogil
    hipError_t (*hipIpcOpenMemHandle)(hipDeviceptr_t *, hipIpcMemHandle_t, unsigned int) noexcept nogil
    hipError_t (*hipIpcCloseMemHandle)(hipDeviceptr_t) noexcept nogil
    hipError_t (*hipMemGetHandleForAddressRange)(void *, hipDeviceptr_t, size_t, hipMemRangeHandleType, unsigned long long) noexcept nogil
