"""The `otptorch` command. Each subcommand is a module with `add_to(commands)`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from otptorch.cli import debug, demo, doctor, export, launch, live, run, views
from otptorch.controller.control import ControlError
from otptorch.journal import JournalError
from otptorch.journal.folder import RunFolderError
from otptorch.tree.exits import GaveUp, SpecError, StartFailed
from otptorch.views.display.terminal import plain


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="otptorch", description="Supervision trees for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"otptorch {version('otptorch')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, run, launch, views, live, debug, export, doctor):
        module.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = make_parser().parse_args(argv)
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
