"""Journals whose events come late or twice, as they do after a controller's takeover."""

import pytest

from otptorch.journal import events, read_events
from otptorch.views.console import Console
from otptorch.views.display.terminal import Terminal
from tests.views.journals import MadeUp


def commit(job, replica, steps):
    for step in steps:
        job.emit(events.StepCommitted(step, step, 1 / step, samples=10 * step), replica)


def steps_of(points):
    return [point.step for point in points]


@pytest.mark.parametrize("first_missed", [11, 9], ids=["late", "late and twice"])
@pytest.mark.parametrize("stood_still", [0, 100])
def test_missed_steps_make_one_line_and_only_a_true_stall(tmp_path, first_missed, stood_still):
    (job := MadeUp(tmp_path)).train(10)
    job.now += 30 + stood_still
    job.take_over()
    for replica in job.participants:
        commit(job, replica, range(first_missed, 41))
    job.step = 40
    job.train(2)
    run = job.finish()
    state = run.jobs["job"]
    assert steps_of(state.curve()) == list(range(1, 43))
    assert [point.loss for point in state.curve()] == pytest.approx([1 / step for step in range(1, 43)])
    seconds = state.seconds(run.end)
    assert (state.pace, seconds["training"], seconds.get("stalled", 0)) == (1, 3 * 42, 3 * stood_still)


def test_a_late_commit_takes_no_view_back(tmp_path, view):
    job = MadeUp(tmp_path, replicas=2)
    commit(job, 0, [1, 2, 3])
    commit(job, 1, [1, 2])
    assert "Step 3, 30 samples, loss 1.000 -> 0.333" in view("why", tmp_path)


@pytest.mark.parametrize("how", ["restored", "restarted", "in one process"])
def test_a_job_that_truly_goes_back_is_followed(tmp_path, how):
    (job := MadeUp(tmp_path, replicas=2)).train(3)
    job.emit(events.NumbersLogged(3, {"accuracy": 0.3}, path="job"))
    if how == "restored":
        job.emit(events.CheckpointRestored(0, 3), 0)
    elif how == "restarted":
        job.take_over()
        job.start(0)
        job.start(1)
    commit(job, 0, [1, 2])
    commit(job, 1, [1, 2])
    job.emit(events.NumbersLogged(2, {"accuracy": 0.2}, path="job"))
    job.step = 2
    state = job.finish().jobs["job"]
    assert (steps_of(state.curve()), state.numbers["accuracy"].latest) == ([1, 2, 3, 1, 2], 0.2)


def test_numbers_that_come_again_are_drawn_once(tmp_path):
    (job := MadeUp(tmp_path)).train(3)
    for step in (1, 2, 3, None, 2, 3, 4, 5, 4):
        if step is None:
            job.take_over()
        else:
            job.emit(events.NumbersLogged(step, {"accuracy": step / 10}, path="job"))
    series = job.finish().jobs["job"].numbers["accuracy"]
    assert (steps_of(series.curve.points()), series.latest) == ([1, 2, 3, 4, 5], 0.5)


def test_what_a_rank_has_told_two_controllers_counts_once(tmp_path):
    (job := MadeUp(tmp_path, replicas=1)).train(10)
    for _ in range(2):
        job.emit(events.CheckpointRestored(6, 4), 0)
        job.emit(events.StepSkipped(7, "its loss is not finite"), 0)
        job.take_over()
    job.start(0)
    job.emit(events.CheckpointRestored(6, 1), 0)
    run = job.finish()
    assert (run.steps_discarded, run.counts[events.StepSkipped]) == (5, 1)


def test_a_successors_console_does_not_pass_its_part_off_as_the_whole_run(tmp_path, capsys):
    (job := MadeUp(tmp_path)).failure(1)
    earlier = job.seq
    job.take_over()
    job.finish()
    terminal = Terminal()
    console = Console(terminal, 1, "runs/job")
    for event in list(read_events(tmp_path))[earlier:]:
        console(event)
    terminal.close()
    summary, hint = capsys.readouterr().out.splitlines()[-2:]
    assert summary.endswith("0 failures, 0 restarts (all since the last takeover)")
    assert hint.endswith("otptorch why runs/job")
