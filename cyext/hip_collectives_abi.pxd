# Generated from cuda_collectives_abi.pxd by generate_hip.py. Do not edit.
# The part of RCCL's interface that we use. tests/native/test_headers.py turns each line into a
# compile-time check against the vendor's header.

ctypedef int ncclResult_t
ctypedef int ncclDataType_t
ctypedef int ncclRedOp_t
ctypedef void *ncclComm_t
ctypedef void *hipStream_t

ctypedef struct ncclUniqueId:
    char internal[128]

# Only its beginning. The library reads `size` bytes, and takes its defaults for the rest.
ctypedef struct ncclConfig_t:
    size_t size
    unsigned int magic
    unsigned int version
    int blocking
    int cgaClusterSize

cdef enum:
    NCCL_CONFIG_UNDEF_INT = -2147483648
    NCCL_SHRINK_ABORT = 1
    ncclSuccess = 0
    ncclSystemError = 2
    ncclRemoteError = 6
    ncclInProgress = 7
    ncclSum = 0
    ncclProd = 1
    ncclMax = 2
    ncclMin = 3
    ncclAvg = 4
    ncclInt8 = 0
    ncclUint8 = 1
    ncclInt32 = 2
    ncclUint32 = 3
    ncclInt64 = 4
    ncclUint64 = 5
    ncclFloat16 = 6
    ncclFloat32 = 7
    ncclFloat64 = 8
    ncclBfloat16 = 9

cdef extern from *:
    """
    #define NCCL_API_MAGIC 0xcafebeef
    """
    const unsigned int NCCL_API_MAGIC

ctypedef struct Api:
    ncclResult_t (*ncclGetVersion)(int *) noexcept nogil
    ncclResult_t (*ncclGetUniqueId)(ncclUniqueId *) noexcept nogil
    const char *(*ncclGetErrorString)(ncclResult_t) noexcept nogil
    const char *(*ncclGetLastError)(ncclComm_t) noexcept nogil
    ncclResult_t (*ncclCommInitRankConfig)(ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *) noexcept nogil
    ncclResult_t (*ncclCommShrink)(ncclComm_t, int *, int, ncclComm_t *, ncclConfig_t *, int) noexcept nogil
    ncclResult_t (*ncclCommGetAsyncError)(ncclComm_t, ncclResult_t *) noexcept nogil
    ncclResult_t (*ncclCommAbort)(ncclComm_t) noexcept nogil
    ncclResult_t (*ncclGroupStart)() noexcept nogil
    ncclResult_t (*ncclGroupEnd)() noexcept nogil
    ncclResult_t (*ncclAllReduce)(const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, hipStream_t) noexcept nogil
    ncclResult_t (*ncclReduceScatter)(const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, hipStream_t) noexcept nogil
    ncclResult_t (*ncclBroadcast)(const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, hipStream_t) noexcept nogil
    ncclResult_t (*ncclAllGather)(const void *, void *, size_t, ncclDataType_t, ncclComm_t, hipStream_t) noexcept nogil
    ncclResult_t (*ncclSend)(const void *, size_t, ncclDataType_t, int, ncclComm_t, hipStream_t) noexcept nogil
    ncclResult_t (*ncclRecv)(void *, size_t, ncclDataType_t, int, ncclComm_t, hipStream_t) noexcept nogil
