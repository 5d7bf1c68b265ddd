import os
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress

import pytest
import trio

import otptorch as otp
from otptorch.cluster import Local
from tests.actors.support import AsyncPuppet, Gate, Puppet, die, kill, open_mesh, puppets
from tests.support import PATIENCE, events, is_gone, until

pytestmark = pytest.mark.usefixtures("no_leftovers")


def leave(_actor):
    raise otp.Shutdown


@pytest.mark.parametrize("transport", ["unix", "tcp"])
@pytest.mark.parametrize(("strategy", "kept"), [(None, ["x"]), ("one_for_all", [])])
async def test_a_call_in_flight_raises_and_a_later_one_waits_for_the_replacement(strategy, kept, transport):
    async with open_mesh(3, strategy=strategy, transport=transport) as mesh:
        await mesh.note.call("x")
        with pytest.raises(otp.ActorDied, match=r"root/m/1 died .* do\(\)"):
            await mesh.slice(p=1).do.call_one(die)
        assert list((await mesh.noted.call()).values()) == [kept, [], kept]


async def test_a_death_between_calls_costs_no_call():
    async with open_mesh() as mesh:
        for _ in range(3):
            await kill(pid := await mesh.pid.call_one())
            assert await mesh.pid.call_one() != pid


async def test_no_call_hangs_or_runs_twice_under_a_hail_of_kills(tmp_path):
    log, answered, died = tmp_path / "log", set(), set()

    def record(_actor, token):
        with log.open("a") as file:
            file.write(f"{token}\n")

    async def send(sender):
        for number in range(10**6):
            try:
                await mesh.do.choose(record, token := f"{sender}-{number}")
                answered.add(token)
            except otp.ActorDied:
                died.add(token)
            if enough.is_set():
                return

    enough = trio.Event()
    async with open_mesh(2) as mesh, trio.open_nursery() as nursery:
        for sender in range(6):
            nursery.start_soon(send, sender)
        for round in range(10):
            with suppress(otp.ActorDied):
                await mesh.slice(p=round % 2).do.call_one(die)
        enough.set()
    runs = Counter(log.read_text().split())
    assert set(runs.values()) == {1} and answered <= runs.keys() <= answered | died


async def test_a_fork_that_holds_the_actors_sockets_does_not_hide_its_death():
    def fork_and_die(actor):
        if os.fork() == 0:
            threading.Event().wait()
        die(actor)

    async with open_mesh() as mesh:
        with pytest.raises(otp.ActorDied), trio.fail_after(PATIENCE):
            await mesh.do.call_one(fork_and_die)


@pytest.mark.parametrize("options", [{}, {"restart": "transient"}, {"strategy": "one_for_all"}])
async def test_every_death_spends_the_parents_budget(options):
    deaths = 0
    spec = otp.Supervisor("root", [puppets(name="other"), puppets(2, **options)], max_restarts=3)
    with pytest.raises(otp.GaveUp, match="SIGKILL"):
        async with otp.open_tree(spec) as tree:
            await kill(await tree["root/other"].pid.call_one())
            await tree["root/other"].pid.call_one()
            while True:
                pids = await tree["root/m"].pid.call()
                deaths += 1
                await kill(pids[deaths % 2])
    assert deaths == 3


async def test_by_default_a_mesh_follows_its_supervisors_strategy():
    spec = otp.Supervisor("root", [puppets(2), puppets(name="later")], strategy="rest_for_one")
    async with otp.open_tree(spec) as tree:
        before = await tree["root/m"].pid.call()
        await kill(before[0])
        assert not {*before.values()} & {*(await tree["root/m"].pid.call()).values()}
        await tree["root/later"].pid.call()
        assert tree["root/later"].attempt == 2


async def test_decide_sees_each_death_and_can_leave_one_actor_stopped():
    seen = []

    def decide(exit):
        seen.append((exit.name, exit.culprit.rank))
        return "stop"

    async with otp.open_tree(otp.Supervisor("root", [puppets(2)], decide=decide)) as tree:
        mesh = tree["root/m"]
        await kill(tree["root/m/1"].pid)
        with pytest.raises(otp.ActorDied, match=r"root/m/1 has stopped .*SIGKILL.* no restart is due"):
            await mesh.note.call("all or none")
        assert [await mesh.noted.choose() for _ in range(3)] == [[]] * 3
    assert seen == [("m", 1)]


async def test_a_call_waits_through_a_backoff_and_a_parents_restart():
    inner = otp.Supervisor("inner", [puppets(2)], max_restarts=0, on=Local())
    async with otp.open_tree(otp.Supervisor("root", [inner], backoff=0.5)) as tree:
        mesh = tree["root/inner/m"]
        await kill((before := await mesh.pid.call())[0])
        assert not {*before.values()} & {*(await mesh.pid.call()).values()}


async def test_a_preempted_mesh_cleans_up_and_moves_without_spending_budget(tmp_path):
    mesh = puppets(2, kwargs={"on_cleanup": lambda _: (tmp_path / f"cleaned-{os.getpid()}").touch()})
    held = otp.Supervisor("held", [mesh], max_restarts=0, on=Local())
    async with otp.open_tree(otp.Supervisor("root", [held], max_restarts=0), run_dir=tmp_path) as tree:
        before = await tree["root/held/m"].pid.call()
        os.kill((await until(lambda: events(tmp_path, "allocation_granted")))[0].agents[0], signal.SIGTERM)
        await tree["root/held"].wait()
        assert not {*before.values()} & {*(await tree["root/held/m"].pid.call()).values()}
        assert all((tmp_path / f"cleaned-{pid}").exists() for pid in before.values())


async def test_the_wait_for_a_replacement_is_bounded():
    async with otp.open_tree(otp.Supervisor("root", [], backoff=otp.Backoff(600, 600))) as tree:
        await tree["root"].start_child(otp.Process("warm-up", signal.pause))
        mesh = await tree["root"].start_child(puppets(start_timeout=3))
        await kill(await mesh.pid.call_one())
        with pytest.raises(otp.ActorDied, match="start_timeout of 3 s"):
            await mesh.pid.call_one()


async def test_choose_waits_for_one_start_timeout_and_not_for_one_at_each_actor():
    async with otp.open_tree(otp.Supervisor("root", [], backoff=otp.Backoff(600, 600))) as tree:
        await tree["root"].start_child(otp.Process("warm-up", signal.pause))
        mesh = await tree["root"].start_child(puppets(3, strategy="one_for_all", start_timeout=3))
        with mesh.monitor() as exits:
            await kill(mesh.pids()[0])
            await exits.receive()
        with pytest.raises(otp.ActorDied, match="start_timeout of 3 s"), trio.fail_after(3 * 3):
            await mesh.pid.choose()


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_a_stop_on_purpose_is_no_error_no_restart_and_spends_nothing(strategy, tmp_path):
    def clean(actor):
        (tmp_path / f"cleaned-{actor.rank}").write_text(str(actor.notes))

    gate = Gate(tmp_path)
    mesh = puppets(2, strategy=strategy, kwargs={"on_cleanup": clean}, shutdown=PATIENCE)
    async with otp.open_tree(otp.Supervisor("root", [mesh], max_restarts=0), run_dir=tmp_path) as tree:
        mesh = tree["root/m"]
        await mesh.do.broadcast(gate.hold)
        await mesh.note.broadcast("accepted")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tree["root"].terminate_child, "m")
            await until(lambda: not any(mesh.pids().values()))
            gate.open()
        assert [file.read_text() for file in tmp_path.glob("cleaned-*")] == ["['accepted']"] * 2
        with pytest.raises(otp.ActorDied, match="restart_child"):
            await mesh.pid.call()
        assert not mesh.running
        await tree["root"].restart_child("m")
        assert list((await mesh.noted.call()).values()) == [[], []]
    with pytest.raises(otp.ActorDied, match="stopped with its tree"):
        await mesh.pid.call()
    assert not events(tmp_path, "incident") and not events(tmp_path, "restart_decided")
    assert sorted(e.rank for e in events(tmp_path, "child_started") if e.pid) == [0, 0, 1, 1]
    assert {event.reason for event in events(tmp_path, "child_exited")} == {"shutdown"}


@pytest.mark.parametrize("how", ["plain", "plain under trio", "async"])
async def test_a_stop_interrupts_an_endpoint_that_will_not_end_and_still_cleans_up(how, tmp_path):
    gate, cleaned = Gate(tmp_path), tmp_path / "cleaned"

    async def sleep(_actor):
        (tmp_path / "gate.reached").touch()
        await trio.sleep_forever()

    options = {"kwargs": {"on_cleanup": lambda _: cleaned.touch()}, "shutdown": PATIENCE}
    async with open_mesh(
        2, Puppet if how == "plain" else AsyncPuppet, strategy="one_for_all", **options
    ) as mesh:
        first = mesh.slice(p=0)
        await (first.do_async.broadcast(sleep) if how == "async" else first.do.broadcast(gate.hold))
        await gate.reached()
        await kill(mesh.pids()[1])
        with trio.fail_after(PATIENCE / 2):
            await mesh.pid.call()
        assert cleaned.exists()


async def test_a_busy_actor_is_stopped_within_its_grace(tmp_path):
    gate = Gate(tmp_path)
    async with otp.open_tree(otp.Supervisor("root", [puppets(shutdown=0.4)], max_restarts=0)) as tree:
        pid = await tree["root/m"].pid.call_one()
        async with trio.open_nursery() as nursery:

            async def stop():
                await gate.reached()
                await tree["root"].terminate_child("m")

            nursery.start_soon(stop)
            with pytest.raises(otp.ActorDied), trio.fail_after(PATIENCE / 2):
                await tree["root/m"].do.call_one(gate.hold)
        assert is_gone(pid) and (await tree["root/m"].wait()).reason == "shutdown"


async def test_a_failed_broadcast_crashes_the_actor_even_if_its_cleanup_hangs(tmp_path):
    gate = Gate(tmp_path)
    async with open_mesh(kwargs={"on_cleanup": gate.hold}, shutdown=0.3) as mesh:
        with mesh.monitor() as exits, trio.fail_after(PATIENCE / 2):
            await mesh.do.broadcast(lambda _: 1 / 0)
            assert (await exits.receive()).cause.type == "ZeroDivisionError"
        assert await mesh.echo.call_one(1) == 1


@pytest.mark.parametrize(
    ("strategy", "end", "reason"),
    [
        ("one_for_one", leave, "shutdown"),
        ("one_for_all", leave, "shutdown"),
        ("one_for_all", lambda _: sys.exit(), "normal"),
    ],
)
async def test_a_transient_mesh_ends_when_its_actors_choose_to(strategy, end, reason):
    async with open_mesh(2, restart="transient", strategy=strategy) as mesh:
        with pytest.raises(otp.ActorDied):
            await mesh.do.call(end)
        assert (await mesh.wait()).reason == reason
        with pytest.raises(otp.ActorDied, match="no restart is due"):
            await mesh.pid.call()


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_actors_start_together_and_a_failed_constructor_is_a_failed_start(strategy, tmp_path):
    gate = Gate(tmp_path)

    def start(actor):
        if actor.rank == 0:
            gate.hold()
        raise ValueError(f"no weights for {actor.coordinates}")

    with pytest.raises(otp.StartFailed, match=r"no weights for \{'p': 1\}"), trio.fail_after(PATIENCE / 2):
        async with open_mesh(2, strategy=strategy, kwargs={"on_start": start}):
            pass
