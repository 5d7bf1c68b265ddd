"""`otptorch launch`: torchrun's job, for an unchanged script and an unchanged command line.

Either one command starts the whole job, or each host runs the command, as under torchrun. In the second case
each of those processes is a *launcher*. One of them becomes the controller, and the others lend it their
hosts.

    flags.py                torchrun's flags and their variables
    command.py              what they ask for the ranks of one host
    rendezvous_options.py   whether and where hosts meet, and joining.py for how they do
    job.py                  the TrainingJob that comes of all that
    ranks.py, logs.py       each rank's own arguments, variables and log files
"""

import argparse
import math
from dataclasses import replace
from typing import Any

import trio

from otptorch.cli import detaching, replica_options
from otptorch.cli.launch import flags, joining
from otptorch.cli.launch.command import host_command, stop_signals
from otptorch.cli.launch.job import LaunchedJob, job_settings
from otptorch.cli.launch.rendezvous_options import RendezvousOptions, host_range
from otptorch.cli.options import Commands, add_on, add_run_dir
from otptorch.cluster.joined import secret
from otptorch.controller.session import Display, run_shown
from otptorch.tree.exits import SpecError


def add_to(commands: Commands) -> None:
    summary = "run an unchanged torchrun or TorchFT script under supervision"
    parser = commands.add_parser(
        "launch",
        help=summary,
        description=summary,
        usage="%(prog)s [FLAGS] SCRIPT [ARGS...]",
        allow_abbrev=False,
    )
    parser.set_defaults(perform=perform)

    def add(name: str, *short: str, **options: Any) -> None:
        parser.add_argument(*short, *flags.spellings(name), **options)

    replica_options.add_flags(add)
    add("within", type=float, default=math.inf, metavar="SECONDS", help="count K over this time, not the run")
    add("max-reallocations", type=int, metavar="N", help="new hosts (default: K, or 8 with --replicas)")
    add("compile-cache", metavar="FOLDER", help="keep torch.compile's work here, for other hosts to find")
    add("hang-timeout", type=float, metavar="SECONDS", help="the deadline for a hang (default: learned)")
    add("no-preload", action="store_true", help="start each rank in a new interpreter")
    add("preload", action="append", metavar="MODULE", help="import this too in the warm parent")
    add_on(parser)
    add_run_dir(parser)
    detaching.add_flags(parser)
    flags.add_torchrun_flags(parser)
    # One argument for both, so that the rule for a "--" is ours, and not that of this version of argparse.
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="what each rank runs"
    )


def perform(options: argparse.Namespace) -> None:
    """Runs the job as its controller, or serves as one of its hosts and then raises SystemExit."""
    flags.read_variables(options)
    # This takes it out of the environment, which the ranks will inherit.
    known_secret = secret.take_from_environment()
    signals = stop_signals(options)
    rdzv = RendezvousOptions.from_flags(options)
    command = host_command(options, has_whole_host=rdzv is None and _is_one_local_host(options))
    # Every host makes the job, so that each is told at once of a wrong flag.
    job = LaunchedJob(**job_settings(options, command, rdzv))
    if rdzv and options.detach:
        raise SpecError(
            "--detach cannot be used where each host runs the command, since a host's ranks end with its "
            "launcher. Run one command with --on slurm or --on kubernetes, or leave --detach out."
        )
    detaching.detach_if_asked(options, job.name)
    if rdzv:
        offer = joining.offer_of(options, rdzv, command)
        place = rdzv.listen_if_controller()
        if place is None:
            host = joining.other_host(rdzv, offer, known_secret)
            raise SystemExit(trio.run(joining.serve_as_host, host, signals, job.shutdown))
        hosts, own_host = joining.open_rendezvous(job, rdzv, offer, known_secret, *place)
        job = replace(job, on=hosts, own_host=own_host)
    # The script's stdout is its own, as under torchrun.
    run_shown(
        job, options.run_dir, Display(fd=2, prefix=False), stop_signals=signals, guarded=options.guarded
    )


def _is_one_local_host(options: argparse.Namespace) -> bool:
    """Whether the job is this machine as it is, as under `torchrun --standalone`."""
    is_one_host = host_range(options.nnodes)[0] == 1 and (options.replicas or 1) == 1
    return is_one_host and options.on == "local" and not options.set
