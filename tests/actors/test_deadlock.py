"""Actors that wait for each other. The scenarios share a tree, so that their seconds overlap."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio

import otptorch as otp
from otptorch.actors.deadlock.detector import DeadlockDetector
from otptorch.actors.deadlock.graph import find_cycles, find_stalls, involved_in
from otptorch.actors.deadlock.messages import Blocker, WaitReport
from tests.actors.support import AsyncPuppet, Gate, die, freeze, kill, puppets
from tests.support import PATIENCE, until


def stalls_of(**waits):
    """`a="bc"` means that a waits for both b and c, and `a="b|c"` for either."""

    def report(text):
        blockers = tuple(Blocker(name, "mesh", 0) for name in text.replace("|", ""))
        return WaitReport(0, "", "", True, 0.0, blockers, "|" not in text)

    return find_stalls({actor: [report(text)] for actor, text in waits.items()}, lambda each: [each.path])


@pytest.mark.parametrize(
    ("waits", "cycles"),
    [
        ({"a": "b", "b": "c"}, []),
        ({"a": "bc", "b": "d", "c": "d"}, []),
        ({"a": "a"}, ["a"]),
        ({"z": "a", "a": "xb", "b": "c", "c": "a"}, ["abc"]),
        ({"a": "b", "b": "a", "c": "d", "d": "c"}, ["ab", "cd"]),
        ({"a": "b|c", "b": "a"}, []),
        ({"a": "b|c", "b": "a", "c": "d"}, []),
        ({"a": "b|c", "b": "a", "c": "a"}, ["ab"]),
    ],
)
def test_cycles_are_found_and_nothing_else(waits, cycles):
    assert ["".join(cycle) for cycle in find_cycles(stalls_of(**waits))] == cycles


def test_a_wait_for_any_actor_involves_them_all():
    assert involved_in("ab", stalls_of(a="b|c", b="a", c="a", z="a")).keys() == set("abc")


def pass_round(actor, ranks):
    if ranks:
        actor.mesh.slice(p=ranks[0]).do.blocking().call_one(pass_round, ranks[1:])


async def a_ring_of_calls(start):
    mesh = await start(3)
    with pytest.raises(otp.Deadlock, match="raised ActorError") as caught:
        await mesh.slice(p=0).do.call_one(pass_round, [1, 2, 0])
    assert caught.value.actors == tuple(f"{mesh.path}/{rank}" for rank in (2, 0, 1))
    assert f"{mesh.path}/2, in do(), waits for {mesh.path}/0;" in caught.value.traceback
    assert await mesh.pid.call() == mesh.pids() and mesh.attempt == 1


async def a_stream_and_a_task_of_asyncio(start):
    async def call_back(actor):
        await asyncio.gather(actor.mesh.slice(p=0).pid.call_one())

    async def stream(actor):
        return [each async for each in actor.mesh.slice(p=slice(1, 3)).do_async.stream(call_back)]

    mesh = await start(3, AsyncPuppet)
    with pytest.raises(otp.Deadlock):
        await mesh.slice(p=0).do_async.call_one(stream)


async def full_mailboxes(start):
    def flood(actor):
        for number in range(5):
            actor.mesh.slice(p=1).note.blocking().broadcast(number)

    def provoke(actor):
        first = actor.mesh.slice(p=0)
        first.do.blocking().broadcast(flood)
        first.pid.blocking().call_one()

    mesh = await start(2, mailbox=1)
    with pytest.raises(otp.Deadlock):
        await mesh.slice(p=1).do.call_one(provoke)
    await mesh.slice(p=0).pid.call_one()
    assert await mesh.slice(p=1).noted.call_one() == list(range(5))


async def a_replacements_constructor_calls_back(start):
    def drive(_actor, worker):
        with suppress(otp.ActorDied):
            worker.do.blocking().call_one(die)
        worker.pid.blocking().call_one()

    planner = await start(1, name="planner")
    worker = await start(1, kwargs={"on_start": lambda _: planner.pid.blocking().call_one()})
    with pytest.raises(
        otp.Deadlock, match=f"{worker.path}/0, in its constructor, waits for {planner.path}/0"
    ):
        await planner.do.call_one(drive, worker)
    assert await worker.echo.call_one(1) == 1 and worker.attempt == 2


async def a_constructor_calls_an_actor_that_restarts_after_it(start, folder):
    gate = Gate(folder, "restart")
    armed = folder / "armed"

    def recover(actor):
        if actor.rank == 0 and armed.exists():
            gate.hold()
            try:
                actor.mesh.slice(p=1).pid.blocking().call_one()
            except otp.Deadlock as error:
                actor.notes.append(error.actors)

    mesh = await start(2, kwargs={"on_start": recover})
    pids = mesh.pids()
    armed.touch()
    await kill(pids[0])
    await gate.reached()
    await kill(pids[1])
    gate.open()
    assert (await mesh.noted.call())[0] == [(f"{mesh.path}/0", f"{mesh.path}/1")]


async def constructors_call_each_other(start):
    def greet(actor):
        actor.mesh.slice(p=1 - actor.rank).pid.blocking().call_one()

    with pytest.raises(otp.StartFailed, match="deadlock"):
        await start(2, strategy="one_for_all", kwargs={"on_start": greet})


async def a_thread_or_a_deferred_answer_holds_no_actor_up(start, done):
    def wait_for_second(actor):
        return actor.mesh.slice(p=1).do.blocking().call_one(in_a_thread)

    def in_a_thread(actor):
        thread = threading.Thread(target=actor.mesh.slice(p=0).note.blocking().call_one, args=["thread"])
        thread.start()
        done.hold()
        return "no deadlock"

    async def deferred(actor):
        await actor.mesh.slice(p=1).do.broadcast(lambda a: a.mesh.slice(p=0).pid.blocking().call_one())
        return ThreadPoolExecutor().submit(done.hold)

    async def wait_for_deferred(actor):
        return await actor.mesh.slice(p=1).do_async.call_one(deferred) or "no deadlock"

    async def check(verb, function):
        assert await verb.call_one(function) == "no deadlock"

    threads = await start(2, name="threads")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(check, threads.slice(p=0).do, wait_for_second)
        futures = await start(2, AsyncPuppet)
        nursery.start_soon(check, futures.slice(p=0).do_async, wait_for_deferred)


async def an_answer_on_its_way_is_no_deadlock(start, folder, done):
    """The first actor is frozen after it has reported its wait, so that report goes stale."""
    gate = Gate(folder, "answer")
    mesh = await start(2)
    first, second = mesh.slice(p=0), mesh.slice(p=1)
    pid = mesh.pids()[0]
    await second.do.call_one(lambda _: first.pid.blocking().call_one())
    await first.do.broadcast(lambda _: second.do.blocking().call_one(gate.hold))
    await gate.reached()
    detector = mesh._node.shared.service(DeadlockDetector)
    await until(lambda: pid in [member.pid for member in detector._waiting])
    await freeze(pid)
    gate.open()

    async def thaw():
        await until(lambda: mesh.pids()[1] in [member.pid for member in detector._waiting])
        await trio.sleep(1)  # Time for the detector to get it wrong.
        os.kill(pid, signal.SIGCONT)
        done.open()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(thaw)
        assert await second.do.call_one(lambda _: first.pid.blocking().call_one()) == pid


async def test_cycles_raise_in_seconds_and_other_waits_go_on(tmp_path, no_leftovers):
    done = Gate(tmp_path, "done")
    scenarios = {
        a_ring_of_calls: (),
        a_stream_and_a_task_of_asyncio: (),
        full_mailboxes: (),
        a_replacements_constructor_calls_back: (),
        a_constructor_calls_an_actor_that_restarts_after_it: (tmp_path,),
        constructors_call_each_other: (),
        a_thread_or_a_deferred_answer_holds_no_actor_up: (done,),
        an_answer_on_its_way_is_no_deadlock: (tmp_path, done),
    }
    spec = otp.Supervisor("root", [otp.Supervisor(each.__name__) for each in scenarios])
    async with otp.open_tree(spec) as tree:

        def starter(scenario):
            supervisor = tree[f"root/{scenario.__name__}"]
            return lambda *args, **options: supervisor.start_child(puppets(*args, **options))

        with trio.fail_after(PATIENCE):
            async with trio.open_nursery() as nursery:
                for scenario, args in scenarios.items():
                    nursery.start_soon(scenario, starter(scenario), *args)
