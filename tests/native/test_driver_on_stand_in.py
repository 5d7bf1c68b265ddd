"""Our side of the driver module, in both flavours, against the stand-in."""

import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from otptorch.native import gpu
from otptorch.native.gpu.errors import FatalGpuError, GpuError, GpuOutOfMemory, TimedOut, Unavailable
from tests.native.support import STAND_IN_GPU


@pytest.fixture
def context(either_stand_in):
    return gpu.driver().device(0).open()


def test_bytes_come_back_on_any_thread(context):
    first, second = context.allocate(8), context.allocate(8)
    first.write(b"abc", 5)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: context.stream().copy(second, first).wait(10)).result()
    assert second.read(4, 4) == b"\0abc"
    assert context.device.pci_id == STAND_IN_GPU


def test_memory_keeps_its_context_and_is_freed_with_its_last_user(either_stand_in):
    memory = gpu.driver().device(0).open().allocate(8)
    gc.collect()
    context = memory.context
    used = context.memory_info()[0]
    copying = context.stream().copy(memory, memory)
    del memory
    assert context.memory_info()[0] == used
    del copying
    assert context.memory_info()[0] > used


def test_an_ipc_handle_opens_the_same_bytes_and_does_not_free_them(context):
    memory = context.allocate(4)
    borrowed = context.open_ipc(memory.ipc_handle())
    borrowed.write(b"ours")
    assert borrowed.nbytes == 4
    del borrowed
    assert memory.read(4) == b"ours"


def test_a_dmabuf_is_whole_pages_on_cuda_and_the_whole_allocation_on_hip(context):
    page = os.sysconf("SC_PAGE_SIZE")
    memory = context.allocate(8 * page)
    address = (memory.data_ptr() // page + 4) * page - 1
    fd, offset = context.export_dmabuf(address, 2)
    with os.fdopen(fd, "rb") as file:
        found = offset, file.seek(0, os.SEEK_END)
    wanted = {"cuda": (page - 1, 2 * page), "hip": (address - memory.data_ptr(), 8 * page)}
    assert found == wanted[gpu.platform()]


def test_a_dmabuf_that_begins_at_an_unknown_place_is_refused(context, either_stand_in):
    memory = context.allocate(8)
    either_stand_in.turn_on("shared block")
    with pytest.raises(Unavailable, match="no dmabuf of its own"):
        context.export_dmabuf(memory.data_ptr(), 8)


def test_misuse_raises(context):
    memory = context.allocate(4)
    for kind, misuse in [
        (ValueError, lambda: memory.write(b"12345")),
        (ValueError, lambda: memory.read(2, 2**64 - 1)),
        (OverflowError, lambda: memory.read(-1)),
        (ValueError, lambda: context.stream().copy(memory, context.allocate(5))),
        (TypeError, lambda: context.stream().copy(memory, None)),
        (ValueError, lambda: context.export_dmabuf(memory.data_ptr(), 0)),
        (ValueError, lambda: context.open_ipc(b"short")),
        (GpuError, lambda: context.open_ipc(bytes(64))),
        (IndexError, lambda: context.device.driver.device(1)),
        (TypeError, lambda: type(memory).__new__(type(memory))),
        (TypeError, lambda: pickle.dumps(memory)),
    ]:
        with pytest.raises(kind):
            misuse()


def test_errors_are_told_apart(context, either_stand_in):
    with pytest.raises(GpuOutOfMemory):
        context.allocate(2 << 30)
    either_stand_in.turn_on("stuck")
    with pytest.raises(TimedOut):
        context.record().wait(0.01)
    either_stand_in.turn_on("illegal address")
    with pytest.raises(FatalGpuError, match="Only a new process") as caught:
        context.memory_info()
    assert caught.value.code == 700
