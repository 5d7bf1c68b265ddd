"""`otptorch inject`, `otptorch scale` and `otptorch stop`: commands to a live run.

Each sends one request to the control socket of the run's controller, and prints the answer.
"""

import argparse
import socket
import time
from pathlib import Path

import trio

from otptorch.cli.options import Commands, add_existing_run_dir
from otptorch.cluster.claims import STALE_SECONDS, claims_in, reap_claims, recent_claimant
from otptorch.controller import control, detached
from otptorch.controller.guardian import StopWanted
from otptorch.journal import lock
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.runtime.takeover.term import RunRecord
from otptorch.training.control.faults import KINDS
from otptorch.tree.checks import check_seconds
from otptorch.tree.exits import SpecError
from otptorch.views.console import describe
from otptorch.views.display.terminal import plain


def add_to(commands: Commands) -> None:
    summary = "inject a fault into a live training job"
    parser = commands.add_parser("inject", help=summary, description=summary)
    parser.set_defaults(perform=inject)
    add_existing_run_dir(parser)
    parser.add_argument(
        "kind",
        nargs="?",
        default="kill",
        choices=[*KINDS, *control.CONTROLLER_FAULTS],
        help="the kind of fault (default: kill)",
    )
    parser.add_argument("--replica", type=int, metavar="N", help="the replica to strike (default: the last)")
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="its rank to strike (default: 0)")
    parser.add_argument("--job", metavar="PATH", help="which job, if the tree has several")

    summary = "change the number of a live training job's replicas"
    parser = commands.add_parser("scale", help=summary, description=summary)
    parser.set_defaults(perform=scale)
    add_existing_run_dir(parser)
    parser.add_argument("replicas", type=int, metavar="N", help="how many it is to have")
    parser.add_argument("--job", metavar="PATH", help="which job, if the tree has several")

    summary = "drain a live run, or remove the scheduler's jobs that a killed one left"
    parser = commands.add_parser("stop", help=summary, description=summary)
    parser.set_defaults(perform=stop)
    add_existing_run_dir(parser)
    parser.add_argument(
        "--wait",
        type=float,
        default=600,
        metavar="SECONDS",
        help="how long to wait for its end (default: 600)",
    )


def inject(options: argparse.Namespace) -> None:
    request = control.InjectFault(options.kind, options.job, options.replica, options.rank)
    print(plain(control.ask(options.run_dir, request)))


def scale(options: argparse.Namespace) -> None:
    # The upper limit only keeps out numbers that no job could mean.
    if not 0 < options.replicas < 2**31:
        raise SpecError(
            f"scale: a job cannot have {options.replicas} replicas. To end it, use `otptorch stop`."
        )
    print(plain(control.ask(options.run_dir, control.Scale(options.replicas, options.job))))


def stop(options: argparse.Namespace) -> None:
    """Asks the run to drain, and waits for its end.

    If no controller answers, the run may have been killed, and have left jobs at a scheduler. Its folder then
    has *claims* that name those jobs, and we remove them.
    """
    check_seconds("stop", "--wait", options.wait, zero=True)
    folder = options.run_dir
    ledger = Ledger(folder)
    run = detached.unfinished_run(ledger)
    if run:
        _stop_detached(ledger, run, options.wait)
        return
    try:
        print(control.ask(folder, control.Stop()), flush=True)
    except control.ControlError:
        if not claims_in(folder):
            raise
        host = recent_claimant(folder)
        # A controller on another host may be alive though it cannot be reached, and its jobs must stay.
        if host not in (None, socket.gethostname()):
            raise control.ControlError(
                f"The controller on {host} was alive a moment ago. Stop it there; or, if it has died, "
                f"try again in {STALE_SECONDS:g} s."
            ) from None
        if not _reap_if_ended(folder):
            raise
        return
    _wait_until_free(folder, options.wait, time.monotonic() + options.wait)


def _wait_until_free(folder: Path, seconds: float, deadline: float) -> None:
    """Waits until the controller has let the folder go. `seconds` is `--wait`, and 0 means no waiting."""
    while seconds and not _reap_if_ended(folder):
        if time.monotonic() > deadline:
            raise control.ControlError(
                f"The run is still draining after {seconds:g} s. Its grace bounds that."
            )
        time.sleep(0.05)


def _stop_detached(ledger: Ledger, run: RunRecord, seconds: float) -> None:
    """Leaves the request in the ledger too, so that it works from any host, and between controllers."""
    folder = ledger.folder.parent
    try:
        ledger.write(StopWanted())
        try:
            control.ask(folder, control.Stop())
        except control.ControlError:
            if not detached.live_guardian(ledger) and detached.unfinished_run(ledger):
                print("The run has no controller. Its ranks save and end by themselves.", flush=True)
                detached.abandon(ledger)
    except OSError as error:
        raise control.ControlError(f"Cannot write to {ledger.folder} ({error.strerror}).") from None
    print("stopping", flush=True)
    deadline = time.monotonic() + seconds
    detached.wait_for_end(ledger, run, deadline, print)
    _wait_until_free(folder, seconds, deadline)


def _reap_if_ended(folder: Path) -> bool:
    """Whether no controller holds the folder. If none does, what one left at a scheduler is removed."""
    try:
        with lock.keep_controllers_out(folder) as has_locks:
            if not has_locks and control.is_served(folder):
                return False
            outcomes = trio.run(reap_claims, folder)
    except BlockingIOError:
        return False
    for outcome in outcomes:
        if not outcome.error:
            print(plain(describe(outcome) or ""))
    failures = [describe(outcome) or "" for outcome in outcomes if outcome.error]
    if failures:
        raise control.ControlError("\n".join(failures))
    print("stopped")
    return True
