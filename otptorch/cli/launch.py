"""`otptorch launch`: torchrun's job, for an unchanged script."""

import argparse
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from otptorch.cli import replica_options
from otptorch.cli.options import Commands, add_on, add_run_dir, allocator
from otptorch.cluster.local import visible_gpus
from otptorch.controller.session import Display, run_shown
from otptorch.training import Script, Timeouts, TrainingJob
from otptorch.tree.exits import SpecError

_NO_RENDEZVOUS = (
    "one controller starts every host and makes the store: leave it out, and use --nnodes and --on"
)
_OWN_FILES = "each rank's output goes to its own file under --run-dir"
# torchrun's other flags, and what takes their place.
_REPLACED = {
    "rdzv-backend": _NO_RENDEZVOUS,
    "rdzv-endpoint": _NO_RENDEZVOUS,
    "rdzv-id": _NO_RENDEZVOUS,
    "rdzv-conf": _NO_RENDEZVOUS,
    "node-rank": _NO_RENDEZVOUS,
    "local-addr": "use --master-addr",
    "monitor-interval": "exits are noticed at once; for hangs, use --hang-timeout",
    "start-method": "ranks are forked from a warm parent, or started anew with --no-preload",
    "run-path": "the script already runs as __main__; leave it out",
    "role": "ROLE_NAME is always 'default'; for several roles, write a spec for `otptorch run`",
    "log-dir": "use --run-dir",
    "logs-specs": _OWN_FILES,
    "redirects": _OWN_FILES,
    "tee": f"{_OWN_FILES}, and to the console too",
    "local-ranks-filter": _OWN_FILES,
    "duplicate-stdout-filters": _OWN_FILES,
    "duplicate-stderr-filters": _OWN_FILES,
    "event-log-handler": "events go to events.jsonl under --run-dir",
    "signals-to-handle": "SIGTERM and SIGUSR1 are passed on to the script",
    "numa-binding": "start the script through numactl, with --no-python",
    "virtual-local-rank": "each host sees its own GPUs from 0; use LOCAL_RANK",
}
_SHORT = {"redirects": ["-r"], "tee": ["-t"]}


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


class _Replaced(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None
    ) -> None:
        raise SpecError(f"launch has no {flag}: {self.const}.")


def add_to(commands: Commands) -> None:
    summary = "run an unchanged torchrun or TorchFT script under supervision"
    parser = commands.add_parser("launch", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(perform=perform)

    def add(name: str, *short: str, **options: Any) -> None:
        parser.add_argument(*short, *_spellings(name), **options)

    add("nproc-per-node", default="1", metavar="N", help="ranks on each host: a number, gpu, cpu or auto")
    add("nnodes", default="1", metavar="N", help="hosts in each replica (default: 1)")
    replica_options.add_flags(add)
    add("max-restarts", type=int, metavar="K", help="restarts in place (default: 0, or 3 with --replicas)")
    add("within", type=float, default=math.inf, metavar="SECONDS", help="count K over this time, not the run")
    add("max-reallocations", type=int, metavar="N", help="new hosts (default: K, or 8 with --replicas)")
    add("compile-cache", metavar="FOLDER", help="keep torch.compile's work here, for other hosts to find")
    add("hang-timeout", type=float, metavar="SECONDS", help="default: learned from the run")
    add(
        "shutdown-timeout",
        type=float,
        default=30,
        metavar="SECONDS",
        help="the grace on a stop (default: 30)",
    )
    add("standalone", action="store_true", help="accepted, and always so")
    add("master-addr", metavar="ADDRESS", help="where the store listens (default: loopback)")
    add("master-port", type=int, default=0, metavar="PORT", help="default: a free one for each attempt")
    add("module", "-m", action="store_true", help="run SCRIPT as `python -m` does")
    add("no-python", action="store_true", help="run SCRIPT as a program")
    add("no-preload", action="store_true", help="start each rank in a new interpreter")
    add("preload", action="append", metavar="MODULE", help="import this too in the warm parent")
    add_on(parser)
    add_run_dir(parser)
    for name, advice in _REPLACED.items():
        add(name, *_SHORT.get(name, []), action=_Replaced, nargs="?", const=advice, help=argparse.SUPPRESS)
    # One argument for both, because argparse would swallow a "--" that follows a script of its own.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")


def _check_environment(options: argparse.Namespace) -> None:
    """torchrun takes each flag from PET_<FLAG> too. To ignore one would quietly run a job of another size."""
    variables = [f"PET_{flag.upper()}" for flag in vars(options)]
    found = [name for name in variables if name in os.environ]
    if found:
        raise SpecError(
            f"launch does not read {', '.join(found)}, as torchrun would. Unset each and give flags, to one "
            "launch for all hosts."
        )


def _ranks_per_host(text: str, on: str) -> int:
    if text.isdecimal():
        return int(text)
    if text not in ("gpu", "cpu", "auto"):
        raise SpecError(f"--nproc-per-node is {text!r}. Use a number, gpu, cpu or auto.")
    if on != "local":
        raise SpecError(f"--nproc-per-node {text} counts on this host, not on those of {on}. Use a number.")
    gpus, cpus = len(visible_gpus()[1]), len(os.sched_getaffinity(0))
    if text == "gpu" and not gpus:
        raise SpecError("--nproc-per-node is gpu, but this host shows no GPU. Use a number, or auto.")
    return cpus if text == "cpu" else gpus or cpus


def _hosts(text: str) -> int:
    least, _, most = text.partition(":")
    if not least.isdecimal() or most not in ("", least):
        raise SpecError(f"--nnodes is {text!r}. Use one number; a job shrinks and grows by whole --replicas.")
    return int(least)


def _script(words: Sequence[str], options: argparse.Namespace) -> Script:
    words = words[1:] if words and words[0] == "--" else words
    if not words:
        raise SpecError("launch needs a script, as in: otptorch launch --nproc-per-node 2 train.py")
    if options.module and options.no_python:
        raise SpecError("-m runs a Python module, and --no-python a program. Use one of them.")
    if options.module:
        return Script(*words, kind="module")
    if options.no_python:
        return Script(*words, kind="program")
    return Script(*words, kind="file")


def _job_name(script: Script) -> str:
    name = script.target if script.kind == "module" else Path(script.target).stem
    return re.sub(r"[^\w.-]", "_", name)[:50].strip(".") or "job"


def perform(options: argparse.Namespace) -> None:
    _check_environment(options)
    script = _script(options.command, options)
    restarts = options.max_restarts
    reallocations = options.max_reallocations
    if restarts is None:
        restarts = 0 if options.replicas is None else 3
    if reallocations is None:
        reallocations = restarts if options.replicas is None else 8
    job = TrainingJob(
        _job_name(script),
        script,
        hosts_per_replica=_hosts(options.nnodes),
        procs_per_host=_ranks_per_host(options.nproc_per_node, options.on),
        max_restarts=restarts,
        within=options.within,
        max_reallocations=reallocations,
        compile_cache=options.compile_cache,
        on=allocator(options),
        timeouts=Timeouts(hang=options.hang_timeout),
        preload=[] if options.no_preload else options.preload,
        master_addr=options.master_addr,
        master_port=options.master_port,
        shutdown=options.shutdown_timeout,
        **replica_options.job_arguments(options),
    )
    # The script's stdout is its own, as under torchrun.
    run_shown(job, options.run_dir, Display(fd=2, prefix=False))
