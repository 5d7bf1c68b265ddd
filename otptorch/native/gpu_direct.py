"""Whether a NIC may reach a GPU's memory directly, and how. These are NCCL's and RCCL's rules.

Where it may not, the bytes are staged in host memory, which is slower and always right.
"""

import gzip
import os
from functools import cache
from pathlib import Path
from typing import Literal

from otptorch.native import nccl_settings, rdma, rdma_settings
from otptorch.native.gpu.discovery import Platform

Registration = Literal["dmabuf", "peermem"]

KERNEL_CONFIGS = (Path("/proc/config.gz"), Path(f"/boot/config-{os.uname().release}"))
_AMD_DMABUF_NEEDS = {"CONFIG_DMABUF_MOVE_NOTIFY=y", "CONFIG_PCI_P2PDMA=y"}

# The farthest NIC that each value of NCCL_NET_GDR_LEVEL allows. The digits are NCCL's older spelling.
_LEVELS: dict[str, rdma.Distance | None] = {
    **dict.fromkeys(["LOC", "NVL", "NVB", "C2C", "0"], None),
    **dict.fromkeys(["PIX", "PXB", "P2C", "PXN", "1", "2"], rdma.Distance.SAME_SWITCH),
    **dict.fromkeys(["PHB", "3"], rdma.Distance.SAME_NUMA_NODE),
    **dict.fromkeys(["SYS", "4", "5"], rdma.Distance.SAME_HOST),
}


def registrations(platform: Platform, pci_id: str, nic: str) -> list[Registration]:
    """The ways to register that GPU's memory with the device `nic`, best first.

    Raises rdma.RdmaUnavailable if the two are too far apart: traffic between PCI devices that has to cross
    the processor is slow on many hosts, and broken on some.
    """
    level = nccl_settings.lookup("NCCL_NET_GDR_LEVEL") or "PXB"
    farthest = _LEVELS.get(level, rdma.Distance.SAME_SWITCH)  # NCCL ignores an unknown level, too.
    if farthest is None or rdma.distance(nic, pci_id) > farthest:
        raise rdma.RdmaUnavailable(
            f"{nic} is farther from GPU {pci_id} than NCCL_NET_GDR_LEVEL={level} allows. "
            "If direct access works on this host, set that to SYS."
        )
    if platform == "cuda":
        if rdma_settings.number_or("NCCL_DMABUF_ENABLE", 255, 1):
            return ["dmabuf", "peermem"]
        return ["peermem"]
    # When AMD's driver cannot pin a dmabuf in place, it moves the memory to the host and reports success.
    # Live weights would stay there, and every later step would be slow.
    is_asked_for = rdma_settings.number_or("NCCL_DMABUF_ENABLE", 255, 0)
    if is_asked_for and _kernel_options(KERNEL_CONFIGS) >= _AMD_DMABUF_NEEDS:
        return ["peermem", "dmabuf"]
    return ["peermem"]


@cache
def _kernel_options(configs: tuple[Path, ...]) -> frozenset[str]:
    """The lines of the running kernel's configuration. A container often cannot see it, and gets none."""
    for path in configs:
        try:
            data = path.read_bytes()
        except OSError:
            continue
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        return frozenset(data.decode(errors="replace").splitlines())
    return frozenset()
