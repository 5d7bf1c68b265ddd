"""This host's RDMA ports, and which one to use. Needs neither torch nor the compiled module to import."""

import os
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib import import_module
from ipaddress import IPv6Address
from pathlib import Path
from typing import TYPE_CHECKING

from otptorch.native import rdma_settings
from otptorch.native.rdma_errors import RdmaError, RdmaUnavailable

if TYPE_CHECKING:
    from otptorch.native.verbs import Device

__all__ = ["Gid", "Port", "RdmaError", "RdmaUnavailable", "describe", "nearest", "open_device", "ports"]

SYSFS = Path("/sys")
_MODULE = "otptorch.native.verbs"
# A root complex or a device, as sysfs names their folders.
_PCI_NAME = re.compile(r"pci\w+:\w\w|\w+:\w\w:\w\w\.\d")
_NO_DEVICE = (
    "This host has no RDMA device, so heals and RDMA buffers use TCP. If it has a NIC for InfiniBand or "
    "RoCE, load its driver and ib_uverbs, install ibverbs-providers, and give a container /dev/infiniband."
)


class Distance(IntEnum):
    """How far traffic between two PCI devices has to go."""

    SAME_SWITCH = 1
    SAME_NUMA_NODE = 2
    SAME_HOST = 3


@dataclass(frozen=True)
class Gid:
    """One of a port's addresses on the fabric."""

    index: int
    address: IPv6Address
    roce_version: int  # 0 on InfiniBand.

    def __str__(self) -> str:
        return f"GID {self.index} ({self.address.ipv4_mapped or self.address})"


@dataclass(frozen=True)
class Port:
    """One port of an RDMA device, as it was when `ports` looked."""

    device: str
    number: int
    state: str
    link: str  # "InfiniBand", "RoCE", or "other", such as iWARP, whose connections are made differently.
    lid: int
    mtu: int
    largest_message: int
    gids: tuple[Gid, ...]

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def gid(self) -> Gid | None:
        """The one to send from. RoCE v2 with a routable address is what reaches other racks."""
        index = rdma_settings.gid_index(is_roce=self.link == "RoCE")
        if index is not None:
            return next((gid for gid in self.gids if gid.index == index), None)

        def merit(gid: Gid) -> tuple[int, bool, bool]:
            ipv4 = gid.address.ipv4_mapped
            return gid.roce_version, not (ipv4 or gid.address).is_link_local, ipv4 is not None

        return max(self.gids, key=merit, default=None)

    @property
    def problem(self) -> str | None:
        """Why this port cannot be used, as words that follow its name, or None if it can."""
        left_out = rdma_settings.why_left_out(self.device, self.number)
        if left_out:
            return left_out
        if self.link == "other":
            return "is neither InfiniBand nor RoCE"
        if self.state != "active":
            return f"is {self.state}: check its cable, and its interface or subnet manager"
        if self.gid is None:
            return (
                "has no usable GID: give its interface an address, "
                "or correct OTPTORCH_RDMA_GID_INDEX or NCCL_IB_GID_INDEX"
            )
        return None


def _load() -> None:
    """Import the compiled module. Raises RdmaUnavailable, with the cure, if it cannot be."""
    try:
        import_module(_MODULE)
    except ModuleNotFoundError:
        raise RdmaUnavailable(
            "otptorch was built without verbs, for lack of <infiniband/verbs.h> from rdma-core 34 or later, "
            "so heals and RDMA buffers use TCP. For RDMA, install libibverbs-dev (or rdma-core-devel), then "
            "reinstall otptorch with pip's --no-cache-dir."
        ) from None
    except ImportError as error:
        raise RdmaUnavailable(
            f"libibverbs cannot be loaded ({error}). Install libibverbs1 and ibverbs-providers (or "
            "rdma-core), version 34 or later."
        ) from None


@cache
def open_device(name: str) -> "Device":
    """Open a device once for the whole process: a region only works with queue pairs of the same Device."""
    _load()
    from otptorch.native.verbs import Device

    is_relaxed = rdma_settings.number("NCCL_IB_PCI_RELAXED_ORDERING", 255) != 0
    return Device(name, relaxed_ordering=is_relaxed)


def _ports_of(device: "Device") -> list[Port]:
    found = []
    for number in range(1, device.port_count + 1):
        state, is_ethernet, lid, mtu, largest = device.port(number)
        link = "InfiniBand"
        if is_ethernet:
            link = "RoCE"
            lid = 0  # Only InfiniBand routes by it.
        if not device.has_ib_transport:
            link = "other"
        gids = tuple(Gid(index, IPv6Address(raw), roce) for index, raw, roce in device.gids(number))
        found.append(Port(device.name, number, state, link, lid, mtu, largest, gids))
    return found


def _survey() -> tuple[list[Port], list[str]]:
    """All ports, and a sentence about each device that cannot be opened."""
    _load()
    from otptorch.native.verbs import device_names

    found = []
    failures = []
    for name in sorted(device_names()):
        try:
            found += _ports_of(open_device(name))
        except RdmaError as error:  # A container often sees every device, and may open only its own.
            failures.append(f"{name} cannot be opened: {error}")
    return found, failures


def ports() -> list[Port]:
    """Every port of every device that can be opened, as it is now."""
    return _survey()[0]


def is_wanted() -> bool:
    """Whether RDMA is worth a try. This is all that a host without a device pays: no library is loaded."""
    has_device = any((SYSFS / "class/infiniband_verbs").glob("uverbs*"))
    return has_device and rdma_settings.why_off() is None


def _usable(found: list[Port], failures: list[str]) -> list[Port]:
    """The ports that have no problem. Raises RdmaUnavailable, with every problem, if there is none."""
    usable = [port for port in found if not port.problem]
    if usable:
        return usable
    problems = [*(f"{port} {port.problem}." for port in found), *failures]
    if not problems:
        raise RdmaUnavailable(_NO_DEVICE)
    raise RdmaUnavailable(f"No RDMA port is usable. {' '.join(problems)}")


def _closeness(device: str, pci_id: str) -> tuple[int, bool]:
    """How many levels of the PCI tree the two share, and whether they are on one NUMA node."""
    nic = (SYSFS / "class/infiniband" / device / "device").resolve()
    # CUDA may write the domain with eight digits, and sysfs writes at least four.
    gpu = (SYSFS / "bus/pci/devices" / re.sub(r"^0+(?=\w{4}:)", "", pci_id.lower())).resolve()
    try:
        same_node = (nic / "numa_node").read_text() == (gpu / "numa_node").read_text()
    except OSError:  # A software device is on no bus.
        return 0, False
    shared = Path(os.path.commonpath([nic, gpu])).parts
    return sum(bool(_PCI_NAME.fullmatch(part)) for part in shared), same_node


def distance(device: str, pci_id: str) -> Distance:
    """From an RDMA device to the GPU with this PCI id. What sysfs does not know counts as far."""
    shared, same_node = _closeness(device, pci_id)
    if shared >= 3:  # The root complex, one of its ports, and the upstream port of a switch.
        return Distance.SAME_SWITCH
    if same_node:
        return Distance.SAME_NUMA_NODE
    return Distance.SAME_HOST


def nearest(pci_id: str | None = None, *, turn: int = 0) -> Port:
    """The usable port nearest the GPU with this PCI id. Raises RdmaUnavailable if none is usable.

    If several are equally near, callers that give different numbers as `turn` are spread over them.
    """
    usable = _usable(*_survey())
    if pci_id:
        closeness = {port: _closeness(port.device, pci_id) for port in usable}
        usable = [port for port in usable if closeness[port] == max(closeness.values())]
    return usable[turn % len(usable)]


def _library_version() -> str:
    """The release of libibverbs. It has no call for that, but its file is libibverbs.so.1.ABI.RELEASE."""
    name = re.search(r"libibverbs\.so\.1\.\d+\.([\d.]+)", Path("/proc/self/maps").read_text(errors="replace"))
    return f"libibverbs of rdma-core {name[1]}" if name else "libibverbs"


def describe() -> str:
    """The library and each port, on one line. Raises RdmaUnavailable, with the cure, if none is usable."""
    why_off = rdma_settings.why_off()
    if why_off:
        raise RdmaUnavailable(why_off)
    rdma_settings.path_settings()  # A malformed setting would otherwise show only at the first heal.
    try:
        found, failures = _survey()
    except RdmaUnavailable:
        raise
    except RdmaError as error:
        raise RdmaUnavailable(str(error)) from None
    try:
        _usable(found, failures)
    except RdmaUnavailable as error:
        raise RdmaUnavailable(f"Found {_library_version()}. {error}") from None
    lines = []
    for port in found:
        state = port.problem or f"is active: {port.link}, MTU {port.mtu}, {port.gid}"
        lines.append(f"{port} {state}")
    return "; ".join([_library_version(), *lines, *failures])


# A fork may not use its parent's devices, so it opens its own.
os.register_at_fork(after_in_child=open_device.cache_clear)
