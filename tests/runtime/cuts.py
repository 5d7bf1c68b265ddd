"""Ends a detached run's controller at a chosen line of its journal, after the disk has been slow a while."""

import json
import os
import signal
import time
from pathlib import Path

import trio

import otptorch as otp
from otptorch.journal.folder import _FolderWriter

_write_event = _FolderWriter._write_event


def _write_or_die(writer, line, *args, **options):
    cut = Path("cut")
    if cut.exists() and json.loads(cut.read_text()) == [line["event"], line["path"]]:
        cut.unlink()
        time.sleep(0.2)  # Long enough for a restart that does not wait for the disk to overtake it.
        os.kill(os.getpid(), signal.SIGKILL)
    _write_event(writer, line, *args, **options)


async def _install():
    _FolderWriter._write_event = _write_or_die
    await trio.sleep_forever()


def with_cuts(spec):
    """A tree named `root`, with `spec` in it, on which `cut_before` works."""
    return otp.Supervisor("root", [otp.Worker("cuts", _install), spec])


def cut_before(run, event, path):
    """The controller will die in place of writing the next such event."""
    (run.folder / "cut.new").write_text(json.dumps([event, path]))
    (run.folder / "cut.new").rename(run.folder / "cut")
