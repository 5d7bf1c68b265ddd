from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import otptorch as otp
from tests.actors.support import Gate, puppets

pytestmark = pytest.mark.usefixtures("no_leftovers")

QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - set(QUANTIZED)
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def segments(pid="self"):
    """The inodes of the shared memory that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "otptorch-message" in line}


async def check_every_dtype_and_view(one):
    views = [
        lambda t: t,
        lambda t: t.T,
        lambda t: t[1::3, ::2],
        lambda t: t[:1, 2],
        lambda t: t[2, 3],
        lambda t: t[:0],
        lambda t: t[:1].expand(5, -1),
    ]
    for dtype in DTYPES:
        for rows in (8, 3000):
            size = (rows, 64 * dtype.itemsize)
            raw = torch.randint(2 if dtype == torch.bool else 64, size, dtype=torch.uint8)
            sent = [view(raw.view(dtype)) for view in views]
            for ours, theirs in zip(sent, await one.echo.call_one(sent), strict=True):
                bits = INTEGERS[dtype.itemsize]
                assert theirs.dtype == dtype and torch.equal(ours.view(bits), theirs.view(bits)), dtype


async def check_other_kinds(one):
    complex_ = torch.randn(4, dtype=torch.cfloat)
    kinds = [
        complex_.conj(),
        complex_.conj().imag,
        torch.eye(3).to_sparse(),
        torch.ones(2, requires_grad=True) * 2,
    ]
    for ours, theirs in zip(kinds, await one.echo.call_one(kinds), strict=True):
        assert torch.equal(ours.to_dense(), theirs.to_dense()) and ours.requires_grad == theirs.requires_grad
    model = torch.nn.Linear(300, 300)
    copy, weight = await one.echo.call_one((model, model.weight))
    copy(torch.ones(300)).sum().backward()
    assert type(weight) is torch.nn.Parameter and weight is copy.weight and weight.grad is not None
    for array in (np.arange(5), np.arange(90_000.0).reshape(300, 300).T, np.arange(90_000)[::2]):
        theirs = await one.echo.call_one(array)
        assert np.array_equal(array, theirs) and theirs.flags.writeable
    with pytest.raises(ValueError, match="message_limit"):
        await one.echo.call_one(torch.ones(1).expand(1 << 40))


async def check_that_each_side_has_its_own_copy(mesh, gate):
    await mesh.do.broadcast(gate.hold)
    tensor = torch.zeros(1 << 18)
    for _ in range(12):
        await mesh.note.broadcast(tensor)
        tensor += 1
    gate.open()
    await mesh.slice(p=0).do.call_one(lambda actor: [note.add_(100) for note in actor.notes] and None)
    for _ in range(3):  # These must not reuse the memory that the actors still hold.
        await mesh.echo.call(tensor)
    first, second = (await mesh.noted.call()).values()
    await mesh.do.call(lambda actor: [note.zero_() for note in actor.notes] and actor.notes.clear())
    assert [note.unique().item() for note in first] == list(range(100, 112))
    assert [note.unique().item() for note in second] == list(range(12))
    assert tensor.unique().item() == 12


async def check_that_kept_tensors_do_not_use_up_descriptors(one):
    for number in range(300):
        await one.note.broadcast(torch.full((1 << 16,), number))
    firsts = await one.do.call_one(lambda actor: [note[0].item() for note in actor.notes])
    assert firsts == list(range(300)) and psutil.Process(await one.pid.call_one()).num_fds() < 200
    await one.do.call_one(lambda actor: actor.notes.clear())


async def check_how_they_travel(one, shared):
    def mapped_at(_actor, tensor):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end and "otptorch-message" in line:
                return line.split()[4]
        return None

    used = {await one.do.call_one(mapped_at, torch.ones(5 << 20)) for _ in range(5)}
    assert len(used) == 1 and (used <= segments() if shared else used == {None})


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.long
async def test_tensors_in_shared_memory_and_on_a_socket(tmp_path):
    """One tree for all the checks, because its warm parent takes seconds to import torch."""
    meshes = [puppets(2, name=name, transport=name, preload=["torch"]) for name in ("unix", "tcp")]
    async with otp.open_tree(otp.Supervisor("root", meshes, max_restarts=0)) as tree:
        for mesh in tree["root"].children():
            one = mesh.slice(p=0)
            await check_every_dtype_and_view(one)
            await check_other_kinds(one)
            await check_that_each_side_has_its_own_copy(mesh, Gate(tmp_path, mesh.name))
            await check_that_kept_tensors_do_not_use_up_descriptors(one)
            await check_how_they_travel(one, shared=mesh.name == "unix")
    assert not segments()
