"""The GPU check, and what a job does with its verdict. The faults are the stand-in's."""

import threading
from dataclasses import dataclass

import pytest

import otptorch as otp
from otptorch.cluster import Allocator, Local
from otptorch.journal.causes import BadGpu
from otptorch.native.gpu.check import Demands, check_gpus
from otptorch.native.gpu.errors import Unavailable
from otptorch.training import Script, TrainingJob
from otptorch.training.control import gpu_check
from tests.native.support import STAND_IN_GPU
from tests.support import events

pytestmark = pytest.mark.usefixtures("no_leftovers")


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("no device", "(100)"),
        ("illegal address", "(700)"),
        ("flipped bit", "read back wrong"),
        ("stuck", "did not finish"),
        ("leak", "MiB are free, and 512 should be"),
    ],
)
def test_each_fault_is_found(either_stand_in, fault, problem):
    demands = Demands(least_free=0.5, patience=0.02)
    assert [each.problem for each in check_gpus(demands)] == [""]
    either_stand_in.turn_on(fault)
    [finding] = check_gpus(demands)
    assert problem in finding.problem


def test_memory_that_comes_back_in_time_is_no_fault(stand_in):
    stand_in.turn_on("leak")
    (timer := threading.Timer(0.05, stand_in.turn_off, ["leak"])).start()
    [finding] = check_gpus(Demands(least_free=0.5, patience=60))
    timer.join()
    assert finding.problem == "" and finding.free > finding.total / 2


def test_a_host_that_has_lost_one_of_its_gpus_fails(stand_in, tmp_path):
    with pytest.raises(otp.GaveUp, match="sees 1 of the 2 GPUs granted"):
        otp.run(job(on=Local(gpus=2), max_reallocations=0), run_dir=tmp_path)
    assert not events(tmp_path, "child_started", rank=0)


def test_hidden_gpus_are_not_checked(stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(Unavailable, match="hides every GPU"):
        check_gpus(Demands())


def job(command="true", **options):
    """A shell command as the only rank, so that nothing imports torch but the store."""
    script = Script("sh", "-c", command, kind="program")
    return TrainingJob("job", script, **{"replicas": None, "max_reallocations": 1} | options)


def test_memory_is_demanded_only_of_gpus_that_are_ours_alone(monkeypatch):
    @dataclass(frozen=True)
    class Scheduler(Allocator):
        allocate = None

    def demands(on, replicas):
        found = gpu_check.demands_for(TrainingJob("job", print, on=on, replicas=replicas), {"gpu": 0.6}, 0)
        return found.least_free, dict(found.free_by_device)

    monkeypatch.setattr(gpu_check, "visible_gpus", lambda: ("CUDA_VISIBLE_DEVICES", ["0", "1"]))
    assert demands(Scheduler(), 3) == (0.5, {"gpu": 0.5})
    assert demands(Local(), 2) == (0, {"gpu": 0.5})
    assert demands(Local(), 3) == (0, {})


def test_a_gpu_that_a_crash_has_broken_costs_the_allocation_and_no_more_restarts(stand_in, tmp_path):
    with pytest.raises(otp.GaveUp, match="bad GPU"):
        otp.run(job('touch "$STAND_IN_DIR/flipped bit"; exit 1', max_restarts=50), run_dir=tmp_path)
    [checked] = events(tmp_path, "gpu_checked")
    assert list(checked.free) == [STAND_IN_GPU]
    crash, *refusals = events(tmp_path, "incident")
    assert crash.cause.code == 1
    assert [each.cause for each in refusals] == [
        BadGpu(STAND_IN_GPU, "a copy through its memory read back wrong")
    ] * 2
    assert refusals[0].culprit.host and len(events(tmp_path, "allocation_granted")) == 2
    assert len(events(tmp_path, "child_started", rank=0)) == 1


@pytest.mark.parametrize(("fault", "message"), [("crash", "killed by SIGABRT"), ("hang", "did not answer")])
def test_a_driver_that_takes_its_caller_down_is_a_bad_gpu(stand_in, tmp_path, monkeypatch, fault, message):
    if fault == "hang":
        monkeypatch.setattr(gpu_check, "ANSWER_SECONDS", 1)
    stand_in.turn_on(fault)
    with pytest.raises(otp.GaveUp):
        otp.run(job(max_reallocations=0), run_dir=tmp_path)
    [incident] = events(tmp_path, "incident")
    assert isinstance(incident.cause, BadGpu) and message in incident.cause.message


@pytest.mark.parametrize(("platform", "check"), [("none", True), ("cuda", False)])
def test_nothing_is_started_without_a_gpu_or_when_turned_off(
    stand_in, tmp_path, monkeypatch, platform, check
):
    monkeypatch.setenv("OTPTORCH_GPU", platform)
    stand_in.turn_on("crash")
    # A store would import torch.
    monkeypatch.setattr("otptorch.training.control.coordinator.Coordinator.store", None)
    otp.run(job(check_gpus=check), run_dir=tmp_path)
    assert events(tmp_path, "child_started", rank=0) and not events(tmp_path, "gpu_checked")
