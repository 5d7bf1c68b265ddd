"""`breakpoint()` in supervised processes: at the controller's terminal, and through `otptorch debug`."""

import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest
import trio

from otptorch.cli import main
from otptorch.controller.debugging import Keyboard
from otptorch.runtime.debuggers import UNATTENDED_SECONDS, Debuggers
from otptorch.runtime.remote_pdb import PdbAsks, PdbEntered, PdbLine
from tests.support import OTPTORCH, PATIENCE, wait_for

EVERY_WAY_IN = """
import os, pdb, time, torch
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo")
width = 6001 + rank
breakpoint()
width += 1
open(f"width {rank} {width}", "w").close()
torch.distributed.breakpoint(rank=1)
try:
    1 / rank
except ZeroDivisionError:
    pdb.post_mortem()
try:
    pdb.set_trace()
    while True:  # The stop comes as pdb lets go, and `signal.pause` would miss a signal just before it.
        time.sleep(0.05)
except KeyboardInterrupt:
    open(f"saved {rank}", "w").close()
"""

REPLICAS = """
import torch
from otptorch.training import Timeouts, TrainingJob

def train(replica):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    replica.manage(model, optimizer)
    for step in replica.steps(6):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        if (replica.index, step) == (1, 3):
            breakpoint()
        replica.step()

job = TrainingJob("job", train, replicas=2, timeouts=Timeouts(hang=1))
"""


def debug(run, typed, *flags):
    argv = [OTPTORCH, "debug", run.run_dir, *map(str, flags)]
    return subprocess.run(
        argv, input=typed, capture_output=True, text=True, timeout=PATIENCE, check=True
    ).stdout


def wait_for_pauses(run, count):
    wait_for(lambda: len(run.events("debugger_entered")) >= count, detail=lambda: run.console)
    return run.events("debugger_entered")[count - 1]


@pytest.mark.long
@pytest.mark.thorough
def test_any_rank_is_debugged_from_outside_and_a_stop_lets_a_paused_one_save(otptorch):
    (otptorch.folder / "s.py").write_text(EVERY_WAY_IN)
    without_input = ["sh", "-c", 'exec "$@" </dev/null', "sh"]
    run = otptorch("launch", "--nproc-per-node", 2, "s.py", prefix=without_input)
    assert wait_for_pauses(run, 2).where.startswith(f"{run.folder}/s.py:")
    wait_for(lambda: "otptorch debug run --path s/replica-0/trainers/1" in run.console)

    # The end of the input only detaches, so the next person finds the rank where it was.
    shown = debug(run, "p width * 7\nprint('\\x1b]0;')\nnext\n", "--rank", 1)
    assert "42014" in shown and "\\x1b]0;" in shown and "\x1b" not in shown
    assert "(Pdb) " in debug(run, "width = 10\r\ncontinue", "--path", "s/replica-0/trainers/1")
    wait_for(lambda: list(run.folder.glob("width 1 1[01]")))
    assert not list(run.folder.glob("width 0 *"))

    debug(run, "c\n", "--rank", 0)
    assert "torch/distributed" in wait_for_pauses(run, 3).where
    debug(run, "c\n", "--rank", 1)
    assert "1 / rank" in debug(run, "c\n", "--rank", 0)

    wait_for_pauses(run, 6)
    run.process.send_signal(signal.SIGINT)
    run.wait(128 + signal.SIGINT)
    assert sorted(path.name for path in run.folder.glob("saved *")) == ["saved 0", "saved 1"]
    assert run.events("incident") == []


@contextmanager
def a_terminal():
    """Gives the keyboard's end, and a prefix that makes the other end a command's standard input."""
    keyboard, terminal = pty.openpty()
    try:
        yield keyboard, ["sh", "-c", f'exec "$@" <{os.ttyname(terminal)}', "sh"]
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.thorough
def test_a_replica_is_debugged_at_the_terminal_for_longer_than_a_hang_may_last(otptorch):
    (otptorch.folder / "job.py").write_text(REPLICAS)
    with a_terminal() as (keyboard, prefix):
        run = otptorch("run", "job.py", prefix=prefix)
        assert run.wait_for("debugger_entered").replica == 1
        os.write(keyboard, b"import time; time.sleep(4)\np step * 14000 + 7\n")
        wait_for(lambda: "42007" in run.console, detail=lambda: run.console)
        os.write(keyboard, b"c\n")
        run.wait()
    assert run.events("incident") == run.events("hang_suspected") == []
    assert run.events("job_finished")[0].step == 6


async def test_pdb_quits_only_when_nobody_has_come_for_an_hour(autojump_clock, nursery):
    told = []

    class StandInMember:
        tell = told.append

        def emit(self, event):
            pass

    debuggers, member = Debuggers(), StandInMember()
    nursery.start_soon(debuggers.quit_unattended)
    debuggers.people = 1
    for news in (PdbEntered("s.py:1"), PdbAsks()):
        debuggers.hear(member, news)
    await trio.sleep(3 * UNATTENDED_SECONDS)
    debuggers.people = 0
    debuggers.changes.notify()
    await trio.sleep(UNATTENDED_SECONDS - 1)
    assert told == [] and debuggers.held() == [member]
    await trio.sleep(2)
    assert told == [PdbLine("")]


async def test_a_file_of_commands_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "commands").write_bytes(b"\xef\xbb\xbfp 1\r\n\r\nc")
    with (tmp_path / "commands").open() as file:
        keyboard = Keyboard(file.fileno())
        assert [await keyboard.read_line() for _ in range(4)] == ["p 1\n", "\n", "c\n", ""]


def test_debugging_a_run_that_is_not_live_says_so(tmp_path, capsys):
    assert main(["debug", str(tmp_path)]) == 2 and "No controller answers" in capsys.readouterr().err
