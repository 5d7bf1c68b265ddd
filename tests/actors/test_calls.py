import os
import signal
import sys
import threading
import time
import types

import pytest
import trio
import trio.testing

import otptorch as otp
from otptorch.actors.caller import client
from tests.actors.support import AsyncPuppet, Gate, Puppet, freeze, kill, open_mesh, puppets
from tests.support import PATIENCE

pytestmark = pytest.mark.usefixtures("no_leftovers")


async def test_results_come_by_coordinate_and_slices_select():
    async with open_mesh({"hosts": 2, "gpus": 3}) as mesh:
        places = await mesh.do.call(lambda actor: (actor.rank, actor.coordinates))
        assert list(places) == [(host, gpu) for host in range(2) for gpu in range(3)]
        assert places[1, 0] == places.at(gpus=0, hosts=1) == (3, {"hosts": 1, "gpus": 0})
        pids = await mesh.pid.call()
        assert pids == mesh.pids() and len({os.getpid(), *pids.values()}) == 7

        part = mesh.slice(gpus=slice(1, 3))
        assert (part.shape, len(part)) == ({"hosts": 2, "gpus": 2}, 4)
        column = await part.slice(gpus=-1).pid.call()
        assert dict(column) == {(0, 2): pids[0, 2], (1, 2): pids[1, 2]} and column.at(hosts=1) == pids[1, 2]
        assert await part.slice(hosts=0, gpus=0).pid.call_one() == pids[0, 1]
        with pytest.raises(KeyError, match="No result at"):
            column[0, 0]
        with pytest.raises(ValueError, match="Add gpus="):
            pids.at(hosts=0)


@pytest.mark.parametrize("transport", ["unix", "tcp"])
async def test_one_message_at_a_time_in_each_senders_order_on_the_main_thread(transport):
    async def slowly(actor, value):
        assert threading.current_thread() is threading.main_thread()
        actor.notes.append(value)
        await trio.sleep(0.0005)
        assert actor.notes[-1] == value

    async def send(sender):
        for number in range(30):
            verb = mesh.do_async.broadcast if number % 3 else mesh.do_async.call
            await verb(slowly, (sender, number))

    async with open_mesh(2, AsyncPuppet, mailbox=2, transport=transport) as mesh:
        async with trio.open_nursery() as nursery:
            for sender in range(4):
                nursery.start_soon(send, sender)
        first, second = (await mesh.noted.call()).values()
    assert first == second
    for sender in range(4):
        assert [number for who, number in first if who == sender] == list(range(30))


async def test_stream_yields_in_the_order_of_arrival(tmp_path):
    gate = Gate(tmp_path)
    async with open_mesh(2) as mesh:
        seen = []
        async for rank in mesh.do.stream(lambda actor: actor.rank or gate.hold() or 0):
            seen.append(rank)
            gate.open()
    assert seen == [1, 0]


async def test_choose_avoids_busy_and_frozen_actors_and_spreads_over_idle_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_PROBE_SECONDS", 2)  # On a loaded machine, an idle actor is slow too.
    gate = Gate(tmp_path)
    async with open_mesh(3) as mesh:
        pids = await mesh.pid.call()
        assert {await mesh.pid.choose() for _ in range(12)} == set(pids.values())
        # Another process makes it busy, so only the actor itself knows.
        await mesh.slice(p=1).do.call_one(lambda a: a.mesh.slice(p=0).do.blocking().broadcast(gate.hold))
        await gate.reached()
        await freeze(pids[1])
        with trio.fail_after(PATIENCE / 2):
            assert {await mesh.pid.choose() for _ in range(6)} == {pids[2]}
        os.kill(pids[1], signal.SIGCONT)
        gate.open()


async def test_choose_does_not_give_up_on_an_actor_because_the_caller_stalled(monkeypatch):
    async with open_mesh(2) as mesh:
        unseen = set((await mesh.pid.call()).values())
        monkeypatch.setattr(client, "_PROBE_SECONDS", 0.02)
        for _ in range(30):  # Trio then takes the probe's answer and its deadline in a random order.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(mesh.pid.choose)
                await trio.lowlevel.checkpoint()
                time.sleep(0.03)
        monkeypatch.undo()
        with trio.fail_after(PATIENCE / 2):
            while unseen:
                unseen.discard(await mesh.pid.choose())


async def test_a_full_mailbox_holds_the_sender_back_and_a_cancelled_message_is_dropped(tmp_path):
    gate, sent = Gate(tmp_path), []

    async def send(values):
        for value in values:
            await mesh.note.broadcast(value)
            sent.append(value)

    async with open_mesh(mailbox=3) as mesh:
        await mesh.do.broadcast(gate.hold)
        await gate.reached()
        await send([0, 1, 2])
        with trio.move_on_after(0.3):
            await send(["cancelled"])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, [3, 4])
            await trio.testing.wait_all_tasks_blocked(0.1)
            assert sent == [0, 1, 2]
            gate.open()
        assert await mesh.noted.call_one() == sent == [0, 1, 2, 3, 4]


async def test_a_deadline_ends_the_wait_and_its_late_answer_reaches_nobody_else(tmp_path):
    gate = Gate(tmp_path)
    async with open_mesh(mailbox=4) as mesh:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.do.call_one, gate.hold)
            await gate.reached()
            nursery.cancel_scope.cancel()
        for _ in range(10):  # More than the mailbox holds: each must give its place back.
            with pytest.raises(trio.TooSlowError), trio.fail_after(0.01):
                await mesh.note.call_one("too late")
        with trio.CancelScope() as scope:
            scope.cancel()
            await mesh.note.broadcast("never sent")
        gate.open()
        assert await mesh.noted.call_one() == []


async def test_a_cancelled_stream_from_one_actor_is_dropped(tmp_path):
    gate = Gate(tmp_path)
    async with open_mesh() as mesh:
        await mesh.do.broadcast(gate.hold)
        await gate.reached()
        with pytest.raises(trio.TooSlowError), trio.fail_after(0.05):
            await anext(mesh.note.stream("too late"))
        gate.open()
        assert await mesh.noted.call_one() == []


async def test_a_call_cancelled_while_it_is_being_written_leaves_the_line_whole():
    async with open_mesh(transport="tcp") as mesh:
        pid = await mesh.pid.call_one()
        await freeze(pid)
        with trio.move_on_after(0.3) as scope:
            await mesh.echo.call_one(bytes(32 << 20))
        os.kill(pid, signal.SIGCONT)
        assert scope.cancelled_caught and await mesh.pid.call_one() == pid


async def test_a_caller_that_does_not_read_its_answer_holds_up_nobody_else(tmp_path):
    gate = Gate(tmp_path)

    def fetch(actor):
        source = actor.mesh.slice(p=0).do.blocking()
        actor.notes.append(len(source.call_one(lambda _: gate.hold() or bytes(32 << 20))))

    async with open_mesh(2, transport="tcp") as mesh:
        await mesh.slice(p=1).do.broadcast(fetch)
        await gate.reached()
        await freeze(reader := mesh.pids()[1])
        gate.open()
        with trio.fail_after(PATIENCE / 2):
            assert await mesh.slice(p=0).echo.call_one("served") == "served"
        os.kill(reader, signal.SIGCONT)
        assert await mesh.slice(p=1).noted.call_one() == [32 << 20]


@pytest.mark.parametrize("cls", [Puppet, AsyncPuppet])
async def test_any_exception_arrives_with_type_message_and_traceback(cls):
    def fail(actor, awkward):
        class OnlyHere(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")
                self.lock = threading.Lock() if awkward == "lock" else None

        if awkward == "bad_str":
            OnlyHere.__str__ = lambda self: 1 / 0
        raise OnlyHere("one", "two\udc80" if awkward == "surrogate" else "two")

    async with open_mesh(1, cls) as mesh:
        for awkward in ["lock", "two_arguments", "bad_str", "surrogate"]:
            with pytest.raises(otp.ActorError, match=r"do\(\) of root/m/0 raised OnlyHere") as caught:
                await mesh.do.call(fail, awkward)
            assert caught.value.type == "OnlyHere" and "in fail" in caught.value.traceback
            assert "otptorch/actors/serving/serve" not in caught.value.traceback
            assert caught.value.message.startswith("<exception" if awkward == "bad_str" else "one and two")
        assert mesh.attempt == 1


async def test_one_actors_error_does_not_wait_for_the_others(tmp_path):
    gate = Gate(tmp_path)
    async with open_mesh(2) as mesh:
        with (
            pytest.raises(otp.ActorError, match="root/m/1 raised ZeroDivision"),
            trio.fail_after(PATIENCE / 2),
        ):
            await mesh.do.call(lambda actor: 1 / 0 if actor.rank else gate.hold())
        gate.open()


async def test_bad_input_fails_at_the_caller_and_the_actor_lives_on(monkeypatch):
    module = types.ModuleType("only_in_the_caller")
    module.Thing = type("Thing", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)

    class OnlyInTheActor:
        def __reduce__(self):
            return __import__, ("only_in_the_actor",)

    async with open_mesh(2, message_limit=1 << 20) as mesh:
        pids, one = await mesh.pid.call(), mesh.slice(p=0)
        mistakes = [
            (lambda: mesh.echo.call(threading.Lock()), TypeError, r"arguments of echo\(\).*lock"),
            (lambda: mesh.echo.broadcast(bytes(2 << 20)), ValueError, "limit of 1,048,576.*message_limit"),
            (lambda: mesh.ecoh.call(1), AttributeError, "no endpoint 'ecoh'.*Did you mean 'echo'"),
            (lambda: mesh.echo.broadcast(), TypeError, r"echo\(value\).*missing"),
            (lambda: mesh.echo.call(1, size=2), TypeError, "unexpected keyword"),
            (lambda: mesh.echo(1), TypeError, r"echo\.call\("),
            (lambda: mesh.echo.call_one(1), ValueError, r"has 2\. Use \.slice\(p=0\)"),
            (lambda: mesh.echo.blocking().call(1), RuntimeError, "stall Trio"),
            (lambda: mesh.echo.blocking("x"), ValueError, "number of seconds"),
            (lambda: mesh.slice(p=2), IndexError, "Use 0 to 1"),
            (lambda: mesh.slice(p=slice(0, 3)), IndexError, "out of range"),
            (lambda: mesh.slice(p=slice(1, 1)), IndexError, "out of range"),
            (lambda: mesh.slice(p="0"), TypeError, "whole number"),
            (lambda: mesh.slice(gpus=0), ValueError, "no dimension 'gpus'"),
            (lambda: one.do.call_one(lambda _: threading.Lock()), otp.ActorError, "Cannot send the result"),
            (lambda: one.do.call_one(lambda _: bytes(2 << 20)), otp.ActorError, "message_limit"),
            (lambda: one.echo.call_one(module.Thing()), otp.ActorError, "could not unpickle"),
            (lambda: one.do.call_one(lambda _: OnlyInTheActor()), otp.ActorError, "unpickle this result"),
        ]
        for mistake, kind, words in mistakes:
            with pytest.raises(kind, match=words):
                await mistake()
        await mesh.echo.broadcast(module.Thing())
        assert await mesh.pid.call() == pids


async def test_an_actor_may_send_to_itself_but_never_waits_for_itself():
    def flood(actor):
        for number in range(3):
            actor.mesh.slice(p=0).note.blocking().broadcast(number)

    async with open_mesh(2, mailbox=2) as mesh:
        first = mesh.slice(p=0)
        with pytest.raises(otp.ActorError, match="wait for ever for its own answer"):
            await first.do.call_one(lambda actor: actor.mesh.pid.blocking().call())
        assert await first.do.call_one(lambda actor: actor.mesh.pid.blocking().choose()) == mesh.pids()[1]
        with pytest.raises(otp.ActorError, match="mailbox is full"):
            await first.do.call_one(flood)
        assert await first.noted.call_one() == [0, 1]


async def test_an_actors_broadcast_to_its_own_mesh_waits_for_room_at_the_others(tmp_path):
    gate = Gate(tmp_path)
    async with open_mesh(2, mailbox=1) as mesh:
        first, second = mesh.slice(p=0), mesh.slice(p=1)
        await first.do.call_one(lambda _: mesh.note.blocking().broadcast("connected"))
        await second.do.broadcast(gate.hold)
        await gate.reached()
        await second.note.broadcast("full")
        with pytest.raises(otp.ActorError, match="TimeoutError"):
            await first.do.call_one(lambda _: mesh.note.blocking(timeout=0.2).broadcast("waits"))
        gate.open()
        notes = await mesh.noted.call()
        assert list(notes.values()) == [["connected", "waits"], ["connected", "full", "waits"]]


async def test_a_handle_in_another_actor_outlives_restarts():
    async def ask(actor):
        return await actor.notes[0].pid.call_one()

    spec = otp.Supervisor("root", [puppets(2, name="far"), puppets(1, AsyncPuppet, name="near")])
    async with otp.open_tree(spec) as tree:
        far, near = tree["root/far"], tree["root/near"]
        await near.note.call_one(far.slice(p=1))
        first = await near.do_async.call_one(ask)
        assert first == far.pids()[1]
        await kill(first)
        assert first != await near.do_async.call_one(ask) == far.pids()[1]
        await tree["root"].terminate_child("far")
        with pytest.raises(otp.ActorError, match="ActorDied: root/far/1 has stopped"):
            await near.do_async.call_one(ask)


async def test_actors_talk_directly_while_the_controller_is_stuck(tmp_path):
    gate, done = Gate(tmp_path), Gate(tmp_path, "done")

    def converse(actor):
        peer = actor.mesh.slice(p=1).note.blocking()
        peer.call_one("connected")
        gate.hold()
        peer.call_one("direct")
        done.open()

    async with open_mesh(2) as mesh:
        await mesh.slice(p=0).do.broadcast(converse)
        await gate.reached()
        gate.open()
        done.hold()  # Blocks the whole tree.
        assert (tmp_path / "done.opened").exists()
        assert await mesh.slice(p=1).noted.call_one() == ["connected", "direct"]


async def test_constructor_arguments_overrides_and_common_names():
    class Base(otp.Actor):
        def __init__(self, start, *, step):
            self.rank = self.size = start + step

        @otp.endpoint
        def size(self):
            return self.rank

        @otp.endpoint
        def wait(self, fn=None):
            return "base"

    class Derived(Base):
        def wait(self, fn=None):
            return super().wait(), fn, trio.run(trio.sleep, 0), "torch" in sys.modules

    async with otp.open_tree(otp.Mesh("m", Derived, 4, shape={"p": 1}, kwargs={"step": 3})) as tree:
        assert await tree["m"].size.call_one() == 7
        assert await tree["m"].wait.call_one(fn=1) == ("base", 1, None, False)
    assert (await tree.wait()).reason == "shutdown"
