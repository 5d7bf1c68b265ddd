"""The console on a terminal, and what it leaves out of processes' output."""

import io
import os
import pty
import sys
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from otptorch.journal import events, read_events
from otptorch.journal.journal import Journal, Output
from otptorch.views.console import Console
from otptorch.views.display.terminal import Terminal
from otptorch.views.echo import Echo
from otptorch.views.progress import ProgressBar, StatusLine
from tests.views.journals import MadeUp


def test_a_terminal_keeps_one_bar_below_all_lines_and_loses_it_at_the_end(tmp_path, monkeypatch):
    journal = MadeUp(tmp_path / "run")
    journal.emit(events.LoopStarted(steps=10), 0)
    journal.train(4)
    journal.failure(2)
    journal.finish()
    screen, device = pty.openpty()
    with os.fdopen(device, "w", encoding="utf-8") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)
        terminal = Terminal()
        console = Console(terminal, 1, None)
        for event in read_events(tmp_path / "run"):
            console(event)
        terminal.close()
        shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    done, to_do = "\x1b[32m━━━━━━━━\x1b[0m", "\x1b[2m╺\x1b[0m\x1b[2m━━━━━━━━━━━\x1b[0m"
    assert f"{done}{to_do}  step 4/10  loss 0.250  3 replicas  6.00 s left" in shown
    left_standing = [line.rpartition("\x1b[K")[2] for line in shown.split("\r\n")]
    assert any("SIGKILL" in line for line in left_standing)
    assert not any("━" in line for line in left_standing)


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        ({"samples": 400}, (0.5, "step 2  1 replica  2.00 s left")),
        ({"steps": 10**9}, (None, "step 2  1 replica")),
        ({}, (None, "step 2  1 replica")),
    ],
)
def test_a_bar_goes_by_samples_too_and_promises_no_end_that_it_does_not_know(plan, expected):
    bar = ProgressBar()
    bar.plan(events.LoopStarted(**plan))
    for step in (1, 2):
        job = SimpleNamespace(step=step, loss=None, participants=[0])
        line = bar.line(step, job, events.StepCommitted(step, step, samples=100 * step), named=False)
    assert line == expected


@pytest.mark.parametrize(
    ("encoding", "width", "expected"),
    [
        ("utf-8", 80, "━━━━━━━━━━            [red]日本:fire: \\x07"),
        ("utf-8", 30, "━━━━      [red]日本:fire: \\x07"),
        ("utf-8", 9, "[red]日本"),
        ("ascii", 80, "----------            [red]\\u65e5\\u672c:fire: \\x07"),
    ],
)
def test_the_bar_fits_its_terminal_and_obeys_nothing_in_a_jobs_name(encoding, width, expected):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    assert StatusLine(0.5, "[red]日本:fire:\n\x07").draw(stream, width) == expected


def tqdm_output():
    """Of the real one: a bar with another below it, and two lines printed meanwhile."""
    file = io.StringIO()
    for step in tqdm(range(3), desc="outer", file=file, mininterval=0):
        for _ in tqdm(range(2), desc="inner", file=file, mininterval=0, leave=False):
            pass
        if step == 1:
            file.write("a warning\n")
            file.write("loaded [00:01, 5MB/s]\n")
    return file.getvalue().encode()


@pytest.mark.parametrize("has_jobs_bar", [False, True])
@pytest.mark.parametrize("chunk", [7, 10_000])
def test_a_processs_tqdm_takes_the_last_line_unless_a_jobs_bar_has_it(monkeypatch, has_jobs_bar, chunk):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal()
    if has_jobs_bar:
        terminal.set_status(lambda *_: "ours", 2)
    echo, data = Echo(Journal(), terminal, prefix=False), tqdm_output()
    for start in [*range(0, len(data), chunk), len(data)]:
        echo(Output(path="rank", attempt=1, fd=2, data=data[start : start + chunk], echo=True))
    terminal.close()
    left_standing = [line.rpartition("\x1b[K")[2] for line in screen.getvalue().split("\n")]
    lines = [line.partition("|")[0].strip() for line in left_standing if line.strip()]
    assert lines == ["a warning", "loaded [00:01, 5MB/s]", "ours" if has_jobs_bar else "outer: 100%"]
    assert ("inner:  50%" in screen.getvalue()) == (not has_jobs_bar)


def test_c10ds_chatter_stays_off_the_console_and_its_errors_do_not(capsys):
    kept = ["mine [c10d]", "[E1230 08:00:00.1 socket.cpp:1] [c10d] The client socket has timed out"]
    chatter = [
        "[Gloo] Rank 0 is connected to 1 peer ranks. Expected number of connected peer ranks is : 1",
        "[rank1]:[W1230 08:00:00.123456789 socket.cpp:207] [c10d] The hostname cannot be retrieved. err=-3",
    ]
    terminal = Terminal()
    Echo(Journal(), terminal, prefix=False)(
        Output("rank", 1, 1, "\n".join([*chatter, *kept, ""]).encode(), True)
    )
    terminal.close()
    assert capsys.readouterr().out.splitlines() == kept


@pytest.mark.parametrize(
    ("staying", "line"),
    [
        (range(1, 20), "replica-0 has left the quorum; participants 19 replicas"),
        (range(2, 20), "replicas 0, 1 have left the quorum; participants 18 replicas"),
        ([19], "19 replicas have left the quorum; participants 19"),
    ],
)
def test_the_console_accounts_for_every_replica_that_leaves_a_quorum(tmp_path, capsys, staying, line):
    job = MadeUp(tmp_path, replicas=20)
    job.emit(events.QuorumChanged(job.seq, list(staying), path=job.name))
    job.finish()
    terminal = Terminal()
    console = Console(terminal, 1, "runs/job")
    for event in read_events(tmp_path):
        console(event)
    terminal.close()
    assert line in capsys.readouterr().out
