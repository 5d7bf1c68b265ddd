"""The job that `otptorch launch` runs: a TrainingJob whose ranks follow torchrun's flags."""

import argparse
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

from otptorch.cli import replica_options
from otptorch.cli.launch.command import HostCommand, script_words
from otptorch.cli.launch.ranks import RankFitter
from otptorch.cli.launch.rendezvous_options import RendezvousOptions, endpoint_of, host_range
from otptorch.cli.options import allocator
from otptorch.cluster.joined.allocator import JoinedHosts
from otptorch.cluster.joined.launcher import JoiningHost
from otptorch.runtime.group import RankHook
from otptorch.runtime.placement import Machine
from otptorch.training import Timeouts, TrainingJob
from otptorch.tree.checks import check_count
from otptorch.tree.exits import Exit, SpecError
from otptorch.tree.node import Context


@dataclass(frozen=True, eq=False, kw_only=True)
class LaunchedJob(TrainingJob):
    """A job that `launch` has made. If hosts join it, `own_host` offers it the controller's own host."""

    command: HostCommand
    own_host: JoiningHost | None = None

    @property
    def label(self) -> str:
        """What a SpecError begins with. The user has written a command, and no `TrainingJob(...)`."""
        return "launch"

    async def run(self, context: Context) -> Exit:
        """Runs the job. If hosts join it, their launchers are told at the end which status to exit with."""
        shared = context.shared
        assert shared.journal.folder, "a command always has a run folder"
        shared.service(RankHook).adjust = RankFitter(self.command, self.workload, shared.journal.folder)
        if not (isinstance(self.on, JoinedHosts) and self.own_host):
            return await super().run(context)
        self.on.rendezvous.start(shared)
        shared.spawn(self.own_host.run)
        try:
            return await super().run(context)
        finally:
            with trio.CancelScope(shield=True):
                await self.on.rendezvous.finish(*_ending(context))


def _ending(context: Context) -> tuple[int, str]:
    """The status with which the controller is about to exit, and a line that says why."""
    if context.outcome and context.outcome.failed:
        return 1, f"The job has failed: {context.outcome.origin}. The controller's console says more."
    signum = context.shared.service(Machine).stopped_by
    if signum:
        return 128 + signum, "The controller was stopped by a signal."
    return 0, "The job has ended."


def job_settings(
    options: argparse.Namespace, command: HostCommand, rdzv: RendezvousOptions | None
) -> dict[str, Any]:
    """The arguments of LaunchedJob. Where hosts meet, the controller has yet to add their allocator."""
    restarts, reallocations = _budgets(options)
    settings = {
        "name": _job_name(options),
        "workload": command.script,
        "command": command,
        "procs_per_host": command.procs,
        "max_restarts": restarts,
        "within": options.within,
        "max_reallocations": reallocations,
        "compile_cache": options.compile_cache,
        "on": allocator(options),
        "timeouts": Timeouts(hang=options.hang_timeout),
        "preload": [] if options.no_preload else options.preload,
        "shutdown": options.shutdown_timeout,
        **replica_options.job_arguments(options),
    }
    if rdzv is None:
        return settings | {"hosts_per_replica": host_range(options.nnodes)[0], **_store(options)}
    # A host that fails the GPU check could not be replaced, and its GPUs need not be this job's alone.
    return settings | {"check_gpus": False, **_division(rdzv, options.replicas, options.min_replicas)}


def _budgets(options: argparse.Namespace) -> tuple[int, int]:
    """How many restarts and reallocations are allowed. Without replicas, the defaults are torchrun's."""
    has_replicas = options.replicas is not None
    restarts = options.max_restarts
    if restarts is None:
        restarts = 3 if has_replicas else 0
    reallocations = options.max_reallocations
    if reallocations is None:
        reallocations = 8 if has_replicas else restarts
    return restarts, reallocations


def _job_name(options: argparse.Namespace) -> str:
    """The script's or the module's name, made fit to be a child's name and a folder's."""
    target = script_words(options)[0]
    name = Path(target).stem
    if options.module and not options.run_path:
        name = target
    return re.sub(r"[^\w.-]", "_", name)[:50].strip(".") or "job"


def _store(options: argparse.Namespace) -> dict[str, Any]:
    """Where the store listens in a job that one command starts."""
    address = options.master_addr
    port = options.master_port
    if options.on == "local":
        endpoint = endpoint_of(options)
        address = address or options.local_addr
        if endpoint and options.rdzv_backend == "static":
            address, port = endpoint
    # A line that was written for one command on each host names a port, which replicas cannot share.
    is_for_each_host = options.node_rank is not None or options.rdzv_endpoint
    if is_for_each_host and (options.replicas or 1) > 1:
        port = 0
    return {"master_addr": address and address.strip("[]"), "master_port": port}


def _division(rdzv: RendezvousOptions, replicas: int | None, min_replicas: int) -> dict[str, int]:
    """How the hosts that meet divide into replicas."""
    if replicas is None:
        return {"hosts_per_replica": rdzv.least}
    check_count("launch", "--replicas", replicas, least=1)
    each, left_over = divmod(rdzv.most, replicas)
    if left_over:
        raise SpecError(
            f"{rdzv.most} hosts do not divide into {replicas} replicas. Where each host runs the command, "
            "--nnodes counts the hosts of all replicas: make it a multiple of --replicas."
        )
    if rdzv.least < rdzv.most:
        min_replicas = max(min_replicas, math.ceil(rdzv.least / each))
    return {"hosts_per_replica": each, "min_replicas": min_replicas}
