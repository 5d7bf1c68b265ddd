"""`--detach`, for the commands that run a tree, and `otptorch wait`.

A detached command is run twice or more. In the user's process it gets as far as `detach_if_asked`, which
starts a guardian. The guardian starts each controller with the same command line, and there `detach_if_asked`
returns, so the command goes on to run its tree.
"""

import argparse
import math
import shlex
import signal
import sys
import time
from pathlib import Path

from otptorch.cli.options import Commands, add_existing_run_dir
from otptorch.controller import control, detached
from otptorch.controller.guardian import LOG_FILE, RunEnd
from otptorch.controller.session import default_run_dir
from otptorch.journal import lock, read_runs
from otptorch.journal.output import OutputTail
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.tree.checks import check_seconds
from otptorch.tree.exits import SpecError
from otptorch.views.display.terminal import plain

# The function that a guardian starts as a controller.
CONTROLLER = "otptorch.cli:control"
_CONTROLLER_TIMEOUT = 30.0
_ORPHAN_TIMEOUT = 600.0
# A shorter silence says nothing, since the controller beats only twice a second.
_LEAST_SECONDS = 2.0
# The exit status of a wait that has run out of time, which is also that of the `timeout` command.
_TIMED_OUT = 124


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detach",
        action="store_true",
        help="return once the job has started. The run outlives its terminal and its controller. If the run "
        "in --run-dir has lost its controller's host, this takes it over",
    )
    parser.add_argument(
        "--controller-timeout",
        type=float,
        metavar="SECONDS",
        help="with --detach: replace a controller that is frozen this long "
        f"(default: {_CONTROLLER_TIMEOUT:g})",
    )
    parser.add_argument(
        "--orphan-timeout",
        type=float,
        metavar="SECONDS",
        help="with --detach: agents that have had no controller for this long save and end "
        f"(default: {_ORPHAN_TIMEOUT:g})",
    )


def detach_if_asked(options: argparse.Namespace, name: str) -> None:
    """With --detach, hand the command to a guardian and raise SystemExit. `name` names a new folder."""
    if not options.detach:
        if options.controller_timeout is not None or options.orphan_timeout is not None:
            raise SpecError("--controller-timeout and --orphan-timeout are for a detached run. Add --detach.")
        return
    if options.guarded:  # This process is the controller that the guardian has started.
        return
    controller_timeout = _seconds("--controller-timeout", options.controller_timeout, _CONTROLLER_TIMEOUT)
    orphan_timeout = _seconds("--orphan-timeout", options.orphan_timeout, _ORPHAN_TIMEOUT)
    if orphan_timeout <= controller_timeout:
        raise SpecError(
            f"The agents would end after {orphan_timeout:g} s, before a frozen controller is replaced after "
            f"{controller_timeout:g} s. Raise --orphan-timeout, or lower --controller-timeout."
        )
    folder = options.run_dir or default_run_dir(name)
    status = detached.detach(
        folder, options.argv, CONTROLLER, controller_timeout=controller_timeout, orphan_timeout=orphan_timeout
    )
    if status == 0:
        print(plain(str(folder)))
        _say(f"The run is detached. Its console is {folder / LOG_FILE}.")
        _say(f"For its exit status: otptorch wait {shlex.quote(str(folder))}")
    raise SystemExit(status)


def _seconds(flag: str, value: float | None, default: float) -> float:
    """The value of one of the two timeouts' flags, checked."""
    if value is None:
        return default
    if not _LEAST_SECONDS <= value < math.inf:
        raise SpecError(f"{flag} is {value:g}. Use a finite time of {_LEAST_SECONDS:g} seconds or more.")
    return value


def _say(line: str) -> None:
    """Writes to standard error, so that `dir=$(otptorch run --detach ...)` gets only the folder."""
    print(plain(line), file=sys.stderr, flush=True)


def add_to(commands: Commands) -> None:
    summary = "wait for a run to end, and exit with its status"
    parser = commands.add_parser("wait", help=summary, description=summary)
    parser.set_defaults(perform=wait)
    add_existing_run_dir(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="show a detached run's console meanwhile")
    parser.add_argument(
        "--timeout",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help=f"exit with status {_TIMED_OUT} if the run lasts longer (default: no limit)",
    )


def wait(options: argparse.Namespace) -> None:
    """Exits with the run's status once it has ended, whether it is detached or not."""
    check_seconds("wait", "--timeout", options.timeout)
    folder = options.run_dir
    deadline = time.monotonic() + options.timeout
    ledger = Ledger(folder)
    # A container's first process ignores SIGTERM unless it has a handler, and that would hold up the
    # replacement of a controller's pod.
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    console = OutputTail(folder / LOG_FILE)

    def show_console() -> None:
        if not options.follow:
            return
        for data in console.read():
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    run = detached.unfinished_run(ledger)
    if run:
        end = detached.wait_for_end(ledger, run, deadline, _say, show_console)
    else:
        end = ledger.read(RunEnd) or _wait_for_foreground_run(folder, deadline)
    show_console()
    if end is None:
        _say(f"The run is still going after {options.timeout:g} s.")
        raise SystemExit(_TIMED_OUT)
    if end.why:
        _say(f"The run has failed: {end.why}.")
    elif end.status:
        _say(f"The run has ended with status {end.status}. See `otptorch why {shlex.quote(str(folder))}`.")
    raise SystemExit(end.status)


def _wait_for_foreground_run(folder: Path, deadline: float) -> RunEnd | None:
    """Waits for a run that is not detached. Returns None at the deadline.

    Only its journal says how it has ended. That does not name the signal which may have stopped it, so a
    stopped run counts as status 0.
    """
    while folder.is_dir() and (lock.is_held(folder) or control.is_served(folder)):
        if time.monotonic() > deadline:
            return None
        time.sleep(0.1)
    status = read_runs(folder)[-1].status
    if status is None:
        return RunEnd(1, "its controller was killed")
    return RunEnd(int(status == "gave_up"))
