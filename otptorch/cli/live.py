"""`otptorch inject` and `otptorch stop`: commands to a live run."""

import argparse
import fcntl
import time
from pathlib import Path

from otptorch.cli.options import Commands
from otptorch.controller import control
from otptorch.training.faults import KINDS
from otptorch.views.terminal import plain


def add_to(commands: Commands) -> None:
    summary = "inject a fault into a live training job"
    parser = commands.add_parser("inject", help=summary, description=summary)
    parser.set_defaults(perform=inject)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("kind", nargs="?", default="kill", choices=KINDS, help="default: kill")
    parser.add_argument("--replica", type=int, metavar="N", help="default: the last")
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--job", metavar="PATH", help="if the tree has several")

    summary = "drain a live run, and wait for its end"
    parser = commands.add_parser("stop", help=summary, description=summary)
    parser.set_defaults(perform=stop)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument(
        "--wait", type=float, default=600, metavar="SECONDS", help="0 does not wait (default: 600)"
    )


def inject(options: argparse.Namespace) -> None:
    request = control.InjectFault(options.kind, options.job, options.replica, options.rank)
    print(plain(control.ask(options.run_dir, request)))


def stop(options: argparse.Namespace) -> None:
    print(control.ask(options.run_dir, control.Stop()), flush=True)
    deadline = time.monotonic() + options.wait
    with (options.run_dir / "lock").open() as lock:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
            else:
                print("stopped")
                return
    if options.wait:
        raise control.ControlError(
            f"The run is still draining after {options.wait:g} s. Its grace bounds that."
        )
