"""`otptorch run`, and the ways in which a controller can end."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio

import otptorch as otp
from otptorch.cli import main
from otptorch.cli.run import load_spec
from otptorch.controller import control
from otptorch.training import TrainingJob
from tests.support import ROOT, marked_processes, wait_for
from tests.test_public import commands

STUBBORN = """
import itertools, pathlib, subprocess
import otptorch as otp

def hold_the_gil(name):
    subprocess.Popen(["setsid", "sleep", "600"])
    pathlib.Path(name).touch()
    sum(itertools.repeat(0))

spec = otp.Supervisor("root", [otp.Process(name, hold_the_gil, name, shutdown=GRACE) for name in "ab"])
"""


def start_stubborn(otptorch, grace=0.3):
    (otptorch.folder / "spec.py").write_text(STUBBORN.replace("GRACE", str(grace)))
    run = otptorch("run", "spec.py")
    wait_for(lambda: (run.folder / "a").exists() and (run.folder / "b").exists())
    run.wait_for("child_started", path="root")
    return run


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_everything_in_reverse_order_without_a_traceback(otptorch, signum):
    run = start_stubborn(otptorch)
    run.process.send_signal(signum)
    assert "Traceback" not in run.wait(128 + signum) and marked_processes() == []
    assert [event.path for event in run.events("child_exited")] == ["root/b", "root/a", "root"]


@pytest.mark.parametrize("who", ["controller", "controller and agent"])
def test_sigkill_leaves_no_process_within_five_seconds(otptorch, who):
    run = start_stubborn(otptorch, grace=600)
    controller = psutil.Process(run.process.pid)
    for process in [*(controller.children() if who != "controller" else ()), controller]:
        process.kill()
    run.process.wait()
    assert wait_for(lambda: not marked_processes(), timeout=5)


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_a_second_ctrl_c_does_not_wait_for_the_grace_whatever_began_the_stop(otptorch, first):
    run = start_stubborn(otptorch, grace=600)
    run.process.send_signal(first)
    wait_for(lambda: run.process.send_signal(signal.SIGINT) or run.process.poll())
    run.wait(130)


@pytest.mark.thorough
def test_a_used_run_folder_is_appended_to_and_a_busy_one_refused(otptorch):
    run = start_stubborn(otptorch)
    refused = subprocess.run(run.process.args, cwd=run.folder, capture_output=True, text=True)
    assert refused.returncode == 2 and "Another controller" in refused.stderr
    assert run.command("stop").returncode == 0
    run.wait()
    first = (run.run_dir / "events.jsonl").read_text()
    (run.folder / "spec.py").write_text(
        "import otptorch as otp\njob = otp.Command('c', ['true'], restart='transient')"
    )
    otptorch("run", "spec.py:job").wait()
    both = (run.run_dir / "events.jsonl").read_text()
    assert both.startswith(first) and len({json.loads(line)["run_id"] for line in both.splitlines()}) == 2
    assert run.command("stop").returncode == 2


def test_a_live_controller_can_be_told_without_its_lock(tmp_path):
    with otp.start_tree(otp.Worker("idle", trio.sleep_forever), run_dir=tmp_path):
        assert wait_for(lambda: control.is_served(tmp_path), timeout=10)
        assert control.stacks(tmp_path) == {}
    assert not control.is_served(tmp_path)


@pytest.mark.parametrize(
    ("words", "env", "cure"),
    [
        ("stop . --wait nan", {}, "--wait"),
        ("launch --on slurm --nproc-per-node auto -m train", {}, "Use a number"),
    ],
)
def test_a_call_that_would_quietly_do_something_else_is_status_2(
    tmp_path, capsys, monkeypatch, words, env, cure
):
    monkeypatch.chdir(tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert main(words.split()) == 2 and cure in capsys.readouterr().err


def test_launch_knows_every_flag_of_torchrun():
    from torch.distributed.run import get_args_parser

    ours = commands()["launch"]._option_string_actions
    assert [flag for flag in get_args_parser()._option_string_actions if flag not in ours] == []


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("spec = otp.Supervisor('r', [], strategy='one_for_al')", "line 2: Supervisor 'r': unknown strategy"),
        ("spec = 1 / 0", "ZeroDivisionError"),
        ("spec = (", "SyntaxError"),
        ("x = 1", "has no spec"),
        ("a, b = otp.Supervisor('a'), otp.Supervisor('b')", "several specs: a, b"),
    ],
)
def test_a_wrong_spec_file_is_status_2(tmp_path, capsys, monkeypatch, source, words):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "s.py").write_text(f"import otptorch as otp\n{source}")
    assert main(["run", str(tmp_path / "s.py")]) == 2
    assert words in capsys.readouterr().err


def test_the_outermost_spec_is_chosen_from_a_file_with_a_byte_order_mark(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = (
        "import otptorch as otp\ninner = otp.Supervisor('inner')\nouter = otp.Supervisor('outer', [inner])\n"
    )
    (tmp_path / "s.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert load_spec(str(tmp_path / "s.py")).name == "outer"


@pytest.mark.parametrize("path", sorted((ROOT / "supervisors").glob("*.py")), ids=lambda path: path.name)
def test_the_ready_specs_are_valid(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(load_spec(str(path)), TrainingJob)


def test_the_controller_needs_no_torch():
    code = "import sys, otptorch.cli, otptorch.training, otptorch.cluster; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path.home()) == "False\n"
