"""Hosts from Slurm: a batch job for each allocation, or a step in the job that the controller runs in."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.cluster.booking import Order
from otptorch.cluster.remote import Cluster
from otptorch.cluster.slurm_commands import Queue, SlurmUnavailable, expand_nodes, jobs_named, run
from otptorch.cluster.slurm_sizes import Shares, UserChoices
from otptorch.cluster.slurm_steps import hold_step, resume_step
from otptorch.tree.checks import check_count
from otptorch.tree.exits import SpecError
from otptorch.tree.node import Shared

# The states of a job that may yet run, of one that Slurm keeps for a requeue, and of one that lost its nodes
# through no fault of its own.
_LIVE = {"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"}
_HELD = {"REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_TAKEN_AWAY = {"PREEMPTED", "TIMEOUT", "CANCELLED", "SUSPENDED"}
# A job that waits for one of these reasons will wait for ever.
_HOPELESS = re.compile(
    r"PartitionTimeLimit|InvalidQOS|BadConstraints|MaxMemPerLimit|DependencyNeverSatisfied"
    r"|(Account|QOS)NotAllowed|(QOS|Assoc)(Max\w+Per(Job|Node)(Limit)?|Min\w+)"
)
# Options that would undo what otptorch relies on, and what to do without them.
_BARRED = {
    r"--(job-name|comment|nodes|ntasks|ntasks-per-node|partition|signal)|-[JNnp]": (
        "otptorch sets {flag} itself, from its settings. Leave it out of options"
    ),
    r"--(array|requeue|wrap|wait|test-only|quiet)|-[aWQ]": (
        "otptorch could not follow a job that has {flag}. Leave it out of options"
    ),
    r"--clusters?|-M": "squeue and scancel would not get {flag}. Export SLURM_CLUSTERS, with one name",
    r"-x": "otptorch adds its suspects to your list of nodes, so write {flag} as --exclude=NODES",
}
# Given to sbatch, these would put the batch script in the container, where there is no srun.
_CONTAINER_OPTIONS = ("--container", "--no-container")
# The most seconds that sbatch's --signal takes.
_LONGEST_WARNING = 65535
_RETRY_SECONDS = 5.0
_CLEAN_UP_SECONDS = 60.0


def _seconds(time: str) -> int | None:
    """The seconds in a time limit of any of Slurm's forms, or None if it is of none. 0 means no limit."""
    if time.lower() in ("unlimited", "infinite"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", time)
    if not match:
        return None
    days, *parts = match.groups()
    # The first number is hours in "D-H:M" and "H:M:S", but minutes in "M" and "M:S".
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    seconds = sum(int(part or 0) * unit for part, unit in zip(parts, units, strict=True))
    return int(days or 0) * 86400 + seconds


def _is_option(word: object) -> bool:
    return isinstance(word, str) and word.startswith("-") and word.isprintable()


def _job_id(answer: str) -> str:
    """The id in sbatch's output. A site's wrapper may print more than the "id" or "id;cluster" asked for."""
    ids: list[str] = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", answer)
    if not ids:
        raise AllocationError(f"sbatch named no job in its answer, {answer.strip()!r}")
    return ids[-1]


@dataclass(frozen=True, kw_only=True)
class Slurm(Cluster):
    """Hosts from Slurm. Each allocation is a batch job. The settings of `Cluster` apply too.

    Args:
        partition: `sbatch --partition`. The default is Slurm's.
        account: `sbatch --account`.
        time: `sbatch --time`, such as `"4:00:00"`.
        gpus: `--gres=gpu:N`. The default is one for each process, if the partition has any. For GPUs of one
            type, leave this out and put `--gres=gpu:h100:8` in `options`.
        cpus: `--cpus-per-task`, for each host. It bounds the ranks even with `--exclusive`. The default is
            the GPUs' share of a node.
        memory: `--mem`, for each host. The default is the GPUs' share of a node.
        options: More arguments of `sbatch`, one word each. Those for a container, such as pyxis's
            `--container-image`, go to `srun`. Slurm writes no output file unless you add `--output=FILE`,
            which keeps the agents' own output.
        srun_options: More arguments of the `srun` that starts the agents, such as `["--mpi=none"]`.
        warning: This many seconds before its time limit, a replica drains and gets a new allocation. Keep it
            above the job's `shutdown`.
        inside: Take whole nodes of the job that the controller runs in, and submit none. `options` then go to
            `srun`.

    Raises:
        SpecError: A setting cannot work. The message says what to change.

    Example:
        ```python
        Slurm(partition="gpu", time="4:00:00", options=["--qos=high", "--exclusive"], spares=1)
        ```
    """

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    cpus: int | None = None
    memory: str | None = None
    options: Sequence[str] = ()
    srun_options: Sequence[str] = ()
    warning: int = 180
    inside: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_text("partition", "account", "time", "memory")
        check_count("Slurm", "cpus", 1 if self.cpus is None else self.cpus, least=1)
        check_count("Slurm", "warning", self.warning, least=1)
        self._check_options("options")
        self._check_options("srun_options")
        if self.warning > _LONGEST_WARNING:
            raise SpecError(f"Slurm: warning is {self.warning}. Use {_LONGEST_WARNING} seconds or fewer.")
        limit = _seconds(self.time or "0")
        if limit is None:
            raise SpecError(f"Slurm: time is {self.time!r}. Use a form such as '90', '4:00:00' or '2-12'.")
        # Slurm may send the warning up to a minute early.
        if 0 < limit <= self.warning + 60:
            raise SpecError(
                f"Slurm: a time of {self.time} would be over as it began, since its warning comes "
                f"{self.warning} s before the end, or a minute sooner. Raise time, or lower warning."
            )
        if not isinstance(self.inside, bool):
            raise SpecError(f"Slurm: inside is {self.inside!r}. Use True or False.")
        if self.inside and (self.partition or self.account or self.time):
            raise SpecError("Slurm: inside a job, the partition, account and time are its. Leave them out.")

    def _check_options(self, name: str) -> None:
        """Raise SpecError unless the field `name` is a list of options that otptorch can work with."""
        options = getattr(self, name)
        if not isinstance(options, list | tuple) or not all(map(_is_option, options)):
            raise SpecError(f"Slurm: {name} is {options!r}. Use one word for each, such as ['--qos=high'].")
        for word in options:
            flag = word.partition("=")[0] if word.startswith("--") else word[:2]
            for flags, words in _BARRED.items():
                if re.fullmatch(flags, flag):
                    raise SpecError(f"Slurm: {words.format(flag=flag)}.")

    async def hold(self, order: Order) -> str:
        if self.inside:
            return await hold_step(self, order)
        gpus, share = await self._size(order)
        arguments = self.arguments(order, gpus, is_sized=share is not None)
        try:
            return await self._hold_job(order, [*(share or ()), *arguments])
        except AllocationError as error:
            if not share:
                raise
            # The share was our idea, and a site may limit or forbid it in ways that we cannot read.
            order.waiting(f"Slurm refused {' '.join(share)}, so asking without: {error}")
        order.id = ""
        return await self._hold_job(order, self.arguments(order, gpus))

    async def _hold_job(self, order: Order, arguments: Sequence[str]) -> str:
        """Submit a job and watch it. However that ends, the job is cancelled."""
        try:
            await self._submit(order, arguments)
            return await self._watch(order)
        finally:
            await self._cancel(order)

    async def resume(self, order: Order) -> str:
        if self.inside:
            return await resume_step(order)
        try:
            await trio.lowlevel.checkpoint()
            return await self._watch(order)
        finally:
            if not order.id:
                with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True), suppress(AllocationError):
                    order.id = await self._find(order)
            await self._cancel(order)

    async def _cancel(self, order: Order) -> None:
        if order.id:
            with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True), suppress(AllocationError):
                await run("scancel", "--quiet", order.id)

    async def _find(self, order: Order) -> str:
        """The id of the job that was submitted for this order, if there is one."""
        rows = (await jobs_named(order.tag)).items()
        return next((id for id, row in rows if row.comment == order.name and row.state != "CANCELLED"), "")

    def arguments(self, order: Order, gpus: int, *, is_sized: bool = False) -> list[str]:
        """For sbatch. `is_sized` says that the job's CPUs follow from its GPUs, unless `cpus` is set."""

        def joined(flag: str, ours: Iterable[str]) -> str:
            """The user's values of this flag and ours as one list, since Slurm keeps only a flag's last."""
            theirs = [word.removeprefix(flag) for word in self.options if word.startswith(flag)]
            return ",".join([*theirs, *ours])

        chosen = UserChoices.of(self.options)
        cpus = self.cpus
        # A number of CPUs for the task would also confine the agents to that many.
        if not (cpus or is_sized or chosen.cpus or chosen.whole_nodes):
            cpus = max(self.procs, 1)
        settings = {
            "job-name": order.tag,
            "comment": order.name,
            "nodes": self.hosts,
            "ntasks-per-node": 1,
            "cpus-per-task": cpus,
            "mem": self.memory,
            "partition": self.partition,
            "account": self.account,
            "time": self.time,
            "signal": f"USR1@{self.warning}",
            "output": "/dev/null",  # In a folder that the node lacks, a file would fail the job in silence.
        }
        exclude = joined("--exclude=", sorted(order.exclude))
        gres = joined("--gres=", [f"gpu:{gpus}"] if gpus else [])
        arguments = ["--parsable", "--no-requeue"]
        arguments += [f"--{name}={value}" for name, value in settings.items() if value]
        arguments += [word for word in self.options if not word.startswith(_CONTAINER_OPTIONS)]
        if gres:
            arguments.append(f"--gres={gres}")
        if exclude:
            arguments.append(f"--exclude={exclude}")
        return arguments

    def script(self, order: Order) -> bytes:
        """The batch script. It can hold the credentials, since only its owner can read a batch script.

        The last lines that the agents print become the job's comment, where the controller can read them.
        """
        container = [word for word in self.options if word.startswith(_CONTAINER_OPTIONS)]
        agents = shlex.join([*container, *self.srun_options, *order.agent_argv("-")])
        lines = [
            "#!/bin/bash",
            "trap : TERM USR1",  # The agents drain, and the job must last until they have.
            # Since Slurm 22.05, srun does not inherit the job's CPUs for each task.
            # It does inherit an --export=NONE, which would leave the agents without even a PATH.
            "srun --kill-on-bad-exit --cpu-bind=none --export=ALL "
            '${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} '
            f"{agents} <<'CREDENTIALS' 2>&1 | {{",
            order.credentials.decode(),
            "CREDENTIALS",
            "trap '' TERM USR1",
            "words=$(tee -a /dev/stderr | grep -v '^srun: ' | tail -n 2 |",
            "    tr -c '[:print:]' ' ' | tail -c 600)",
            '[ -z "$words" ] || scontrol update JobId="$SLURM_JOB_ID" Comment="$words"',
            "}",
            'exit "${PIPESTATUS[0]}"',
        ]
        return "\n".join([*lines, ""]).encode()

    async def _submit(self, order: Order, arguments: Sequence[str]) -> None:
        """Submit the job exactly once, and set `order.id`."""
        # An sbatch that got no answer may have submitted the job all the same.
        is_in_doubt = False
        while not order.id:
            try:
                if is_in_doubt:
                    order.id = await self._find(order)
                    if order.id:
                        return
                # If sbatch were cancelled half-way, we would not learn the id of the job that we must cancel.
                with trio.CancelScope(shield=True):
                    order.id = _job_id(await run("sbatch", *arguments, stdin=self.script(order)))
            except SlurmUnavailable as error:
                is_in_doubt = True
                order.waiting(str(error))
                await trio.sleep(_RETRY_SECONDS)

    async def _size(self, order: Order) -> tuple[int, list[str] | None]:
        """The GPUs to ask for on each host, and the options for the CPUs and memory that go with them."""
        while True:
            try:
                gpus = await self._gres_gpus(order.shared)
                return gpus, await self._share(order, gpus)
            except SlurmUnavailable as error:
                order.waiting(str(error))
                await trio.sleep(_RETRY_SECONDS)

    async def gpus_asked(self, shared: Shared) -> int | None:
        if self.gpus is None and self._options_ask_for_gpus:
            return 1  # They may count by the job, the node or the task, so only this much is sure.
        return await self._gres_gpus(shared) or self.gpus

    @property
    def _options_ask_for_gpus(self) -> bool:
        return any(re.match(r"--gpus|-G|--gres=.*gpu", word) for word in self.options)

    async def _gres_gpus(self, shared: Shared) -> int:
        """How many GPUs we ask for ourselves, with --gres."""
        if self.gpus is not None or self._options_ask_for_gpus or not self.procs:
            return self.gpus or 0
        return self.procs if await shared.service(Queue).has_gpus(self._partitions()) else 0

    async def _share(self, order: Order, gpus: int) -> list[str] | None:
        """The options that ask for the GPUs' share of a node's CPUs and memory. See slurm_sizes.py.

        It is None if the job has no size to go by, and empty if the user and the site have chosen everything.
        """
        chosen = UserChoices.of(self.options)
        needs_cpus = not (self.cpus or chosen.cpus)
        needs_memory = not (self.memory or chosen.memory)
        if chosen.whole_nodes and needs_memory:
            return ["--mem=0"]  # All of it. --exclusive by itself brings only the CPUs.
        if chosen.whole_nodes or not (gpus or self._options_ask_for_gpus):
            return None
        share = await order.shared.service(Shares).of(self._partitions())
        if share is None:
            return None
        options = []
        if needs_cpus and share.cpus:
            options.append(f"--cpus-per-gpu={share.cpus}")
        if needs_memory and share.megabytes:
            options.append(f"--mem-per-gpu={share.megabytes}M")
        return options

    def _partitions(self) -> list[str]:
        """The partitions that the job may go to, or none if that is left to Slurm's default."""
        return list(filter(None, (self.partition or os.environ.get("SBATCH_PARTITION", "")).split(",")))

    def _is_hopeless(self, reason: str) -> bool:
        """Whether a job that is pending for this reason can never start.

        Slurm gives the reason of one partition only, so a job that has several may yet be taken by another.
        """
        return len(self._partitions()) <= 1 and bool(_HOPELESS.fullmatch(reason))

    async def _watch(self, order: Order) -> str:
        """Pass the job's progress on to the order, and return how it has ended."""
        with order.shared.service(Queue).watching(order.tag, order.id) as watch:
            while True:
                row = await watch.next()
                if row.state not in (*_LIVE, "COMPLETING"):
                    break
                if row.state == "PENDING" and self._is_hopeless(row.reason):
                    raise AllocationError(f"job {order.id} can never start: {row.reason}")
                if row.state == "PENDING" and row.reason != "None":
                    order.waiting(f"Slurm job {order.id} is pending: {row.reason}")
                elif row.state in ("RUNNING", "COMPLETING"):
                    order.started()
                    order.hosts = order.hosts or await expand_nodes(row.nodes)
                elif row.state in _TAKEN_AWAY:
                    order.preempted()
        if row.state in _TAKEN_AWAY:
            order.preempted()
        order.hosts = order.hosts or await expand_nodes(row.nodes)
        ending = f"Slurm job {order.id}"
        if row.nodes:
            ending += f" on {row.nodes}"
        ending += f" is {row.state}"
        # The comment is the order's name, unless the batch script has put the agents' output there.
        if row.comment.strip() and row.comment not in ("(null)", order.name):
            ending += f": {row.comment.strip()}"
        return ending

    def scope(self) -> dict[str, str]:
        return {}

    @classmethod
    async def reap(cls, tag: str, scope: Mapping[str, str]) -> int:
        left = [id for id, row in (await jobs_named(tag)).items() if row.state in _LIVE | _HELD]
        if left:
            await run("scancel", "--quiet", *left)
        return len(left)
