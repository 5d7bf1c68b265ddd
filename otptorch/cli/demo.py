"""`otptorch demo`: a small Llama that trains through injected faults, and then gets a report."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import otptorch as otp
from otptorch.cli.options import Commands, add_on, add_run_dir, allocator
from otptorch.cli.views import report
from otptorch.controller.session import default_run_dir
from otptorch.training import Checkpoints, DiLoCo, EveryStep, Faults, LocalSGD, Timeouts, TrainingJob
from otptorch.training.control.faults import KINDS, MID_SNAPSHOT
from otptorch.training.demo import small_llama
from otptorch.training.demo.pacing import Pacing
from otptorch.training.settings import Sync
from otptorch.tree.checks import check_count
from otptorch.tree.exits import SpecError
from otptorch.views.display.lines import StyledLine, show


def add_to(commands: Commands) -> None:
    summary = "train a small Llama on TorchTitan and TorchFT, through faults"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.set_defaults(perform=perform)
    add = parser.add_argument
    add("--replicas", type=int, default=4, metavar="N", help="copies of the model (default: 4)")
    add("--nproc-per-node", type=int, default=1, metavar="N", help="FSDP ranks in each replica (default: 1)")
    add("--steps", type=int, default=300, metavar="N", help="steps to train (default: 300)")
    add(
        "--sync-every",
        type=int,
        default=20,
        metavar="N",
        help="1 averages gradients exactly at each step, so that faults change nothing (default: 20)",
    )
    add("--sync", choices=["diloco", "localsgd"], default="diloco", help="for --sync-every above 1")
    add("--fragments", type=int, default=1, metavar="N", help="for Streaming DiLoCo (default: 1)")
    add("--delay", type=int, default=0, metavar="STEPS", help="for Streaming DiLoCo (default: 0)")
    add("--wire-dtype", choices=["bfloat16"], help="send half as many bytes, in place of an exact sum too")
    add(
        "--fault-every",
        type=float,
        metavar="SECONDS",
        help="0 for none (default: one, a third of the way in)",
    )
    add(
        "--faults",
        default="kill",
        metavar="KINDS",
        help=f"'all', or some of {','.join(KINDS)} (default: kill)",
    )
    add(
        "--hang-timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="the deadline for a hang (default: 10)",
    )
    add("--checkpoint-every", type=int, metavar="STEPS", help="save in the run folder, and resume from there")
    add("--data", type=Path, metavar="PATH", help="a text or JSON Lines file (default: Python's own manual)")
    add("--standby", action="store_true", help="keep a second set of ranks ready for each replica")
    add("--seed", type=int, default=0, help="for the weights and the faults")
    add_on(parser)
    add_run_dir(parser)


def perform(options: argparse.Namespace) -> None:
    """Builds an ordinary `TrainingJob` from the flags, runs it, and writes its report."""
    least_values = {"steps": 1, "sync_every": 1, "replicas": 1, "nproc_per_node": 1, "seed": 0}
    for name, least in least_values.items():
        check_count("demo", f"--{name.replace('_', '-')}", getattr(options, name), least=least)
    sync = _sync(options)
    run_dir = options.run_dir or default_run_dir("llama")
    faults = _faults(options)
    before_step = None
    if faults and options.fault_every is None:
        before_step = _pace(run_dir, options.steps, options.sync_every, faults)
    job = TrainingJob(
        "llama",
        small_llama(
            run_dir, steps=options.steps, data=options.data, seed=options.seed, before_step=before_step
        ),
        replicas=options.replicas,
        procs_per_host=options.nproc_per_node,
        sync=sync,
        within=30,
        standby=options.standby,
        # Injected faults must not use up the budget that real ones are measured against.
        max_reallocations=1000 if options.fault_every else 8,
        on=allocator(options),
        checkpoints=_checkpoints(options, run_dir, faults),
        timeouts=Timeouts(hang=options.hang_timeout),
        faults=faults,
        preload=["otptorch.training.demo.model"],
    )
    try:
        otp.run(job, run_dir=run_dir)
    except (otp.GaveUp, SystemExit):  # It ran, so there is something to report.
        _report(run_dir)
        raise
    _report(run_dir)


def _faults(options: argparse.Namespace) -> Faults | None:
    """By default one fault, a third of the way in. `--fault-every` repeats them, or with 0 turns them off."""
    kinds = options.faults.split(",")
    if options.faults == "all":
        # Only a lone replica takes snapshots, so no other job can be struck in the middle of one.
        kinds = [kind for kind in KINDS if kind != MID_SNAPSHOT or options.replicas == 1]
    if options.fault_every is None:
        return Faults(0.3, kinds=kinds, seed=options.seed, after_step=options.steps // 3, limit=1)
    if options.fault_every:
        return Faults(options.fault_every, kinds=kinds, seed=options.seed)
    return None


def _checkpoints(options: argparse.Namespace, run_dir: Path, faults: Faults | None) -> Checkpoints | None:
    """Only if they are asked for, or if faults could otherwise cost a lone replica its state."""
    every = options.checkpoint_every
    if not every and options.replicas == 1 and faults:
        every = options.sync_every  # A lone replica has no peer, and its snapshots may go with its host.
    if not every:
        return None
    return Checkpoints(run_dir / "checkpoints", every=every)


def _sync(options: argparse.Namespace) -> Sync:
    """The sync mode. `--sync-every 1` means `EveryStep`, whatever `--sync` says."""
    every = options.sync_every
    wire_dtype = options.wire_dtype
    if options.sync == "diloco" and every > 1:
        return DiLoCo(every, fragments=options.fragments, delay=options.delay, wire_dtype=wire_dtype)
    if options.fragments != 1 or options.delay:
        raise SpecError("demo: --fragments and --delay are for --sync diloco, with --sync-every above 1.")
    if every == 1:
        return EveryStep(exact=wire_dtype is None, wire_dtype=wire_dtype)
    return LocalSGD(every, wire_dtype=wire_dtype)


def _pace(run_dir: Path, steps: int, sync_every: int, faults: Faults) -> Callable[[int], None]:
    """What holds the ranks back, if the run would otherwise end before the recovery from its one fault."""
    # A fault waits for a committed sync, so pausing before that sync would only delay it.
    syncs_before_fault = max(1, math.ceil(faults.after_step / sync_every))
    first_step = max(syncs_before_fault * sync_every, steps // 2)
    return Pacing(Path(run_dir).absolute(), first_step, steps).before_step


def _report(run_dir: Path) -> None:
    show([StyledLine(f"The report is in {report(run_dir)}")], sys.stdout)
