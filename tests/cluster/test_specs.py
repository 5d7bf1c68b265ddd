"""Allocators' settings, the ready specs, and what Slurm is handed."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import otptorch as otp
from otptorch.cli import main, make_parser
from otptorch.cli.options import allocator
from otptorch.cli.run import load_spec
from otptorch.cluster import Slurm, slurm_commands
from otptorch.runtime import dial
from tests.support import ROOT


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"partition": "a\nb"}, "one line of text"),
        ({"options": "--qos=high"}, "one word for each"),
        ({"options": ["--qos", "high"]}, "one word for each"),
        ({"options": ["-N4"]}, "sets -N itself"),
        ({"time": "4h"}, "Use a form such as"),
        ({"time": 90}, "one line of text"),
        ({"time": "3:30"}, "Raise time, or lower warning"),
        ({"inside": True, "partition": "gpu"}, "Leave them out"),
        ({"ship": "configs"}, "Use a list of paths"),
        ({"ship": ["nowhere"]}, "there is no .*nowhere to ship"),
        ({"spares": -1}, "0 or more"),
        ({"port": 70000}, "below 65536"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_cure(settings, words):
    with pytest.raises(otp.SpecError, match=words):
        Slurm(**settings)


@pytest.mark.parametrize("time", ["5", "4:01", "1:00:00", "0-1", "2-0:00:30", "UNLIMITED"])
def test_slurms_forms_of_time_are_taken(time):
    assert Slurm(time=time).time == time


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"address": "0.0.0.0"}, "cannot dial"),
        ({"address": "192.0.2.1"}, "Use an address of this host"),
        ({"interface": "nothing0"}, "one of: lo"),
    ],
)
def test_an_address_that_hosts_could_not_dial_is_refused(settings, words):
    with pytest.raises(otp.SpecError, match=words):
        Slurm(**settings).controller_address()


def test_set_gives_each_setting_its_type(capsys):
    settings = ["time=90", "gpus=8", "inside=false", 'options=["--qos=a=b"]', "boot-timeout=1.5"]
    options = make_parser().parse_args(["demo", "--on", "slurm", *(f"--set={each}" for each in settings)])
    assert allocator(options) == Slurm(time="90", gpus=8, options=["--qos=a=b"], boot_timeout=1.5)
    for setting, words in {"partiton=a": "Did you mean 'partition'", "gpus=many": "whole number"}.items():
        assert main(["launch", "--on", "slurm", "--set", setting, "--no-python", "true"]) == 2
        assert words in capsys.readouterr().err


def test_users_text_stays_text_in_the_batch_script(tmp_path):
    """A stand-in srun shows what the real one would be given."""
    srun = tmp_path / "srun"
    srun.write_text(
        f"#!{sys.executable}\nimport json, sys\njson.dump([sys.argv, input()], open('seen', 'w'))"
    )
    srun.chmod(0o700)
    python, secret = "/a b/$(touch x)'`touch y`\"", b'{"token": "$HOME `touch z`\\n"}'
    order = SimpleNamespace(credentials=secret, agent_argv=lambda path: [python, path])
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["bash"], input=Slurm().script(order), cwd=tmp_path, env=env, check=True)
    argv, given = json.loads((tmp_path / "seen").read_text())
    assert (argv[-2:], given.encode()) == ([python, "-"], secret)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["seen", "srun"]


def test_suspects_are_excluded_beside_the_users_own():
    order = SimpleNamespace(tag="tag", name="tag-1", exclude={"n7"})
    assert Slurm(options=["--exclude=old[1-4]"]).arguments(order, 0)[-1] == "--exclude=old[1-4],n7"


def test_gpus_are_asked_for_beside_other_resources():
    order, slurm = SimpleNamespace(tag="tag", name="tag-1", exclude=set()), Slurm(options=["--gres=tmp:1G"])
    assert slurm.arguments(order, 8)[-1] == "--gres=tmp:1G,gpu:8"


def test_new_jobs_do_not_inherit_the_controllers_own(monkeypatch):
    ours = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_CPU": "9", "CUDA_VISIBLE_DEVICES": "", "SQUEUE_USERS": "x"}
    for name, value in (ours | {"SLURM_CONF": "c", "SBATCH_ACCOUNT": "a"}).items():
        monkeypatch.setenv(name, value)
    assert os.environ.keys() - slurm_commands.outside_any_job().keys() == ours.keys()


def test_on_amd_the_granted_gpus_are_not_filtered_twice(monkeypatch, tmp_path):
    for name in ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "2,3")
    for driver, left in ((tmp_path / "absent", "2,3"), (tmp_path, None)):
        monkeypatch.setattr(dial, "_AMD_DRIVER", driver)
        dial._settle_gpu_variables()
        assert (os.environ["ROCR_VISIBLE_DEVICES"], os.environ.get("CUDA_VISIBLE_DEVICES")) == ("2,3", left)


def test_the_ready_spec_for_slurm(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = ROOT / "supervisors/llama3_8b_slurm.py"
    job, faults = load_spec(str(path)), load_spec(f"{path}:with_faults").faults
    assert (job.replicas, job.ranks, job.sync.every, job.faults) == (4, 8, 20, None)
    assert (faults.every, list(faults.kinds)) == (180, ["abort"])
    order = SimpleNamespace(tag="tag", name="tag-1", exclude=set())
    wanted = {"--nodes=1", "--gres=gpu:8", "--no-requeue", "--signal=USR1@180", "--mem=0"}
    assert wanted <= set(replace(job.on, procs=8).arguments(order, job.on.gpus))
    assert job.on.warning > job.shutdown
