"""Turning a workload into the program of a rank, and choosing what to preload."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from otptorch.runtime.program import Program, pack
from otptorch.training.rank.entry import run_rank
from otptorch.training.script.cold import why_cold
from otptorch.training.script.integrated import IntegratedScript
from otptorch.training.workloads import Script, Titan, Workload

# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_TORCH = ["torch", "torch._dynamo", "torch.distributed"]
# These take only milliseconds, but every store and rank would import them anew at every restart.
_TORCH += ["encodings.idna", "otptorch.runtime.store", "otptorch.training.rank.entry"]
# The module of our Manager imports TorchFT, and all that either kind of replica needs of it.
_TORCHFT = [*_TORCH, "otptorch.training.script.scripted"]


def program_for(
    owner: str, workload: Workload, *, torchft: bool, preload: Sequence[str] | None, env: Mapping[str, str]
) -> Program:
    """The program that each rank of the workload runs.

    `owner` names the job in errors, and `torchft` says whether it has replicas. `preload` adds to the usual
    modules, unless it is empty, which turns preloading off.
    """
    if torchft:
        # TorchFT's Rust code would otherwise log every quorum and every commit.
        env = {"RUST_LOG": os.environ.get("RUST_LOG", "warn"), **env}
    # This is the reason to start each rank in a new interpreter, if there is one.
    cold = ""
    if preload is not None and not preload:
        cold = "preloading is turned off"
    match workload:
        case Script(kind="program"):
            return Program(argv=[workload.target, *workload.args], env=env)
        case Script():
            usual = _TORCHFT if torchft else _TORCH
            cold = cold or why_cold(workload)
        case IntegratedScript(script):
            usual = [*_TORCHFT, *workload.preload]
            cold = cold or why_cold(script)
        case Titan():
            usual = [*_TORCHFT, *workload.preload]
        case _:
            usual = [*_TORCHFT, "otptorch.training.loop.replica"]
    function = pack(owner, partial(run_rank, workload))
    modules = [*usual, *(preload or ())]
    return Program(function, preload=modules, env=env, cold=cold, echo=not isinstance(workload, Titan))
