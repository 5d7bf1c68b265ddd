"""What one launcher's command line and variables ask for the ranks of its host."""

import argparse
import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from otptorch.cli.launch.logs import LogOptions
from otptorch.cluster.local import visible_gpus
from otptorch.runtime.child import STOP_SIGNALS
from otptorch.training import Script
from otptorch.tree.exits import SpecError


@dataclass(frozen=True)
class HostCommand:
    """What the ranks of one host are to run, and how.

    Where each host has a launcher of its own, that sends its command to the controller, and the commands may
    differ, as under torchrun.
    """

    script: Script
    # The number of ranks on the host.
    procs: int
    role: str
    env: Mapping[str, str]
    # The value of OMP_NUM_THREADS, if the host has several ranks.
    threads: str | None
    logs: LogOptions
    numa_binding: str | None
    is_local_rank_virtual: bool


def host_command(options: argparse.Namespace, *, has_whole_host: bool) -> HostCommand:
    """`has_whole_host` says that this machine is the job's only host, and so has no GPUs to share out."""
    procs = _ranks_per_host(options.nproc_per_node, options.on)
    env = {"TORCHELASTIC_SIGNALS_TO_HANDLE": options.signals_to_handle}
    if options.rdzv_id and not options.standalone:
        env["TORCHELASTIC_RUN_ID"] = options.rdzv_id
    if options.replicas is None:  # With replicas, a peer's death must not end the process.
        name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
        env[name] = os.environ.get(name, "1")
    variable, gpus = visible_gpus()
    if has_whole_host and gpus:
        # `Local` would show the job only one GPU for each rank. Under torchrun, a rank may use several.
        env[variable] = ",".join(gpus)
    threads = None
    if procs > 1:
        threads = os.environ.get("OMP_NUM_THREADS") or "1"
    return HostCommand(
        _script(options),
        procs,
        options.role,
        env,
        threads,
        LogOptions.from_flags(options),
        options.numa_binding,
        options.virtual_local_rank,
    )


def _ranks_per_host(text: str, on: str) -> int:
    """The number that --nproc-per-node stands for. `on` is the value of --on."""
    if text.strip().isdecimal():
        return int(text)
    if on != "local":
        raise SpecError(
            f"--nproc-per-node is {text!r}, which cannot be counted for hosts of {on}. Use a number."
        )
    gpus = len(visible_gpus()[1])
    cpus = len(os.sched_getaffinity(0))
    match text:
        case "cpu":
            return cpus
        case "auto":
            return gpus or cpus
        case "gpu":
            count = gpus
        case _:
            count = _count_with_torch(text)
    if not count:
        raise SpecError(
            f"--nproc-per-node is {text}, but this host shows no {text.upper()}. Use a number, or auto."
        )
    return count


def _count_with_torch(kind: str) -> int:
    """For the devices that only torch knows: Intel's, and those of a back end that a package has added."""
    import torch

    if kind not in ("xpu", torch._C._get_privateuse1_backend_name()) or not hasattr(torch, kind):
        raise SpecError(f"--nproc-per-node is {kind!r}. Use a number, gpu, cpu or auto.")
    return int(getattr(torch, kind).device_count())


def script_words(options: argparse.Namespace) -> list[str]:
    """The script and its arguments. As torchrun does, we drop one "--" next to the script."""
    words = list(options.command)
    if "--" in words[:2]:
        words.remove("--")
    if not words:
        raise SpecError("launch needs a script, as in: otptorch launch --nproc-per-node 2 train.py")
    return words


def _script(options: argparse.Namespace) -> Script:
    """How each rank is started: as a file or a module in the warm parent's Python, or as a program."""
    words = script_words(options)
    if options.run_path:
        return Script(*words, kind="file")
    if options.module and options.no_python:
        raise SpecError("-m runs a Python module, and --no-python a program. Use one of them.")
    if options.no_python:
        return Script(*words, kind="program")
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    if python == sys.executable:
        return Script(*words, kind="module" if options.module else "file")
    if options.replicas is not None:
        raise SpecError(
            f"--replicas needs otptorch's own Python in each rank. Unset PYTHON_EXEC, which is {python}."
        )
    if options.module:
        words.insert(0, "-m")
    return Script(python, "-u", *words, kind="program")


def stop_signals(options: argparse.Namespace) -> set[int]:
    """The signals that the launcher passes on: the usual warnings, and those of --signals-to-handle."""
    wanted: set[int] = set(STOP_SIGNALS)
    for name in filter(None, map(str.strip, options.signals_to_handle.split(","))):
        signum = signal.Signals.__members__.get(name)
        if signum in (None, signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD):
            raise SpecError(
                f"--signals-to-handle has {name!r}, which cannot be passed on. Use names such as SIGUSR1."
            )
        wanted.add(signal.Signals[name])
    return wanted
