"""The `otptorch` command.

Each module's `add_to(commands)` adds its subcommands, and gives each a `perform(options)` function. That
reports trouble by raising, and `main` turns the exception into a message and an exit status.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from otptorch.cli import debug, demo, detaching, doctor, export, launch, live, run, views
from otptorch.controller.control import ControlError
from otptorch.controller.guarded import GuardedController
from otptorch.journal import JournalError
from otptorch.journal.folder import RunFolderError
from otptorch.tree.exits import GaveUp, SpecError, StartFailed
from otptorch.views.display.terminal import plain


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="otptorch", description="Supervision trees for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"otptorch {version('otptorch')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, run, launch, views, live, detaching, debug, export, doctor):
        module.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None, guarded: GuardedController | None = None) -> int:
    """Runs one command, and returns its exit status: 1 if a job has failed, and 2 for the user's mistake.

    `guarded` is given only in a detached run's controller. It reaches the command as `options.guarded`, and
    the words of the command line as `options.argv`.
    """
    argv = sys.argv[1:] if argv is None else argv
    try:
        options = make_parser().parse_args(argv, argparse.Namespace(argv=argv, guarded=guarded))
        options.perform(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python must not try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (SpecError, RunFolderError, ControlError, JournalError) as error:
        print(f"otptorch: {plain(str(error))}", file=sys.stderr)
        return 2
    except (GaveUp, StartFailed) as error:
        print(f"\n{plain(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def control(folder: str, term: int, fd: int, why: str, ousts: bool) -> None:
    """The start of a detached run's controller. It runs the command that the user gave.

    The guardian starts it by the name in `detaching.CONTROLLER`, with the arguments of `GuardedController`.
    Its exit status is recorded as the run's.
    """
    guarded = GuardedController(detaching.CONTROLLER, Path(folder), term, fd, why, ousts)
    sys.argv = ["otptorch", *map(os.fsdecode, guarded.term.run.argv)]
    status = 1
    try:
        guarded.read_past()
        status = main(sys.argv[1:], guarded)
    except SystemExit as exit:
        # As Python has it: no code means 0, and a message in place of a code means 1.
        status = int(exit.code is not None)
        if isinstance(exit.code, int):
            status = exit.code
        raise
    finally:
        guarded.end(status)
    sys.exit(status)
