"""Nothing lost: saving, resuming and draining."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from otptorch.journal import causes
from otptorch.training import Checkpoints, DiLoCo, EveryStep
from otptorch.training.state.checkpoint.folder import complete
from tests.support import marked_processes, needs_namespaces, wait_for
from tests.training import probes
from tests.training.loops import finish, loop_job

pytestmark = pytest.mark.long

SAMPLE = Path(__file__).parent.parent / "data/checkpoint-v1"


def saved(folder):
    return sorted(path.name for path in (folder / "ckpt").glob("[!.]*"))


def assert_resumed_whole(folder, step):
    keys = ["weights", "lr", "outer", "inner", "others"]
    given, taken = (
        [[e[key] for key in keys] for e in probes.notes(folder, kind) if e["step"] == step]
        for kind in ("given", "taken")
    )
    assert taken and all(state == given[0] for state in taken)  # The first to be given is the save.
    synced = {e["weights"] for e in probes.notes(folder, "synced") if e["step"] == step}
    assert synced == {state[0] for state in taken}


def test_after_every_replica_or_the_controller_dies_training_resumes_from_the_newest_whole_checkpoint(
    otptorch,
):
    job = loop_job(
        replicas=2, sync=DiLoCo(4), checkpoints=Checkpoints(otptorch.folder / "ckpt", every=10, keep=2)
    )
    run = otptorch(job)
    run.wait_for("checkpoint_saved", step=32)
    assert [event.step for event in run.events("checkpoint_saved")][:3] == [12, 20, 32]
    pids = [run.pid(0), run.pid(1)]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, signum)
    restored = run.wait_for("checkpoint_restored")
    assert len(restored.phases) == 6 and restored.phases["start"] > 0 < restored.phases["transfer"]
    assert restored.step >= 32
    assert run.wait_for("step_committed", after=restored).step == restored.step + 4
    assert_resumed_whole(run.folder, restored.step)

    run.process.kill()
    wait_for(lambda: not marked_processes())
    newest = max(int(name[5:]) for name in saved(run.folder) if name.startswith("step-"))
    (
        run.folder / "ckpt/step-00999999"
    ).mkdir()  # As a save killed half-way might leave, on another tool's plan.
    (run.folder / "ckpt/partial-1-0-1").mkdir()
    earlier_reads = probes.notes(run.folder, "read")
    rerun = otptorch(job)
    again = rerun.wait_for("checkpoint_restored", where=lambda event: event.run_id != restored.run_id)
    both = rerun.wait_for("quorum_changed", participants=[0, 1], after=again)
    commit = rerun.wait_for("step_committed", after=both)
    rerun.wait_for("step_committed", where=lambda event: event.step > commit.step, after=commit)
    finish(rerun)
    assert again.step == newest
    last = rerun.events("job_finished")[-1].step
    assert saved(run.folder)[-2:] == [f"step-{last:08}", "step-00999999"] and len(saved(run.folder)) == 3

    # The data carries on too. The last save may be a rescue from the middle of a round, which holds the
    # steps of its writer alone. So only what was read before the last sync is sure to have been kept.
    last_sync = rerun.wait_for("step_committed", after=again).step - 4
    kept = {
        sample
        for read in earlier_reads
        if read["step"] <= (restored.step if read["pid"] in pids else last_sync)
        for sample in read["ids"]
    }
    later_reads = probes.notes(run.folder, "read")[len(earlier_reads) :]
    assert later_reads and all(kept.isdisjoint(read["ids"]) for read in later_reads)
    # Nor is anything passed over: what was first read after that sync comes again, unless the save holds it.
    next_reads = [
        read["ids"] for read in earlier_reads if read["step"] == last_sync + 1 and read["pid"] not in pids
    ]
    missing = [ids for ids in next_reads if ids not in [read["ids"] for read in later_reads]]
    assert len(missing) == (newest > last_sync)


def test_without_a_snapshot_or_a_checkpoint_lost_state_is_a_loud_failure(otptorch):
    run = otptorch(loop_job(replicas=1, snapshots=False))
    run.wait_for("step_committed", step=5)
    os.kill(run.pid(0), signal.SIGKILL)
    assert "training state is lost" in run.wait(1)
    assert isinstance(run.events("incident")[-1].cause, causes.LostState)
    assert run.events("step_committed", attempt=2) == [] and len(run.events("allocation_granted")) == 1


@pytest.mark.parametrize(
    ("how", "sync", "status"),
    [("SIGINT", EveryStep(), 130), ("SIGUSR1", DiLoCo(7), 138), ("stop", DiLoCo(7), 0)],
)
@pytest.mark.sampled
def test_a_drain_ends_at_an_agreed_step_with_a_save(otptorch, how, sync, status):
    run = otptorch(loop_job(sync=sync, checkpoints=Checkpoints(otptorch.folder / "ckpt")))
    run.wait_for("step_committed")
    if how == "stop":
        assert run.command("stop").stdout == "stopping\nstopped\n"
    else:
        os.killpg(run.process.pid, getattr(signal, how))  # The whole group, as a terminal does.
    console = run.wait(status)
    (step,) = {run.events("step_committed", replica=replica)[-1].step for replica in range(3)}
    assert step % sync.every == 0 and saved(run.folder) == [f"step-{step:08}"]
    assert [(event.status, event.step) for event in run.events("job_finished")] == [("stopped", step)]
    assert "Traceback" not in console and run.events("incident") == probes.notes(run.folder, "ended") == []
    assert run.events("child_exited")[-2].path == "job/lighthouse"


@pytest.mark.thorough
def test_a_scheduler_that_signals_every_process_still_gets_its_slow_save(otptorch):
    def before(replica):
        from otptorch.training.state.checkpoint import folder

        publish = folder.publish
        # Longer than the default grace of a process.
        folder.publish = lambda *args: time.sleep(6) or publish(*args)

    checkpoints = Checkpoints(otptorch.folder / "ckpt")
    run = otptorch(
        loop_job({"workers": 1, "before": before}, replicas=2, checkpoints=checkpoints, shutdown=100)
    )
    run.wait_for("step_committed", step=3)
    for process in [psutil.Process(run.process.pid), *marked_processes()]:
        process.terminate()
    run.wait(143)
    assert (
        saved(run.folder)[-1] == f"step-{run.events('job_finished')[0].step:08}"
        and run.events("incident") == []
    )


@pytest.mark.thorough
def test_a_signal_to_one_rank_drains_its_whole_replica_at_one_step(otptorch):
    run = otptorch(loop_job(replicas=2, procs_per_host=2, max_restarts=0, max_reallocations=0))
    run.wait_for("step_committed", replica=1)
    pids = [run.pid(1, rank) for rank in (0, 1)]
    os.kill(pids[1], signal.SIGTERM)
    run.wait_for("heal_finished", replica=1)
    run.command("stop")
    run.wait()
    last = {max(e["step"] for e in probes.notes(run.folder, "read") if e["pid"] == pid) for pid in pids}
    assert last == {run.events("step_committed", replica=1, attempt=1)[-1].step}
    assert run.events("incident") == [] and len(run.events("allocation_granted", replica=1)) == 2


@pytest.mark.thorough
def test_a_full_disk_stops_neither_training_nor_supervision_but_fails_the_last_save(otptorch):
    # A real file system of 64 KiB, in a mount namespace of its own, for the checkpoints and the journal.
    script = 'mkdir -p run && mount -t tmpfs -o size=64k tmpfs run && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    needs_namespaces()

    def during(replica):
        if (replica.index, replica.attempt, replica.steps_done) == (1, 1, 250):
            os._exit(1)

    checkpoints = Checkpoints(otptorch.folder / "run/ckpt", every=100)
    loop = {"steps": 300, "during": during, "ballast": 100_000}
    console = otptorch(loop_job(loop, replicas=2, checkpoints=checkpoints), prefix=prefix).wait(1)
    assert "could not save step 100" in console and "the journal lost" in console
    assert "restarting replica-1 in place" in console and "step 300 was not saved" in console


def test_a_checkpoint_of_format_1_opens_whole(otptorch):
    shutil.copytree(SAMPLE, otptorch.folder / "ckpt")
    run = otptorch(
        loop_job({"steps": 12}, replicas=2, sync=DiLoCo(4), checkpoints=Checkpoints(otptorch.folder / "ckpt"))
    )
    run.wait()
    expected = json.loads((SAMPLE / "expected.json").read_text())
    assert {key: probes.notes(run.folder, "taken")[0][key] for key in expected} == expected
    assert [(event.step, event.batches) for event in run.events("step_committed")] == [(12, 12), (12, 12)]


def test_a_run_of_an_earlier_release_resumes_whole(otptorch):
    def turns_of_step_4():
        turns = map(json.loads, (otptorch.folder / "turns.jsonl").read_text().splitlines())
        return {(replica, rank): (state, batch) for step, replica, rank, state, batch in turns if step == 4}

    shutil.copytree(SAMPLE.with_name("run-7ae5578"), otptorch.folder, dirs_exist_ok=True)
    stored = turns_of_step_4()
    (otptorch.folder / "turns.jsonl").unlink()
    run = otptorch("run", "spec.py", env={"STEPS": "8"})
    run.wait()
    # Replica 0 wrote the checkpoint, so all have its optimizer. Each has its own place in the data.
    expected = {
        (replica, rank): (stored[0, rank][0], batch) for (replica, rank), (_, batch) in stored.items()
    }
    assert len(expected) == 4 and turns_of_step_4() == expected
    assert [event.step for event in run.events("job_finished")] == [6, 8]
    assert list(complete(run.folder / "saves")) == [4, 8]


@pytest.mark.thorough
def test_a_drain_cuts_short_a_round_that_would_outlast_its_grace(otptorch):
    checkpoints = Checkpoints(otptorch.folder / "ckpt")
    run = otptorch(loop_job(replicas=2, sync=DiLoCo(10**6), checkpoints=checkpoints, shutdown=8))
    wait_for(lambda: len({entry["replica"] for entry in probes.notes(run.folder, "read")}) == 2)
    run.command("stop")
    run.wait()
    last = max(entry["step"] for entry in probes.notes(run.folder, "read"))
    assert saved(run.folder) == [f"step-{last:08}"] and run.events("stop_overdue") == []
