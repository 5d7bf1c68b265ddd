"""Notes what the host has, before anything is installed. It runs on the host's own Python."""

import platform

import Cython
import numpy
import torch

from gpu_kit.report import note

if __name__ == "__main__":
    note(f"Python {platform.python_version()}")
    note(f"torch {torch.__version__}")
    note(f"NumPy {numpy.__version__}")
    note(f"Cython {Cython.__version__}")
    note(platform.platform())
    note(f"GPUs: {torch.cuda.device_count()}")
    if torch.cuda.device_count():
        # NVML may count a device that CUDA cannot use. Then these calls raise, and say why.
        properties = torch.cuda.get_device_properties(0)
        note(f"{properties.name} with {properties.total_memory >> 20} MiB")
        note(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
