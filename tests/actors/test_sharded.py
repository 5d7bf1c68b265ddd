import asyncio

import pytest
import torch
import trio

import otptorch as otp
from tests.actors.support import kill, puppets
from tests.support import PATIENCE

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("no_leftovers")]


def count_ranks(actor):
    total = torch.ones(1)
    torch.distributed.all_reduce(total, group=actor.device_mesh["y"].get_group())
    names = actor.device_mesh.mesh_dim_names
    assert dict(zip(names, actor.device_mesh.get_coordinate(), strict=True)) == actor.coordinates
    return total.item()


def count_held(_actor):
    from otptorch.actors.serving import spmd

    return len(spmd._held)


async def check_shards(mesh):
    whole = torch.arange(15.0).reshape(5, 3)
    for axes in ({}, {"x": 0}, {"x": 0, "y": -1}, {"x": 1, "y": 1}):  # Uneven, and in the last one empty.
        sharded = await otp.shard(mesh, whole, **axes)
        assert sharded.shape == (5, 3) and torch.equal(await sharded.fetch(), whole)
        assert torch.equal(await (await sharded.apply(lambda a, b: a + b, b=sharded)).fetch(), 2 * whole)
    sharded = await otp.shard(mesh, whole, x=0, y=1)
    assert torch.equal(await sharded.fetch(x=1, y=0), whole[3:, :2])
    assert torch.equal(await trio.to_thread.run_sync(asyncio.run, sharded.fetch()), whole)
    total = await sharded.apply(torch.sum)
    assert (await total.fetch(x=0, y=1)).item() == whole[:3, 2:].sum()
    assert (await (await total.reduce("x")).fetch(x=0, y=1)).item() == whole[:, 2:].sum()
    assert (await (await total.reduce()).fetch(x=0, y=1)).item() == whole.sum()
    sizes = await mesh.do.call(lambda _, dtensor: dtensor.to_local().numel(), sharded)
    assert list(sizes.values()) == [6, 3, 4, 2]


async def check_lifetimes(mesh):
    for _ in range(5):
        kept = await otp.shard(mesh, torch.ones(4), x=0)
    assert max((await mesh.do.call(count_held)).values()) == 2  # The last, and the one that it replaced.
    with pytest.raises(otp.ActorError, match="returned int"):
        await kept.apply(len)
    assert max((await mesh.do.call(count_held)).values()) == 1  # A function may fail for lack of that memory.
    await kept.free()
    with pytest.raises(otp.ActorError, match="was freed"):
        await kept.fetch()


async def check_mistakes(mesh, plain):
    ones = torch.ones(4)
    sharded = await otp.shard(mesh, ones, x=0)
    mistakes = [
        (lambda: otp.shard(plain, ones, p=0), ValueError, "distributed='cpu'"),
        (lambda: plain.do.call(lambda actor: actor.device_mesh), otp.ActorError, "distributed='cpu'"),
        (lambda: otp.shard(mesh.slice(x=0), ones), ValueError, "whole mesh"),
        (lambda: otp.shard(mesh, ones, z=0), ValueError, "no dimension 'z'"),
        (lambda: otp.shard(mesh, ones, x=1), IndexError, "not an axis"),
        (lambda: otp.shard(ones, mesh), TypeError, "handle and then a tensor"),
        (lambda: sharded.fetch(x=0), ValueError, "each of x, y"),
        (lambda: sharded.reduce("z"), ValueError, "no dimension 'z'"),
        (lambda: sharded.apply(len), otp.ActorError, "returned int"),
        (lambda: sharded.apply(lambda _: 1 / 0), otp.ActorError, "ZeroDivisionError"),
    ]
    for mistake, kind, words in mistakes:
        with pytest.raises(kind, match=words):
            await mistake()
    assert torch.equal(await sharded.fetch(), ones) and mesh.attempt == 1


async def check_restarts(mesh):
    old = await otp.shard(mesh, torch.ones(4), x=0)
    await kill(mesh.pids()[1, 0])
    assert set((await mesh.do.call(count_ranks)).values()) == {2} and mesh.attempt == 2
    with pytest.raises(otp.ActorError, match="lost when its mesh restarted"):
        await old.fetch()


async def check_that_a_mesh_out_of_step_restarts(mesh):
    def lopsided(dtensor):
        from otptorch.actors.serving import spmd

        spmd._AGREEMENT_SECONDS = 0.2
        assert torch.distributed.get_rank() != 3, "only here"
        return dtensor.full_tensor()

    sharded = await otp.shard(mesh, torch.ones(4), x=0, y=0)
    with mesh.monitor() as exits, trio.fail_after(PATIENCE):
        with pytest.raises((otp.ActorDied, otp.ActorError)):
            await sharded.apply(lopsided)
        assert "only here" in str(await exits.receive())
        assert set((await mesh.do.call(count_ranks)).values()) == {2}


async def test_sharded_tensors():
    """One tree for all the checks, because its warm parent takes seconds to import torch."""
    meshes = [puppets({"x": 2, "y": 2}, distributed="cpu", shutdown=2), puppets(name="plain")]
    async with otp.open_tree(otp.Supervisor("root", meshes)) as tree:
        mesh = tree["root/m"]
        assert set((await mesh.do.call(count_ranks)).values()) == {2}
        await check_shards(mesh)
        await check_lifetimes(mesh)
        await check_mistakes(mesh, tree["root/plain"])
        await check_restarts(mesh)
        await check_that_a_mesh_out_of_step_restarts(mesh)
