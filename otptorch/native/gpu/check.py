"""Whether this host's GPUs are fit to train on. Run it in a process of its own: a bad one can hang it."""

import os
import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from otptorch.native import gpu
from otptorch.native.gpu import discovery, polling
from otptorch.native.gpu.errors import GpuError, GpuOutOfMemory, Unavailable

if TYPE_CHECKING:
    from otptorch.native.gpu.cuda_driver import Context, Device, Driver

# The size of the copy that each GPU must get right.
_COPY_BYTES = 4 << 20


@dataclass(frozen=True)
class Demands:
    """What a host's GPUs must show in order to pass."""

    # How many of the visible devices to check. None is all of them.
    devices: int | None = None
    # The share of its memory that must be free: by PCI id, or else `least_free`.
    free_by_device: Mapping[str, float] = field(default_factory=dict)
    least_free: float = 0.0
    # Seconds for a copy, and for the driver to take back the memory of a process that has just died.
    patience: float = 15.0
    # How many devices the host was granted. The driver must see them all.
    granted: int = 0


@dataclass(frozen=True)
class Finding:
    """What the check found on one GPU. `device` is its PCI id, or other words if it could not tell that."""

    device: str
    name: str = ""
    free: int = 0
    total: int = 0
    problem: str = ""


def check_gpus(demands: Demands) -> list[Finding]:
    """One finding for each GPU, or a single one about the driver if that is at fault.

    Raises Unavailable if there is nothing to check with, which says nothing against the devices.
    """
    hidden_by = discovery.hiding_variable()
    if hidden_by:
        raise Unavailable(f"{hidden_by} hides every GPU.")
    driver = gpu.driver()
    try:
        count = driver.device_count()
    except GpuError as error:
        return [Finding("driver", problem=str(error))]
    if not count:
        return [Finding("driver", problem="the driver sees no device")]
    if count < demands.granted:
        return [Finding("driver", problem=f"the driver sees {count} of the {demands.granted} GPUs granted")]
    with ThreadPoolExecutor(count) as pool:  # Making a context takes most of a second.
        return list(pool.map(partial(_examine, driver, demands), range(count)[: demands.devices]))


def _examine(driver: "Driver", demands: Demands, index: int) -> Finding:
    """Check one GPU: that it opens, that enough of its memory is free, and that a copy reads back right."""
    device: Device | None = None
    try:
        device = driver.device(index)
        context = _open(device, demands.patience)
        share = demands.free_by_device.get(device.pci_id, demands.least_free)

        def is_freed() -> bool:
            free, total = context.memory_info()
            return free >= share * total

        has_room = polling.until(is_freed, demands.patience)
        free, total = context.memory_info()
        if has_room:
            problem = _try_copy(context, demands.patience)
        else:
            problem = (
                f"only {free >> 20} of its {total >> 20} MiB are free, and {int(share * total) >> 20} "
                "should be: another process holds the rest"
            )
        return Finding(device.pci_id, device.name, free, total, problem)
    except GpuError as error:
        return Finding(device.pci_id if device else f"number {index}", problem=str(error))


def _open(device: "Device", patience: float) -> "Context":
    """Open a device, waiting for room: a process that has just died may still hold all of its memory."""
    opened: list[Context] = []

    def attempt() -> bool:
        try:
            opened.append(device.open())
        except GpuOutOfMemory:
            return False
        return True

    if polling.until(attempt, patience):
        return opened[0]
    return device.open()  # If there is still no room, this raises the driver's own error.


def _try_copy(context: "Context", timeout: float) -> str:
    """Copy bytes to the device, within it and back, and return the problem if there is one.

    The bytes are new each time, so that what an earlier check left in the memory cannot pass.
    """
    sent = random.Random(os.urandom(8)).randbytes(_COPY_BYTES)
    first, second = context.allocate(len(sent)), context.allocate(len(sent))
    first.write(sent)
    context.record().wait(timeout)
    context.stream().copy(second, first).wait(timeout)
    if second.read(len(sent)) != sent:
        return "a copy through its memory read back wrong"
    return ""
