"""Writes each cyext/hip_* from its cyext/cuda_*. Run it after changing one: python cyext/generate_hip.py

A line that ends in `# cuda only` is dropped, and one that begins with `# hip only:` comes to life.
"""

import re
from pathlib import Path

from torch.utils.hipify.hipify_python import PYTORCH_MAP, RE_PYTORCH_PREPROCESSOR

FOLDER = Path(__file__).parent

CORRECTIONS = {
    # hipify names something that does not exist, or that has other parameters.
    "CUipcMemHandle": "hipIpcMemHandle_t",
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuGetErrorName": "hipDrvGetErrorName",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    # hipify does not know these.
    "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD": "hipMemRangeHandleTypeDmaBufFd",
    "CUmemRangeHandleType": "hipMemRangeHandleType",
    "cuDevicePrimaryCtxRelease_v2": "hipDevicePrimaryCtxRelease",
    "cuIpcOpenMemHandle_v2": "hipIpcOpenMemHandle",
    "cuMemGetHandleForAddressRange": "hipMemGetHandleForAddressRange",
    # Our own names, and the words of our messages.
    "cuda_collectives_abi": "hip_collectives_abi",
    "cuda_driver_abi": "hip_driver_abi",
    "cuMemAlloc": "hipMalloc",
    "cuMemGetAddressRange": "hipMemGetAddressRange",
    "cuMemGetInfo": "hipMemGetInfo",
    "cuMemcpyDtoDAsync": "hipMemcpyDtoDAsync",
    "cuMemcpyDtoH": "hipMemcpyDtoH",
    "cuMemcpyHtoD": "hipMemcpyHtoD",
    "CUDA": "HIP",
    "NCCL": "RCCL",
}


def translate(source: str) -> str:
    source = re.sub(r"^.*# cuda only\n", "", source, flags=re.MULTILINE).replace("# hip only: ", "")
    source = re.sub(r"\w+", lambda word: CORRECTIONS.get(word[0], word[0]), source)
    return RE_PYTORCH_PREPROCESSOR.sub(lambda word: PYTORCH_MAP[word[0]], source)


def generated() -> dict[Path, str]:
    notice = "# Generated from {} by generate_hip.py. Do not edit.\n"
    return {
        FOLDER / source.name.replace("cuda_", "hip_"): notice.format(source.name)
        + translate(source.read_text())
        for source in sorted(FOLDER.glob("cuda_*"))
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
