"""The controller's own services, and the timeout that does not count its pauses."""

import random

import pytest
import trio

import otptorch as otp
from otptorch.controller import control
from otptorch.tree.timeouts import move_on_after_awake, wait_awake
from tests.support import events


async def test_a_service_that_fails_is_journalled_and_restarted_unseen(puppets, autojump_clock, tmp_path):
    runs, cleaned = [], []

    async def flaky():
        runs.append(trio.current_time())
        await trio.sleep(20)  # So that six failures never fall within a minute.
        if len(runs) < 10:
            raise ZeroDivisionError

    async with otp.open_tree(otp.Supervisor("root", puppets.workers("a")), run_dir=tmp_path) as tree:
        tree._root.shared.supervise("poller", flaky, clean_up=lambda: cleaned.append(len(runs)))
        await trio.sleep(1000)
        assert cleaned == [10]
        assert [child.name for child in tree["root"].children()] == ["a"] and tree["root/a"].attempt == 1
    failures = events(tmp_path, "service_failed", service="poller", restarts=True, level="error")
    assert len(failures) == 9 and "in flaky" in failures[0].cause.traceback


async def test_a_services_restarts_leave_the_random_module_alone(puppets, autojump_clock):
    async def broken():
        raise ZeroDivisionError

    before = random.getstate()
    with pytest.raises(otp.GaveUp):
        async with otp.open_tree(otp.Supervisor("root", puppets.workers("a"))) as tree:
            tree._root.shared.supervise("poller", broken)
            await trio.sleep_forever()
    assert random.getstate() == before


async def test_a_service_past_its_budget_stops_the_tree_in_order(puppets, autojump_clock, tmp_path):
    async def broken():
        raise ZeroDivisionError

    with pytest.raises(otp.GaveUp, match=r"(?s)poller had 6 failures.*ZeroDivisionError"):
        async with otp.open_tree(otp.Supervisor("root", puppets.workers("ab")), run_dir=tmp_path) as tree:
            puppets.take()
            tree._root.shared.supervise(
                "other", trio.sleep_forever, clean_up=lambda: puppets.log.append("other")
            )
            tree._root.shared.supervise("poller", broken)
            await trio.sleep_forever()
    assert puppets.log == ["stop b", "stop a", "other"]
    assert [event.restarts for event in events(tmp_path, "service_failed")] == [True] * 5 + [False]
    assert events(tmp_path, "run_finished")[0].status == "gave_up"


def test_the_control_socket_of_a_run_answers_again_after_a_bug_and_gives_up_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "_inject", lambda *_: 1 / 0)
    answers = []

    async def ask():
        while True:
            answers.append(await trio.to_thread.run_sync(control.stacks, tmp_path))
            with pytest.raises(control.ControlError):
                await trio.to_thread.run_sync(control.ask, tmp_path, control.InjectFault("kill", None, 0, 0))

    with pytest.raises(otp.GaveUp, match="control socket had 6 failures"):
        otp.run(otp.Worker("asker", ask), run_dir=tmp_path, console=False)
    assert answers == [{}] * 6 and not (tmp_path / "control.sock").exists()


async def test_a_pause_uses_up_only_a_slice_of_a_timeout(autojump_clock):
    with move_on_after_awake(80) as scope:
        await trio.sleep(1)
        autojump_clock.jump(1000)
        woke = trio.current_time()
        await trio.sleep_forever()
    assert scope.cancelled_caught and trio.current_time() - woke == 70


async def test_a_pause_uses_up_only_a_slice_of_the_wait_for_an_event(autojump_clock):
    async def pause():
        await trio.sleep(1)
        autojump_clock.jump(1000)

    began = trio.current_time()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pause)
        await wait_awake(trio.Event(), 80)
    assert trio.current_time() - began == 1001 + 70
