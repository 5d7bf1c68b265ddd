"""asyncio in callers and in endpoints."""

import asyncio
import sys
import threading
from concurrent.futures import Future

import anyio
import pytest
import sniffio
import trio

import otptorch as otp
from otptorch.actors.aio.runner import CoroutineRunner, library_of
from tests.actors.support import AsyncPuppet, Gate, Puppet, die, puppets
from tests.support import PATIENCE, wait_for


async def run_as_endpoint(function, library="asyncio"):
    runner = CoroutineRunner(library)
    with trio.fail_after(PATIENCE):
        async with runner.serving():
            return await runner.run(function())


async def test_sockets_threads_subprocesses_and_task_groups_work():
    async def shout(reader, writer):
        writer.write((await reader.readline()).upper())
        writer.close()

    async def endpoint():
        async with await asyncio.start_server(shout, "127.0.0.1") as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"quiet\n")
            line = await reader.read()
            writer.close()
        async with asyncio.TaskGroup() as group:
            total = group.create_task(asyncio.to_thread(sum, [1, 2]))
            await trio.sleep(0.001)
        process = await asyncio.create_subprocess_exec(sys.executable, "-S", "-c", "raise SystemExit(4)")
        return line, total.result(), await process.wait()

    assert await run_as_endpoint(endpoint) == (b"QUIET\n", 3, 4)


WAITS = {
    "asyncio": lambda: asyncio.Event().wait(),
    "trio": trio.sleep_forever,
    "anyio": anyio.sleep_forever,
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_each_librarys_deadline_ends_each_wait_and_no_later_one(wait, library):
    async def endpoint():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await wait()
        with pytest.raises(trio.TooSlowError), trio.fail_after(0.001):
            await wait()
        with pytest.raises(TimeoutError), anyio.fail_after(0.001):
            await wait()
        await asyncio.sleep(0)
        await trio.sleep(0.001)
        return sniffio.current_async_library()

    assert await run_as_endpoint(endpoint, library) == library


async def test_a_failed_task_cancels_its_groups_body_and_a_cancelled_wait_cancels_its_task():
    async def fail():
        raise KeyError

    async def endpoint():
        with pytest.raises(ExceptionGroup) as caught:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail())
                await trio.sleep_forever()
        task = asyncio.create_task(asyncio.Event().wait())
        with trio.move_on_after(0.001):
            await task
        await asyncio.wait([task])
        return caught.group_contains(KeyError), task.cancelled()

    assert await run_as_endpoint(endpoint) == (True, True)


async def test_busy_tasks_starve_nobody_and_leftovers_are_unwound():
    unwound = []

    async def spin():
        try:
            while True:
                await asyncio.sleep(0)
        finally:
            unwound.append("task")

    async def numbers(closed):
        try:
            yield 1
        finally:
            await asyncio.sleep(0.001)
            closed.set()

    async def endpoint():
        task = asyncio.create_task(spin())
        closed = asyncio.Event()
        async for _ in numbers(closed):
            break
        await closed.wait()
        await trio.sleep(0.002)
        return task

    assert (await run_as_endpoint(endpoint)).cancelled() and unwound == ["task"]


def test_an_actor_is_taken_for_trios_only_if_its_code_has_that():
    def actor_in(module):
        exec("async def work(self): ...", module)
        return type("Worker", (otp.Actor,), {"work": module["work"]})

    assert library_of(actor_in({"asyncio": asyncio})) == "asyncio"
    assert library_of(actor_in({"trio": trio})) == library_of(actor_in({"nap": trio.sleep})) == "trio"


async def check_every_verb(mesh):
    pids = await mesh.pid.call()
    assert {pid async for pid in mesh.pid.stream()} == set(pids.values())
    assert await mesh.pid.choose() in pids.values()
    with pytest.raises(ZeroDivisionError):
        await mesh.do.call(lambda _: 1 / 0)
    buffer = await mesh.slice(p=0).do.call_one(lambda _: otp.RdmaBuffer(bytearray(b"lent")))
    await buffer.write_from(b"s")
    target = bytearray(4)
    await buffer.read_into(target)
    await buffer.drop()
    assert target == b"sent"


async def check_order_across_a_restart_and_a_full_mailbox(one):
    with pytest.raises(otp.ActorDied):
        await one.do.call_one(die)
    verbs = [one.note.call_one, one.note.broadcast]
    await asyncio.gather(*(verbs[number % 2](number) for number in range(100)))
    assert await one.noted.call_one() == list(range(100))


async def check_that_a_cancelled_call_is_dropped(one, gate):
    await one.do.broadcast(gate.hold)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(one.note.call_one("too late"), 0.02)
    await one.note.broadcast("in time")
    gate.open()
    assert (await one.noted.call_one())[100:] == ["in time"]


async def check_calls_from_endpoints(mesh):
    async def both_ways(actor):
        peer = actor.mesh.slice(p=1)
        return await peer.echo.call_one(0), *await asyncio.gather(*map(peer.echo.call_one, [1, 2]))

    async def await_a_cancelled_task(_actor):
        task = asyncio.create_task(asyncio.sleep(PATIENCE))
        task.cancel()
        await task

    def own_loop(actor):
        return asyncio.run(actor.mesh.slice(p=1).echo.call_one("nested"))

    one = mesh.slice(p=0)
    assert await one.do_async.call_one(both_ways) == (0, 1, 2)
    assert await one.do.call_one(own_loop) == "nested"
    with pytest.raises(otp.ActorError, match="CancelledError"):
        await one.do_async.call_one(await_a_cancelled_task)


def test_an_asyncio_program_calls_actors(tmp_path, no_leftovers):
    async def main(mesh):
        await check_every_verb(mesh)
        await check_order_across_a_restart_and_a_full_mailbox(mesh.slice(p=0))
        await check_that_a_cancelled_call_is_dropped(mesh.slice(p=0), Gate(tmp_path))
        await check_calls_from_endpoints(mesh)

    with otp.start_tree(otp.Supervisor("root", [puppets(2, AsyncPuppet, mailbox=3)])) as tree:
        asyncio.run(asyncio.wait_for(main(tree["root/m"]), PATIENCE))


def test_a_constructors_task_runs_between_messages_and_a_stop_cancels_as_asyncio_does(tmp_path, no_leftovers):
    class Ticker(otp.Actor):
        def __init__(self):
            self.task = asyncio.create_task(self.start())

        async def start(self):
            await self.mesh.slice(p=self.rank).mark.call_one(f"started {self.rank}")

        @otp.endpoint
        def mark(self, name):
            (tmp_path / name).touch()

        @otp.endpoint
        async def linger(self):
            try:
                self.mark(f"lingering in {sniffio.current_async_library()}")
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                await asyncio.sleep(0.001)
                self.mark("cancelled")
                raise

        async def __cleanup__(self):
            await asyncio.to_thread(self.mark, "cleaned")

    mesh = otp.Mesh("m", Ticker, shape={"p": 2}, strategy="one_for_all", shutdown=PATIENCE)
    with otp.start_tree(otp.Supervisor("root", [mesh])) as tree:
        wait_for((tmp_path / "started 0").exists)
        tree["root/m"].slice(p=0).linger.blocking().broadcast()
        wait_for((tmp_path / "lingering in asyncio").exists)
        tree["root/m"].slice(p=1).mark.blocking().broadcast("no/such/folder")
        wait_for(lambda: tree["root/m"].attempt == 2)
        assert (tmp_path / "cancelled").exists() and (tmp_path / "cleaned").exists()


def promise(actor):
    actor.notes.append(Future())
    return actor.notes[-1]


def settle(actor, method, *args):
    threading.Thread(target=getattr(actor.notes.pop(0), method), args=args).start()


@pytest.mark.parametrize("cls", [Puppet, AsyncPuppet])
def test_an_endpoint_that_returns_a_future_answers_later(cls, no_leftovers):
    async def main(tree, mesh):
        answers = await asyncio.gather(
            *(mesh.do.call_one(promise) for _ in range(3)),
            mesh.do.call_one(lambda actor: actor.notes.reverse()),
            mesh.do.call_one(settle, "set_result", 3),
            mesh.do.call_one(settle, "set_exception", KeyError(2)),
            mesh.do.call_one(settle, "cancel"),
            return_exceptions=True,
        )
        assert (answers[0].type, answers[1].args, answers[2]) == ("CancelledError", (2,), 3)

        for _ in range(6):  # More than the mailbox holds: each must give its place back.
            task = asyncio.create_task(mesh.do.call_one(promise))
            await asyncio.sleep(0)
            await mesh.pid.call_one()
            task.cancel()
        await mesh.do.call_one(lambda actor: actor.notes.clear())

        await mesh.do.broadcast(promise)
        await mesh.do.broadcast(settle, "set_exception", KeyError("nobody waits"))
        await asyncio.to_thread(wait_for, lambda: mesh.attempt == 2)

        last = asyncio.create_task(mesh.do.call_one(promise))
        await asyncio.sleep(0)
        await mesh.do.call_one(lambda a: threading.Timer(0.1, settle, [a, "set_result", "kept"]).start())
        await asyncio.to_thread(tree.close)
        assert await last == "kept"

    with otp.start_tree(otp.Supervisor("root", [puppets(1, cls, mailbox=4, shutdown=PATIENCE)])) as tree:
        asyncio.run(asyncio.wait_for(main(tree, tree["root/m"]), PATIENCE))
