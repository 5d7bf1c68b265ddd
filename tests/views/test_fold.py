"""What a journal adds up to."""

import gc
import json
import math

import pytest
import trio

import otptorch as otp
from otptorch.journal import events, read_events, read_runs
from otptorch.journal.causes import Exited, Hung, Preempted, Raised
from otptorch.journal.incidents import INCIDENTS_KEPT, IncidentState
from otptorch.journal.loss import LossCurve
from otptorch.journal.output import output_file
from otptorch.journal.reader import Reader
from otptorch.journal.state import History, RunState
from otptorch.views.console import describe
from tests.views.journals import MadeUp


@pytest.mark.parametrize("order", ["incident first", "restart first", "survivors first"])
def test_a_hang_costs_its_replica_and_those_that_waited(tmp_path, order):
    job, hang = MadeUp(tmp_path), Hung(10.0)
    job.train(10)
    job.now += 10
    job.leave(1)
    job.train(1 if order == "survivors first" else 0)
    acts = [lambda: job.incident(1, hang, steps=1), lambda: job.restart(1, hang)]
    for act in reversed(acts) if order == "restart first" else acts:
        act()
    job.train(14 - job.step)
    job.rejoin(1)
    job.train(6)
    run = job.finish()
    (incident,) = run.incident_log.recent
    assert (incident.culprit.host, incident.step, incident.steps_discarded, incident.heal.donor) == (
        "n1",
        10,
        1,
        0,
    )
    assert (incident.lost, incident.stall, incident.cost) == ({"discarded": 10, "restarting": 4}, 10, 34)
    assert [decision.child for decision in incident.decisions] == ["trainers"]
    assert run.jobs["job"].seconds(run.end) == {
        "training": 56,
        "discarded": 10,
        "restarting": 4,
        "stalled": 20,
    }
    assert run.jobs["job"].goodput(run.end) == 56 / 90


def test_a_run_without_failures_has_all_of_its_time(tmp_path):
    (job := MadeUp(tmp_path)).train(5)
    run = job.finish()
    assert (run.jobs["job"].goodput(run.end), run.jobs["job"].loss, run.incident_log.count) == (
        1,
        pytest.approx(0.2),
        0,
    )


def test_a_job_that_stands_still_without_a_failure_loses_that_time(tmp_path, view):
    (job := MadeUp(tmp_path, replicas=1)).train(10)
    job.now += 91
    job.emit(events.DrainStarted(1, path="job"))
    assert "goodput 10.9%" in view("why", tmp_path)
    job.emit(events.ChildExited("shutdown", None), 0)
    told = view("why", tmp_path)
    assert "goodput 10.9%" in told and "stood still at step 10 for its last 90.0 s" in told


def test_a_preemption_is_told_up_the_tree_with_its_wait_for_hosts(tmp_path, view):
    (job := MadeUp(tmp_path)).train(3)
    job.leave(2)
    job.emit(events.ChildExited("crash", Preempted()), 2)
    job.emit(events.SupervisorGaveUp("trainers needs new hosts", Preempted()), 2, "")
    job.emit(events.ChildExited("crash", Preempted()), 2, "")
    job.emit(events.RestartDecided("replica-2", ["replica-2"], 0, 8, 0.0, False, path="job"))
    job.emit(events.AllocationWaiting("Priority"), 2, "")
    job.train(7)
    assert "replica-2 is waiting for hosts: Priority" in view("why", tmp_path)
    job.emit(events.AllocationGranted(["n9"], [1]), 2, "")
    job.rejoin(2)
    (incident,) = job.finish().incident_log.recent
    assert ([each.path for each in incident.decisions], incident.lost["queued"]) == (
        ["job/replica-2", "job"],
        7,
    )
    told = view("why", tmp_path)
    assert "was preempted" in told and "new hosts n9" in told and "no budget spent" in told


def test_a_return_to_a_checkpoint_costs_the_steps_that_it_undid(tmp_path):
    (job := MadeUp(tmp_path, replicas=1)).train(10)
    job.leave(0)
    job.incident(0)
    job.restart(0)
    job.start(0)
    job.quorum(0)
    job.emit(events.CheckpointRestored(6, 4), 0)
    job.step = 6
    job.train(6)
    run = job.finish()
    assert run.jobs["job"].seconds(run.end) == {"training": 12, "redone": 4}
    assert (run.incident_log.recent[0].restored.step, run.incident_log.recent[0].cost) == (6, 4)


def test_repeats_are_grouped_and_a_host_that_keeps_failing_is_named(tmp_path, view):
    job = MadeUp(tmp_path, replicas=4)
    for number in range(6):
        job.failure(2, Raised("OSError", f"block {number} at 0x7f{number}a", "Traceback"))
    job.failure(0, Exited(1))
    job.failure(1, Exited(2))
    run = job.finish()
    assert ([each.count for each in run.incident_log.groups.values()], run.failing_hosts()) == (
        [6, 1, 1],
        [("n2", 6)],
    )
    told = view("why", tmp_path)
    assert "Host n2 keeps failing: 6 of the 8" in told and "replica-2 (6)" in told
    assert told.count("│ Traceback") == 1 and view("why", tmp_path, "--all").count("│ Traceback") == 6


def test_evenly_spread_or_injected_failures_name_no_host(tmp_path):
    job = MadeUp(tmp_path)
    for number in range(12):
        job.failure(number % 3)
    for _ in range(20):
        job.emit(events.FaultInjected("kill", rank=0), 1, "/trainers/0")
        job.failure(1)
    assert job.finish().failing_hosts() == []


async def test_a_real_escalation_is_one_story_from_the_worker_to_the_root(tmp_path, view):
    async def crash():
        raise ValueError("bad batch")

    inner = otp.Supervisor("inner", [otp.Worker("w", crash)], max_restarts=1)
    root = otp.Supervisor("root", [inner], strategy="escalate", decide=lambda exit: "escalate")
    with pytest.raises(otp.GaveUp):
        async with otp.open_tree(root, run_dir=tmp_path):
            await trio.sleep_forever()
    first, last = read_runs(tmp_path)[0].incident_log.recent
    assert first.recovered_at and [each.event for each in first.decisions] == ["restart_decided"]
    assert [(each.event, each.path) for each in last.decisions] == [
        ("supervisor_gave_up", "root/inner"),
        ("supervisor_gave_up", "root"),
    ]
    told = view("why", tmp_path)
    assert (
        told.index("What ended it") < told.index('raise ValueError("bad batch")') < told.index("What broke")
    )
    assert "1 of 1 in" in next(line for line in view("tree", tmp_path).splitlines() if "inner" in line)


def test_totals_outlast_the_incidents_that_are_kept(tmp_path, view):
    job = MadeUp(tmp_path, replicas=2)
    for _ in range(INCIDENTS_KEPT + 5):
        job.failure(1)
    run = job.finish()
    (group,) = run.incident_log.groups.values()
    assert (len(run.incident_log.recent), group.count, group.cost) == (INCIDENTS_KEPT, 1005, 2010)
    assert "#1 " in view("why", tmp_path, 1)
    view("why", tmp_path, 2, status=2)
    assert "otptorch logs" in view.errors
    view("report", tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 600_000


def test_the_curve_is_bounded_and_keeps_its_shape():
    curve = LossCurve()
    for step in range(100_000):
        curve.add(step, step, 2 * step)
    points = curve.points()
    assert 1000 <= len(points) <= 2000 and all(loss == 2 * step for _, step, loss in points)
    assert points[0][1] < 100 and points[-1][1] > 99_900


def test_a_restart_leaves_the_budget_when_its_window_has_passed(tmp_path):
    (job := MadeUp(tmp_path)).failure(1)
    run = job.finish()
    node = run.nodes["job/replica-1"]
    assert [node.restarts_used(run.started + seconds) for seconds in (59, 61)] == [1, 0]


def test_a_standbys_failure_is_told_and_costs_its_replica_nothing(tmp_path):
    (job := MadeUp(tmp_path)).train(2)
    job.emit(events.ChildExited("crash", Exited(1)), 1, "/standby")
    job.emit(events.RestartDecided("standby", ["standby"], 0, 3, 0.0, False), 1, "")
    job.emit(events.ChildStarted(), 1, "/standby")
    job.emit(events.ChildExited("normal", None), 1, "/standby")
    job.train(2)
    run = job.finish()
    (incident,) = run.incident_log.recent
    assert (str(incident.culprit), incident.recovered_at, incident.cost) == (
        "job/replica-1/standby",
        incident.at,
        0,
    )
    assert run.jobs["job"].seconds(run.end) == {"training": 12}


def test_a_replica_that_heals_between_syncs_is_back_before_its_quorum(tmp_path):
    (job := MadeUp(tmp_path)).train(2)
    job.leave(1)
    job.incident(1)
    job.restart(1)
    job.start(1)
    job.train(3)
    job.emit(events.HealFinished(0, 5, 1, 1.0, {"transfer": 1.0}), 1)
    job.train(1)
    job.quorum(0, 1, 2)
    (incident,) = job.finish().incident_log.recent
    assert (incident.recovered_at - incident.at, incident.heal.donor) == (3, 0)
    assert incident.lost == {"discarded": 0, "joining": 2, "healing": 1}


def test_an_outage_costs_while_it_goes_on(tmp_path):
    job = MadeUp(tmp_path)
    job.train(3)
    job.leave(1)
    job.incident(1)
    job.restart(1)
    job.emit(events.AllocationWaiting("Resources"), 1, "")
    history = History(Reader(tmp_path))
    for cost in (10, 20):
        job.train(10)
        assert [incident.cost for incident in history.refresh()[-1].incident_log.recent] == [cost]
    job.rejoin(1)
    assert [incident.cost for incident in history.refresh()[-1].incident_log.recent] == [20]


def test_a_thinned_job_ends_at_its_own_last_step(tmp_path):
    (job := MadeUp(tmp_path)).train(3)
    job.step = 9
    assert job.finish().jobs["job"].step == 9


def test_a_cause_from_a_later_release_is_still_an_incident(tmp_path, view):
    MadeUp(tmp_path).failure(1)
    (file := tmp_path / "events.jsonl").write_text(
        file.read_text().replace('"kind":"signal"', '"kind":"quake"')
    )
    assert "failed (quake" in view("why", tmp_path) and not view.errors


def test_output_is_found_by_the_host_of_its_own_attempt(tmp_path, view):
    job = MadeUp(tmp_path, replicas=1)
    job.attempts[0] = 2
    job.emit(events.ChildStarted(rank=0, host="new", pid=7), 0, "/trainers/0")
    for attempt in (1, 2):
        file = output_file(tmp_path, job.run_id, "job/replica-0/trainers/0", attempt)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"attempt {attempt}\n")
    for host, attempt in {"n0": 1, "new": 2}.items():
        assert view("logs", tmp_path, "--output", "--host", host).split("] ")[1:] == [f"attempt {attempt}\n"]


def test_a_permanent_child_that_keeps_returning_is_named(tmp_path, view):
    with pytest.raises(otp.GaveUp):
        otp.run(otp.Supervisor("root", [otp.Worker("w", trio.sleep, 0)]), run_dir=tmp_path, console=False)
    assert "root/w ended, though it is permanent" in view("why", tmp_path)


def test_a_script_whose_first_rank_has_only_just_started_can_be_shown(tmp_path, view):
    start = {"v": 1, "timestamp": "2026-03-01T00:00:00Z", "event": "child_started", "replica": 0, "rank": 0}
    (tmp_path / "events.jsonl").write_text(json.dumps(start | {"path": "job/replica-0/trainers/0"}))
    assert "No training yet." in view("why", tmp_path)


def test_a_drain_with_no_limit_is_read_back(tmp_path):
    MadeUp(tmp_path).emit(drain := events.DrainStarted(math.inf, path="job"))
    (read,) = read_events(tmp_path, events.DrainStarted)
    assert describe(drain) == describe(read) == "job is draining, with no limit"


def test_children_that_fail_and_never_come_back_are_not_all_remembered():
    run = RunState()
    for number in range(3 * INCIDENTS_KEPT):
        run.apply(events.ChildExited("crash", Exited(1), path=f"root/task-{number}", attempt=1))
    incidents = [
        each for each in gc.get_objects() if type(each) is IncidentState and each.path[:9] == "root/task"
    ]
    assert run.incident_log.count == 3 * INCIDENTS_KEPT and len(incidents) < 1.1 * INCIDENTS_KEPT


def test_a_loss_that_overflows_is_still_drawn(tmp_path, view, recwarn):
    job = MadeUp(tmp_path, replicas=1)
    for step, loss in enumerate([1.0, 1.7e308, -1.7e308], 1):
        job.emit(events.StepCommitted(step, step, loss), 0)
    view("report", tmp_path)
    assert not [each for each in recwarn if each.category is RuntimeWarning]
