"""What SkyPilot is handed, and how its errors are read, without it. test_skypilot.py has the real one."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import otptorch as otp
from otptorch.cli.run import load_spec
from otptorch.cluster import AllocationError, Order, SkyPilot
from otptorch.cluster.skypilot import cluster_name
from tests.support import ROOT

TAG = "otp-20260101-120000-ab12"
# In the words of SkyPilot 0.14.1.
TAKEN = "Failed to acquire resources in all zones in us-east-1 for {AWS()}."
NO_QUOTA = "Found no quota for p5.48xlarge spot instances in region us-east-2 in AWS."


def order(python="python", exclude=(), number=1):
    return Order(
        tag=TAG,
        name=f"{TAG}-{number}",
        exclude=frozenset(exclude),
        credentials=b'{"token": "hush"}',
        python=python,
        shared=None,
        waiting=None,
        started=None,
        preempted=None,
    )


def test_settings_become_a_task_that_takes_its_cluster_down():
    extra = {"resources": {"disk_size": 512}, "envs": {"A": "yes: no\n#"}, "workdir": Path("src")}
    on = SkyPilot(
        infra="gcp",
        accelerators="H100",
        cpus="32+",
        memory=256,
        spot=True,
        image="docker:torch",
        setup="make",
        file_mounts={"/data": Path("data")},
        task=extra,
    )
    task = on.fitted(hosts=2, procs=8).task_for(order())
    assert "hush" not in json.dumps(task)
    assert task.pop("setup").endswith("\nmake") and task.pop("run")
    assert task == {
        "name": "otptorch",
        "num_nodes": 2,
        "resources": {
            "infra": "gcp",
            "accelerators": "H100:8",
            "cpus": "32+",
            "memory": 256,
            "use_spot": True,
            "image_id": "docker:torch",
            "disk_size": 512,
            "autostop": {"idle_minutes": 2, "down": True, "wait_for": "jobs"},
        },
        "file_mounts": {"/data": "data"},
        "envs": {"A": "yes: no\n#"},
        "workdir": "src",
    }
    assert extra["resources"] == {"disk_size": 512}


@pytest.mark.parametrize(
    ("settings", "resources"),
    [
        ({}, {}),
        ({"accelerators": "L4"}, {"accelerators": "L4:2"}),
        ({"accelerators": "L4", "gpus": 4}, {"accelerators": "L4:4"}),
        ({"accelerators": "L4:8"}, {"accelerators": "L4:8"}),
    ],
)
def test_each_process_gets_an_accelerator_unless_told_otherwise(settings, resources):
    on = SkyPilot(**settings, idle_minutes=None).fitted(hosts=1, procs=2)
    assert on.task_for(order())["resources"] == resources


def test_only_slurm_is_told_which_hosts_to_stay_off():
    theirs = {"config": {"slurm": {"sbatch_options": {"exclude": "n9"}}}}
    for infra, expected in (("Slurm/test", "n9,n1,n2"), ("aws", "n9"), (None, "n9")):
        task = SkyPilot(infra=infra, task=theirs).task_for(order(exclude=["n2", "n1"]))
        assert task["config"]["slurm"]["sbatch_options"] == {"exclude": expected}


def test_the_shell_becomes_the_agent_whatever_its_python_is_called(tmp_path):
    python = tmp_path / "a b;$(touch x)'"
    python.write_text('#!/bin/sh\necho "$$ $1 $PYTHONWARNINGS"; cat')
    python.chmod(0o755)
    (tmp_path / ".otptorch").mkdir()
    (credentials := tmp_path / ".otptorch/credentials").write_text("hush")
    script = "echo $$\n" + SkyPilot().task_for(order(f"~/{python.name}"))["run"]
    env = {"HOME": str(tmp_path), "PYTHONWARNINGS": "ignore"}
    shell, *rest = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, env=env, text=True).split()
    assert rest == [shell, "-c", "hush"]
    assert credentials.stat().st_mode & 0o777 == 0o600 and not (tmp_path / "x").exists()


def test_names_carry_the_tag_and_differ_within_what_any_cloud_keeps():
    names = [cluster_name(order(number=number)) for number in range(1, 1000)]
    assert all(f"-{TAG}-" in name for name in names)
    assert len({name[:16] for name in names}) == len(names)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"infra": "aws\nrun: x"}, "one line"),
        ({"cpus": 0}, "cpus is 0"),
        ({"spot": "yes"}, "True or False"),
        ({"setup": ["make"]}, "one string"),
        ({"idle_minutes": 0}, "idle_minutes is 0"),
        ({"gpus": 8}, "accelerators='H100'"),
        ({"gpus": 4, "accelerators": "H100:8"}, "conflicts"),
        ({"file_mounts": ["data"]}, "must be a mapping"),
        ({"task": {"envs": {"A": object()}}}, "must be a mapping"),
        ({"task": {"config": {"slurm": 1}}}, "config.slurm in task is 1"),
        ({"task": {"num_nodes": 2}}, "use hosts="),
        ({"task": {"resources": {"autostop": False}}}, "use idle_minutes="),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cure(settings, words):
    with pytest.raises(otp.SpecError, match=words):
        SkyPilot(**settings)


def test_skypilots_python_is_the_one_beside_its_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(otp.SpecError, match="no `sky` on PATH"):
        SkyPilot().scope()
    (real := tmp_path / "env/sky").parent.mkdir()
    real.touch(0o755)
    (tmp_path / "sky").symlink_to(real)
    assert SkyPilot().scope() == {"sky_python": str(tmp_path / "env/python3")}


async def test_a_python_without_skypilot_says_so(no_leftovers):
    with pytest.raises(AllocationError, match="No module named 'sky'"):
        await SkyPilot.reap(TAG, SkyPilot(sky_python=sys.executable).scope())


def test_the_ready_spec_is_what_it_says(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "supervisors")
    job = load_spec(f"{ROOT}/supervisors/llama3_8b_skypilot.py:with_faults")
    task = job.on.fitted(hosts=job.hosts_per_replica, procs=job.procs_per_host).task_for(order())
    assert (job.replicas, task["num_nodes"], task["resources"]["accelerators"]) == (4, 1, "H100:8")
    assert (job.sync.every, job.faults.every, job.faults.kinds) == (20, 180, ["abort"])


class Unavailable(Exception):
    def __init__(self, words, history=()):
        super().__init__(words)
        self.failover_history = [Unavailable(each) for each in history]


class Cancelled(Exception):
    pass


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Gives the first answer to a launch that raises this error."""

    def first_answer(error, cached=None, real=None):
        def get(request):
            if request is error:
                raise error
            return request

        def status(names, refresh=None):
            value = real if refresh else cached
            return [SimpleNamespace(status=SimpleNamespace(value=value))] if value else []

        def say(kind, words):
            answers.append((kind, str(words)))
            ours.release()

        sky = Mock(get=get, status=status, launch=Mock(return_value=error))
        sky.exceptions = SimpleNamespace(ResourcesUnavailableError=Unavailable, RequestCancelled=Cancelled)
        monkeypatch.setitem(sys.modules, "sky", sky)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        answers = []
        ours = runpy.run_path(str(ROOT / "otptorch/cluster/skypilot_bridge.py"))["Launch"]("c1", say)
        ours.run({}, {})
        return answers[0]

    return first_answer


@pytest.mark.parametrize(
    "words",
    [
        "Failed to provision on cloud Kubernetes due to invalid cloud config: Invalid pod_config.",
        "Failed to provision on cloud GCP due to invalid cloud credentials: RefreshError",
        f"{TAKEN}\nReason: InvalidCloudCredentials: Failed to fetch IAM instance profile data",
        NO_QUOTA,
    ],
    ids=["config", "gcp-credentials", "aws-credentials", "quota"],
)
def test_what_no_wait_can_cure_is_refused(launch, words):
    assert launch(Unavailable("Failed to provision", [words])) == ("refused", words)


def test_one_region_that_may_have_room_later_is_worth_a_wait(launch):
    kind, words = launch(Unavailable("Failed to provision", [TAKEN, NO_QUOTA]))
    assert (kind, words.strip()) == ("waiting", TAKEN)


@pytest.mark.parametrize(
    ("real", "kind"), [(None, "lost"), ("STOPPED", "lost"), ("INIT", "ended"), ("UP", "ended")]
)
def test_a_machine_that_is_taken_during_its_launch_is_lost(launch, real, kind):
    assert launch(RuntimeError("ssh failed"), cached="INIT", real=real)[0] == kind


def test_a_launch_that_someone_cancels_is_no_preemption(launch):
    assert launch(Cancelled())[0] == "ended"


def test_a_lost_controllers_cluster_is_taken_down_only_when_its_job_has_ended(monkeypatch, tmp_path):
    answers = [False, False, True]
    unasked_at_removal = []
    sky = Mock(get=lambda request: request, api_status=list, status=lambda: [SimpleNamespace(name="c1")])
    sky.job_status = lambda name, jobs: {7: Mock(is_terminal=lambda: answers.pop(0))}
    sky.down = lambda name: unasked_at_removal.append(len(answers))
    monkeypatch.setitem(sys.modules, "sky", sky)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    module = runpy.run_path(str(ROOT / "otptorch/cluster/skypilot_bridge.py"))
    module["BridgeServer"].serve.__globals__["_POLL_SECONDS"] = 0.01
    bridge, running = module["BridgeServer"](None), module["Launch"]("c1", print)
    running._running_job = 7
    bridge._launches["c1"] = running
    bridge._report_waits = list
    bridge.serve([])
    assert unasked_at_removal == [0]
