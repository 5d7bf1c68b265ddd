"""Starts and stops that take time, exit reasons, and watching a child."""

import sys

import pytest
import trio

import otptorch as otp
from tests.support import events


async def test_each_child_waits_for_the_one_before_it(puppets, autojump_clock):
    async with otp.open_tree(otp.Supervisor("root", puppets.workers("ab", starts_in=2, stops_in=1))):
        assert trio.current_time() == 4
    assert puppets.timeline() == [(2, "start a"), (4, "start b"), (4, "stop b"), (5, "stop a")]


async def test_a_start_that_times_out_is_a_failed_start(puppets, autojump_clock):
    children = [puppets.worker("a"), puppets.worker("b", starts_in=100, start_timeout=7)]
    with pytest.raises(otp.StartFailed, match="start_timeout") as caught:
        async with otp.open_tree(otp.Supervisor("root", children)):
            pytest.fail("the block was entered")
    assert [link.path for link in caught.value.chain] == ["root", "root/b"]
    assert puppets.timeline() == [(0, "start a"), (7, "stop a")]


async def test_a_supervisors_start_timeout_covers_all_its_children(puppets, autojump_clock):
    spec = otp.Supervisor("root", puppets.workers("abc", starts_in=2), start_timeout=5)
    with pytest.raises(otp.StartFailed, match=r"root hung for 5\.0 s"):
        async with otp.open_tree(spec):
            pytest.fail("the block was entered")
    assert puppets.log == ["start a", "start b", "stop b", "stop a"]


async def test_a_process_that_times_out_is_reported_as_hung(no_leftovers):
    with pytest.raises(otp.StartFailed, match="start_timeout"):
        async with otp.open_tree(otp.Command("sleep", ["sleep", "600"], start_timeout=1e-6)):
            pytest.fail("the block was entered")


async def test_reporting_a_start_after_the_timeout_is_too_late(autojump_clock):
    async def late(task_status):
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
        task_status.started()

    async with otp.open_tree(otp.Supervisor("root")) as tree:
        with pytest.raises(otp.StartFailed, match="start_timeout"):
            await tree["root"].start_child(otp.Worker("late", late, start_timeout=1))
        await trio.sleep(10)
        assert tree["root"].children() == []


async def test_returning_without_reporting_a_start_is_a_failed_start():
    async def forgetful(task_status):
        pass

    with pytest.raises(otp.StartFailed, match=r"without calling task_status\.started"):
        async with otp.open_tree(otp.Worker("w", forgetful)):
            pytest.fail("the block was entered")


async def test_a_stop_moves_on_after_the_grace_but_the_block_outlives_every_task(
    puppets, autojump_clock, tmp_path
):
    inner = otp.Supervisor("inner", [puppets.worker("b"), puppets.worker("c", stops_in=60, shutdown=2)])
    async with otp.open_tree(otp.Supervisor("root", [puppets.worker("a"), inner]), run_dir=tmp_path):
        puppets.take()
    assert puppets.timeline() == [(0, "stop c"), (2, "stop b"), (2, "stop a")]
    assert trio.current_time() == 60
    assert [(event.path, event.seconds) for event in events(tmp_path, "stop_overdue")] == [
        ("root/inner/c", 2)
    ]


async def test_a_worker_that_outlasts_its_grace_is_not_replaced_until_it_ends(puppets, autojump_clock):
    children = [puppets.worker("a", stops_in=5, shutdown=2), puppets.worker("b")]
    async with otp.open_tree(otp.Supervisor("root", children, strategy="one_for_all")):
        await puppets.crash("b")
        await trio.sleep(100)
        assert puppets.timeline() == [(5, "start a"), (5, "start b")]


async def test_a_worker_that_will_not_stop_spends_the_budget(puppets, autojump_clock):
    children = [puppets.worker("a", stops_in=1000, shutdown=2), puppets.worker("b")]
    with pytest.raises(otp.GaveUp, match="It has not stopped yet"):
        async with otp.open_tree(otp.Supervisor("root", children, strategy="one_for_all")):
            await puppets.crash("b")
            await trio.sleep_forever()
    assert puppets.log == []


async def test_a_dropped_workers_name_is_taken_until_it_has_ended(puppets, autojump_clock):
    worker = puppets.worker("a", stops_in=10, shutdown=1, restart="temporary")
    async with otp.open_tree(otp.Supervisor("root", [worker])) as tree:
        await tree["root"].terminate_child("a")
        with pytest.raises(otp.ChildError) as caught:
            await tree["root"].start_child(worker)
        assert caught.value.code == "already_started"
        await trio.sleep(10)
        assert (await tree["root"].start_child(worker)).running


async def test_a_cancelled_request_is_finished_if_begun_and_otherwise_withdrawn(puppets, autojump_clock):
    async with otp.open_tree(otp.Supervisor("root")) as tree:
        for name in "ab":
            with trio.move_on_after(1):
                await tree["root"].start_child(puppets.worker(name, starts_in=5))
        await trio.sleep(100)
        assert [child.name for child in tree["root"].children()] == ["a"]


async def test_a_request_that_its_supervisors_stop_cuts_short_is_refused(puppets, autojump_clock):
    async def stop_inner():
        await trio.sleep(1)
        await tree["root"].terminate_child("inner")

    spec = otp.Supervisor("root", [otp.Supervisor("inner")])
    async with otp.open_tree(spec) as tree, trio.open_nursery() as nursery:
        nursery.start_soon(stop_inner)
        for complaint in ("stopped before it could answer", "is not running"):
            with pytest.raises(otp.ChildError, match=complaint):
                await tree["root/inner"].start_child(puppets.worker("a", starts_in=5))
            await trio.sleep(1)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (None, "normal"),
        (SystemExit(0), "normal"),
        (otp.Shutdown(), "shutdown"),
        (ExceptionGroup("", [otp.Shutdown(), otp.Shutdown()]), "shutdown"),
        (ValueError(), "crash"),
        (SystemExit(3), "crash"),
        (BaseExceptionGroup("", [SystemExit(3)]), "crash"),
        (ExceptionGroup("", [otp.Shutdown(), ValueError()]), "crash"),
    ],
    ids=repr,
)
async def test_wait_gives_the_reason_for_an_exit(puppets, autojump_clock, error, reason):
    async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"))) as tree:
        puppets.order("a", error)
        exit = await tree["root/a"].wait()
    assert (exit.attempt, exit.reason, exit.failed) == (1, reason, reason == "crash")


async def test_an_error_in_a_workers_own_nursery_reaches_decide_bare(autojump_clock):
    async def leave():
        sys.exit(3)

    async def work():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(leave)

    heard = []
    spec = otp.Supervisor("root", [otp.Worker("w", work, restart="temporary")], decide=heard.append)
    async with otp.open_tree(spec):
        await trio.sleep(1)
    assert [type(exit.error) for exit in heard] == [SystemExit]


async def test_wait_on_a_stopped_child_gives_its_last_exit(puppets, autojump_clock):
    async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"))) as tree:
        await tree["root"].terminate_child("a")
        assert (await tree["root/a"].wait()).reason == "shutdown"


async def test_a_monitor_and_its_handle_outlive_restarts_of_the_supervisor(puppets, autojump_clock):
    inner = otp.Supervisor("inner", puppets.workers("ab"), max_restarts=0)
    async with otp.open_tree(otp.Supervisor("root", [inner])) as tree:
        handle = tree["root/inner/a"]
        with handle.monitor() as exits:
            await puppets.crash("a")
            await puppets.crash("b")
            await puppets.end("a")
            seen = [exits.receive_nowait() for _ in range(3)]
        assert [(e.attempt, e.reason) for e in seen] == [(1, "crash"), (2, "shutdown"), (3, "normal")]
        assert handle.running and handle is tree["root/inner/a"]


async def test_a_slow_monitor_loses_the_oldest_exits_and_a_closed_one_harms_nobody(puppets, autojump_clock):
    async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"), max_restarts=9)) as tree:
        with tree["root/a"].monitor(buffer=2) as exits, tree["root/a"].monitor() as closed:
            closed.close()
            for _ in range(5):
                assert await puppets.crash("a") == ["start a"]
            assert [exits.receive_nowait().attempt for _ in range(2)] == [4, 5]


@pytest.mark.parametrize("path", ["", "a", "root/", "root/b", "root/a/b", "root/gone", "/root", 0])
async def test_a_path_that_is_not_listed_is_a_key_error(puppets, autojump_clock, path):
    children = [puppets.worker("a"), puppets.worker("gone", restart="temporary")]
    async with otp.open_tree(otp.Supervisor("root", children)) as tree:
        await puppets.end("gone")
        assert "root/a" in tree and path not in tree
        with pytest.raises(KeyError, match="is not in the tree"):
            tree[path]
