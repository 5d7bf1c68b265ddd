"""A tensor or any contiguous buffer, as bytes that a NIC or a socket can move. It needs no torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from otptorch.native import gpu, gpu_direct, rdma
from otptorch.native.gpu.errors import FatalGpuError, GpuError

if TYPE_CHECKING:
    from otptorch.native.gpu.cuda_driver import Context
    from otptorch.native.verbs import Device, Region


@cache
def _context(gpu_index: int) -> "Context":
    """That GPU's context. It is kept, since finding the driver takes milliseconds for each tensor."""
    return gpu.driver().device(gpu_index).open()


@cache
def _registrations(gpu_index: int, nic: str) -> list[gpu_direct.Registration]:
    """The ways in which that NIC may register that GPU's memory, best first."""
    return gpu_direct.registrations(gpu.platform() or "cuda", _context(gpu_index).device.pci_id, nic)


def port_for(gpu_index: int | None) -> rdma.Port:
    """The port nearest that GPU. A host's ranks spread over those that are equally near."""
    pci_id = None
    if gpu_index is not None:
        with suppress(GpuError):  # Any port is better than none.
            pci_id = gpu.driver().device(gpu_index).pci_id
    rank = os.environ.get("LOCAL_RANK", "")
    turn = gpu_index or 0
    if rank.isdecimal():
        turn = int(rank)
    return rdma.nearest(pci_id, turn=turn)


def memory_of(data: Any, *, lend: bool = False) -> "Memory":
    """The bytes of a contiguous tensor, array or buffer. Never a copy: what is written there shows in `data`.

    With `lend`, the bytes are in use for longer than the caller waits. A CPU tensor then cannot be resized
    ever after, since that would free them.

    Raises TypeError for anything else, and ValueError if its elements do not lie in order.
    """
    torch: Any = sys.modules.get("torch")
    if isinstance(data, getattr(torch, "Tensor", ())):
        return _of_tensor(torch, data, lend)
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"Expected a tensor, an array or a buffer, not {type(data).__name__}.") from None
    if not view.c_contiguous:
        raise ValueError("This buffer is not contiguous. Pass a contiguous copy.")
    if not view.nbytes:  # Python refuses to cast a view that has a 0 in its shape.
        return Memory(memoryview(bytearray()))
    return Memory(view.cast("B"))


def _of_tensor(torch: Any, tensor: Any, lend: bool) -> "Memory":
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_quantized:
        raise TypeError("Expected a plain tensor with data. For a DTensor, pass its to_local().")
    if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise ValueError("This tensor's elements do not lie in order in memory. Pass a contiguous copy.")
    from otptorch.net.tensors import host_view, raw_bytes

    flat = raw_bytes(tensor)
    if flat.is_cpu:
        return Memory(flat.numpy().data if lend else host_view(flat))
    memory = GpuMemory(flat)
    memory.settle()  # A NIC knows nothing of streams, and kernels may still be using this memory.
    return memory


class Memory:
    """Bytes on the host."""

    gpu: int | None = None

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self.size = len(view)
        self.readonly = view.readonly

    def part(self, offset: int, size: int) -> "Memory":
        """A range of these same bytes."""
        return Memory(self._view[offset : offset + size])

    def register(self, device: "Device", *, remote_read: bool, remote_write: bool = False) -> "Region":
        """Open these very bytes to a NIC, until the region is closed. Raises RdmaError if it cannot."""
        return device.register(self._view, remote_read=remote_read, remote_write=remote_write)

    @contextmanager
    def on_host(self, *, incoming: bool = False) -> Iterator[memoryview]:
        """The bytes to send, or if they are `incoming`, the place to receive them."""
        yield self._view

    @contextmanager
    def pinned(
        self, device: "Device", *, incoming: bool = False, remote_read: bool = False
    ) -> Iterator["Region"]:
        """As `on_host`, but registered with a NIC for the one transfer in the block."""
        with (
            self.on_host(incoming=incoming) as view,
            device.register(view, remote_read=remote_read) as region,
        ):
            yield region


class GpuMemory(Memory):
    """Bytes on an accelerator. They pass through the host where the NIC cannot reach them."""

    def __init__(self, flat: Any) -> None:
        self._flat = flat
        self.size = len(flat)
        self.readonly = False
        self.gpu = flat.device.index if flat.is_cuda else None

    def settle(self) -> None:
        """Wait for the kernels that this thread has queued on the device."""
        sys.modules["torch"].accelerator.current_stream(self._flat.device).synchronize()

    def part(self, offset: int, size: int) -> Memory:
        return GpuMemory(self._flat[offset : offset + size])

    def register(self, device: "Device", *, remote_read: bool, remote_write: bool = False) -> "Region":
        """Try each way that this GPU and NIC allow. Raises RdmaUnavailable if none works."""
        if self.gpu is None:
            raise rdma.RdmaUnavailable(f"A NIC cannot reach memory on {self._flat.device}. Use a CPU tensor.")
        pointer = self._flat.data_ptr()
        register = partial(
            device.register_gpu,
            pointer,
            self.size,
            self._flat,
            remote_read=remote_read,
            remote_write=remote_write,
        )
        try:
            ways = _registrations(self.gpu, device.name)
        except GpuError as error:
            raise rdma.RdmaUnavailable(str(error)) from None
        failures = []
        for way in ways:
            try:
                if way == "peermem":
                    return register()
                fd, offset = _context(self.gpu).export_dmabuf(pointer, self.size)
                try:
                    return register(dmabuf=fd, dmabuf_offset=offset)
                finally:
                    os.close(fd)  # The region holds the dmabuf itself.
            except FatalGpuError:
                raise
            except (GpuError, rdma.RdmaError) as error:
                failures.append(f"By {way}: {error}")
        raise rdma.RdmaUnavailable(f"{device.name} cannot register GPU memory. {' '.join(failures)}")

    @contextmanager
    def on_host(self, *, incoming: bool = False) -> Iterator[memoryview]:
        if not incoming:
            yield self._flat.cpu().numpy().data
            return
        staged = self._flat.new_empty(self.size, device="cpu")
        yield staged.numpy().data
        self._flat.copy_(staged)
        self.settle()

    @contextmanager
    def pinned(
        self, device: "Device", *, incoming: bool = False, remote_read: bool = False
    ) -> Iterator["Region"]:
        """The GPU's own memory if the NIC can register it, and else a copy on the host."""
        direct = None
        with suppress(rdma.RdmaError):
            # A flush reads incoming bytes back, as a peer would.
            direct = self.register(device, remote_read=remote_read or incoming)
        with direct or super().pinned(device, incoming=incoming, remote_read=remote_read) as region:
            yield region
