"""Allocators' settings, the ready specs, and what Slurm is handed."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import trio

import otptorch as otp
from otptorch.cli import main, make_parser
from otptorch.cli.options import allocator
from otptorch.cli.run import load_spec
from otptorch.cluster import AllocationError, Slurm, slurm_commands
from otptorch.runtime import dial
from tests.support import ROOT


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"partition": "a\nb"}, "one line of text"),
        ({"options": "--qos=high"}, "one word for each"),
        ({"options": ["--qos", "high"]}, "one word for each"),
        ({"options": ["-N4"]}, "sets -N itself"),
        ({"options": ["--comment=mine"]}, "sets --comment itself"),
        ({"options": ["--test-only"]}, "could not follow"),
        ({"options": ["--clusters=far"]}, "Export SLURM_CLUSTERS"),
        ({"options": ["-xn1"]}, "as --exclude=NODES"),
        ({"srun_options": "--mpi=none"}, "srun_options is .* one word for each"),
        ({"srun_options": ["--ntasks=8"]}, "sets --ntasks itself"),
        ({"warning": 86400}, "65535 seconds or fewer"),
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


@pytest.mark.parametrize("time", ["5", "4:01", "1:00:00", "0-1", "2-0:00:30", "UNLIMITED", "infinite", "0"])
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
    mounts = "--container-mounts=/a b:/$(touch w)"
    slurm = Slurm(options=["--qos=high", mounts], srun_options=["--mpi=none"])
    subprocess.run(["bash"], input=slurm.script(order), cwd=tmp_path, env=env, check=True)
    argv, given = json.loads((tmp_path / "seen").read_text())
    assert (argv[-4:], given.encode()) == ([mounts, "--mpi=none", python, "-"], secret)
    assert "--export=ALL" in argv
    assert sorted(path.name for path in tmp_path.iterdir()) == ["seen", "srun"]


def test_the_agents_last_words_become_the_comment_and_the_log_is_kept(tmp_path):
    for name, line in {
        "srun": "echo no torch; echo srun: error; exit 3",
        "scontrol": 'echo "$3" >said',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o700)
    script = Slurm().script(SimpleNamespace(credentials=b"{}", agent_argv=list))
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as output:
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        assert subprocess.run(["bash"], input=script, cwd=tmp_path, env=env, stderr=output).returncode == 3
    assert (tmp_path / "said").read_text().strip() == "Comment=no torch"
    assert log.read_text().startswith("earlier\nno torch\n")


def test_the_batch_script_itself_runs_in_no_container():
    order = SimpleNamespace(tag="tag", name="tag-1", exclude=set())
    options = ["--container-image=a.sqsh", "--no-container-mount-home", "--container=/oci", "--contiguous"]
    assert set(options) & set(Slurm(options=options).arguments(order, 0)) == {"--contiguous"}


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


def test_a_users_defaults_neither_hide_jobs_nor_send_them_astray(monkeypatch):
    dropped = {"SCANCEL_STATE", "SINFO_PARTITION", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_CLUSTERS"}
    for name in (*dropped, "SBATCH_WAIT_ALL_NODES"):
        monkeypatch.setenv(name, "far")
    env = slurm_commands.outside_any_job()
    assert os.environ.keys() - env.keys() == dropped and env["SLURM_CLUSTERS"] == "far"


def test_slurm_writes_no_file_unless_asked():
    order = SimpleNamespace(tag="tag", name="tag-1", exclude=set())
    for options, output in (([], "--output=/dev/null"), (["--output=log"], "--output=log")):
        assert [word for word in Slurm(options=options).arguments(order, 0) if "--out" in word][-1] == output


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Makes a line of shell one of Slurm's commands. The real ones are off the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, line):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o700)

    return install


def submit():
    order = SimpleNamespace(tag="t", name="t-1", id="", exclude=set(), credentials=b"", agent_argv=list)
    trio.run(Slurm()._submit, order, [])
    return order.id


@pytest.mark.parametrize("answer", ["12", "12;far", "Note: 3 jobs\n12\nHours left: 40"])
def test_the_jobs_number_is_found_among_a_sites_remarks(stand_in, answer):
    stand_in("sbatch", f"echo '{answer}'")
    assert submit() == "12"


def test_an_answer_without_a_job_is_a_refusal(stand_in):
    stand_in("sbatch", "true")
    with pytest.raises(AllocationError, match="named no job"):
        submit()


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("Batch job submission failed: Message receive failure", slurm_commands.SlurmUnavailable),
        ("Socket timed out on send/recv operation", slurm_commands.SlurmUnavailable),
        ("Name an account, and try again", AllocationError),
    ],
)
def test_an_outage_is_told_from_a_refusal(stand_in, words, kind):
    stand_in("sbatch", f"echo '{words}' >&2; exit 1")
    with pytest.raises(AllocationError) as error:
        trio.run(slurm_commands.run, "sbatch")
    assert error.type is kind


def test_one_partitions_limit_does_not_end_a_job_that_has_another():
    assert Slurm(partition="short")._is_hopeless("PartitionTimeLimit")
    assert not Slurm(partition="short,long")._is_hopeless("PartitionTimeLimit")
    assert not Slurm(partition="short")._is_hopeless("QOSMaxGRESPerUser")


def test_held_jobs_are_reaped_too(stand_in, tmp_path):
    stand_in("squeue", "echo '1|RESV_DEL_HOLD|||\n2|COMPLETED|n1||\n3|PENDING|||'")
    stand_in("scancel", f'echo "$@" >{tmp_path}/cancelled')
    assert trio.run(Slurm.reap, "tag", {}) == 2
    assert (tmp_path / "cancelled").read_text() == "--quiet 1 3\n"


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
    wanted = {"--nodes=1", "--gres=gpu:8", "--no-requeue", "--signal=USR1@960", "--exclusive"}
    assert wanted <= set(replace(job.on, procs=8).arguments(order, job.on.gpus))
    assert job.on.warning > job.shutdown
