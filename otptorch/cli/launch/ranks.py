"""Giving each rank what torchrun would have: its own arguments, variables, log files and GPU."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from string import Template
from typing import Any, cast

from otptorch.cli.launch.command import HostCommand
from otptorch.cli.launch.logs import HostLogs, LogOptions, StreamRoute
from otptorch.runtime import wire
from otptorch.runtime.group import RankStart
from otptorch.runtime.program import Program, pack
from otptorch.training import Script
from otptorch.training.rank.entry import run_rank
from otptorch.training.workloads import Workload

_THREADS = "OMP_NUM_THREADS"


class RankFitter:
    """Changes the ranks of each attempt, just before they start, to fit their host's command.

    That is the command of the host's launcher. A host without one gets `own`, the controller's.
    """

    def __init__(self, own: HostCommand, workload: Workload, run_folder: Path) -> None:
        self._workload = workload
        self._own = own
        self._run_folder = run_folder
        # By replica, and by the host's number within it.
        self._logs: dict[tuple[int | None, str], HostLogs] = {}

    def __call__(self, starts: Sequence[RankStart]) -> None:
        """`starts` are all the ranks of one replica, host by host."""
        for _, of_host in groupby(starts, key=lambda start: start.member.host):
            self._fit_host(list(of_host))
        # Hosts may differ in --role, and torchrun numbers the ranks of each role apart.
        sizes = Counter(start.env["ROLE_NAME"] for start in starts)
        numbered: Counter[str] = Counter()
        for start in starts:
            role = start.env["ROLE_NAME"]
            start.env |= {"ROLE_RANK": str(numbered[role]), "ROLE_WORLD_SIZE": str(sizes[role])}
            numbered[role] += 1

    def _fit_host(self, starts: Sequence[RankStart]) -> None:
        launcher = starts[0].member.host.launcher
        command = self._own
        if launcher:
            command = cast(HostCommand, launcher.command)
        for local_rank, start in enumerate(starts):
            start.env |= {**command.env, "ROLE_NAME": command.role}
            start.program = _with_script(start.program, self._workload, command.script, local_rank)
            if launcher:
                start.program = _with_threads(start.program, command.threads)
            if command.is_local_rank_virtual:
                start.env["LOCAL_RANK"] = "0"
            binding = wire.Binding(local_rank, command.is_local_rank_virtual, command.numa_binding)
            start.program = replace(start.program, binding=binding)
        logs = self._logs_of(starts[0], command.logs)
        routes = logs.routes({local_rank: start.env for local_rank, start in enumerate(starts)})
        for local_rank, start in enumerate(starts):
            start.program = _with_routes(start, local_rank, routes[local_rank], command.logs)

    def _logs_of(self, first: RankStart, options: LogOptions) -> HostLogs:
        """The logs of that rank's host. They are kept, so that all its attempts go into one folder."""
        place = (first.member.party.replica, first.env["GROUP_RANK"])
        if place not in self._logs or self._logs[place].options != options:
            self._logs[place] = HostLogs(options, self._run_folder / "logs")
        return self._logs[place]


def _with_script(program: Program, workload: Any, script: Script, local_rank: int) -> Program:
    """The program that runs this host's script, with `${local_rank}` in its arguments filled in."""
    args = [Template(word).safe_substitute(local_rank=local_rank) for word in script.args]
    if script.kind == "program":
        return replace(program, argv=[script.target, *args])
    own = script._with_args(args)
    # The job may have put the script inside a workload of another kind, which each rank must still run.
    workload = own if isinstance(workload, Script) else replace(workload, script=own)
    return replace(program, function=pack("launch", partial(run_rank, workload)))


def _with_threads(program: Program, threads: str | None) -> Program:
    """The job's own value is the controller's, and another host may have more ranks, or its own setting."""
    env = {name: value for name, value in program.env.items() if name != _THREADS}
    if threads:
        env[_THREADS] = threads
    return replace(program, env=env)


def _with_routes(
    start: RankStart, local_rank: int, routes: Mapping[int, StreamRoute], options: LogOptions
) -> Program:
    """The rank's program, with each of its streams sent where `routes` says."""
    launcher = start.member.host.launcher
    copies = []
    echo_prefixes = {}
    for fd, route in routes.items():
        prefix = options.prefix(local_rank, start.env) if route.is_teed else ""
        if route.file:
            copies.append(wire.OutputCopy(fd, route.file))
        if not route.is_shown:
            continue
        if route.is_teed and route.filtered_file and options.needles[fd]:
            copies.append(wire.OutputCopy(fd, route.filtered_file, prefix, list(options.needles[fd])))
        if launcher and not launcher.is_controller:  # Each launcher shows the ranks of its own host.
            copies.append(wire.OutputCopy(fd, "", prefix))
        else:
            echo_prefixes[fd] = prefix
    error_file = start.env.get("TORCHELASTIC_ERROR_FILE")
    folders = [str(Path(error_file).parent)] if error_file else []
    return replace(start.program, copies=copies, echo_prefixes=echo_prefixes, folders=folders)
