"""A training job: the ordinary tree that its settings make, and how the job as a whole ends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import trio

from otptorch.actors.errors import ActorDied
from otptorch.journal.events import JobFinished, JobScaled, Status, SupervisorGaveUp
from otptorch.training.control.calls import TrainerCalls, TrainerHandle
from otptorch.training.control.coordinator import Coordinator
from otptorch.training.control.escalation import EPILOGUE_FAILED
from otptorch.training.control.spec import JobSpec
from otptorch.training.control.standby import Standby
from otptorch.training.control.standby_slot import STANDBY
from otptorch.training.control.trainers import Trainers
from otptorch.training.protocol.membership import Resized
from otptorch.training.protocol.roster import Roster
from otptorch.tree.checks import check_count
from otptorch.tree.child import Child
from otptorch.tree.exits import Exit, SpecError
from otptorch.tree.node import Context, Handle, Node, Shared
from otptorch.tree.supervisor import Supervisor, SupervisorHandle

# A larger number is a slip of the hand, and would keep the controller busy starting replicas for hours.
_MOST_REPLICAS = 16384


@dataclass(frozen=True, eq=False, kw_only=True)
class _ReplicaSupervisor(Supervisor):
    """A supervisor that labels every event beneath it with its replica's number."""

    replica: int

    @property
    def labels(self) -> Mapping[str, int]:
        return {"replica": self.replica}


def _replica(coordinator: Coordinator, number: int) -> Child:
    """One replica's branch of the tree: a supervisor that holds its hosts, over its ranks and its standby."""
    job = coordinator.job
    trainers = Trainers(
        "trainers",
        coordinator,
        number,
        restart="transient",
        significant=True,
        shutdown=job.shutdown,
        start_timeout=job.timeouts.startup,
    )
    standby = [Standby(STANDBY, coordinator, number, restart="transient")] if job.standby else []
    return _ReplicaSupervisor(
        f"replica-{number}",
        [trainers, *standby],
        replica=number,
        on=coordinator.allocator,
        max_restarts=job.max_restarts,
        within=job.within,
        decide=partial(coordinator.decide, number),
        auto_shutdown="any_significant",
        restart="transient",
        significant=True,
    )


@dataclass(frozen=True, eq=False)
class TrainingJob(JobSpec):
    """Replicas that train one model together, and carry on when one of them fails.

    It is an ordinary supervision tree. Run it with `otp.run(job)` or `otptorch run`, or make it a child of a
    larger tree.

    Args:
        name: The job's name in the tree. Its checkpoints record it, so keep it the same to resume.
        workload: What each rank runs: a function that takes a `Replica`, a `Titan` or a `Script`.
        replicas: How many copies of the model train. `None` runs a `Script` as torchrun would.
        hosts_per_replica: How many hosts each replica has.
        procs_per_host: How many ranks run on each host. Each gets one GPU where there are any.
        min_replicas: With fewer replicas than this, the rest wait. At the start, training begins 10 s after
            this many are ready, or as soon as all are.
        sync: How replicas keep in step: `EveryStep()`, which is the default, `LocalSGD()` or `DiLoCo()`.
        max_restarts: How often a replica may restart on the same hosts in `within` seconds. After that it
            gets new hosts.
        within: The window for `max_restarts`, in seconds.
        max_reallocations: How often the job as a whole may replace a replica's hosts. After that it gives up.
        standby: Keep a second set of ranks for each replica, set up and ready to take over at a restart.
        bad_samples: What to do about samples that kill whoever trains on them. `"fail"` saves and ends the
            job, and `"skip"` records them and goes on.
        on: Where hosts come from: an allocator from `otptorch.cluster`. The default is `Local()`.
        checkpoints: Where and how often to save, as `Checkpoints`.
        compile_cache: A folder that all hosts mount, in which `torch.compile` keeps its work.
        timeouts: The deadline for a hang and the bounds on waits, as `Timeouts`.
        faults: A schedule of faults to inject, as `Faults`.
        collectives: What carries syncs between GPUs. `"torchft"` is TorchFT's process group, and `"native"`
            is otptorch's own NCCL or RCCL communicator.
        check_gpus: Whether to test each host's GPUs before its ranks start.
        check_drift: Whether replicas prove that their weights and optimizers are equal, and heal if not.
        snapshots: Whether a replica that trains alone keeps a recent copy of its state in its hosts' memory,
            to resume from after a crash. It does so only where that takes at most half of the free memory.
        preload: More modules to import in the warm parent that ranks are forked from, beside torch, TorchFT
            and TorchTitan. `[]` starts every rank in a new interpreter.
        env: Environment variables for the ranks. Where ranks share a host, `OMP_NUM_THREADS` is 1 unless you
            set it.
        master_addr: The address on which a replica's store listens. On one machine, the default is loopback.
        master_port: That store's port, for a job of one replica. The default is a free one.
        shutdown: The seconds that a stop may take. After half of them the round is cut short, to leave the
            rest for saving.

    Raises:
        SpecError: A setting cannot work. The message says what to change.

    Example:
        ```python
        job = TrainingJob("sine", train, replicas=3, checkpoints=Checkpoints("ckpt", every=500))
        otp.run(job)
        ```
    """

    def _tree(self, coordinator: Coordinator) -> Supervisor:
        """The job's own supervisor, over the Lighthouse and the replicas. To restart a replica is to get new
        hosts.
        """
        lighthouse = [] if coordinator.plain else [coordinator.lighthouse()]
        return Supervisor(
            self.name,
            [*lighthouse, *(_replica(coordinator, number) for number in range(coordinator.replicas))],
            max_restarts=self.max_reallocations,
            within=math.inf,
            decide=coordinator.escalation.in_job,
            auto_shutdown="all_significant",
        )

    def make_handle(self, node: Node) -> Handle:
        return JobHandle(node)

    async def run(self, context: Context) -> Exit:
        running = context.shared.service(_RunningJobs)
        coordinator = running[context.path] = Coordinator(self, context)
        try:
            refusal = coordinator.folders.claim(self.checkpoints)
            if refusal:
                context.outcome = context.exit("crash", refusal)
            else:
                context.outcome = await self._tree(coordinator).run(context, coordinator.drain)
        finally:  # A stop arrives as a cancellation, and a drain can fail too.
            del running[context.path]
            _fail_if_unfinished(context, coordinator)
            for replica in context.node.children.values():  # The job's own exit answers for them.
                context.shared.unmended.mend(replica.path)
            status = _status(context, coordinator)
            # Replicas that all exit in their loops have finished too, but may have exported nothing.
            coordinator.close(has_finished=status == coordinator.roster.machine.ending == "finished")
            context.emit(JobFinished(status, coordinator.roster.machine.step))
        return context.outcome


def _fail_if_unfinished(context: Context, coordinator: Coordinator) -> None:
    """Once every replica has ended, turn a success into a failure if the job has left anything undone.

    That is a last save that was not made, or code after the loop that failed or never ran.
    """
    outcome = context.outcome or context.exit("shutdown")
    if outcome.failed:
        return
    why = EPILOGUE_FAILED
    failure = coordinator.escalation.epilogue_error()
    if failure is None:
        why = coordinator.roster.machine.unfinished() or ""
        failure = coordinator.failed_save
    if why:
        context.outcome = replace(outcome, reason="gave_up", why=why, first=failure, last=failure)
        context.emit(SupervisorGaveUp(why, context.outcome.cause))


def _status(context: Context, coordinator: Coordinator) -> Status:
    if context.outcome and context.outcome.failed:
        return "gave_up"
    return "finished" if coordinator.roster.machine.is_complete else "stopped"


class _RunningJobs(dict[str, Coordinator]):
    """The coordinator of each job that is running in a tree, by its path. A handle finds its job here."""

    def __init__(self, shared: Shared) -> None:
        super().__init__()


class JobHandle(SupervisorHandle):
    """A live training job, as `tree["job"]` gives it."""

    @property
    def _coordinator(self) -> Coordinator:
        coordinator = self._node.shared.service(_RunningJobs).get(self.path)
        if coordinator is None:
            raise LookupError(f"{self.path} is not running.")
        return coordinator

    @property
    def trainer(self) -> TrainerHandle:
        """The endpoints of the object that the training function gives to `replica.serve`.

        Example:
            ```python
            weights = await tree["job"].trainer.weights.call_one()
            ```
        """
        return TrainerHandle(self._calls)

    def _calls(self) -> TrainerCalls:
        """The running job's calls. A handle looks them up for each call, since the job may have been
        restarted.
        """
        coordinator = self._node.shared.service(_RunningJobs).get(self.path)
        if coordinator is None:
            raise ActorDied(self.path, "is not running")
        if not isinstance(coordinator.roster.machine, Roster):
            raise TypeError(f"{self.path} runs a Script, which has no endpoints. They need replica.serve().")
        return coordinator.calls

    def inject(self, kind: str, *, replica: int | None = None, rank: int = 0) -> str:
        """Inject a fault now, as `otptorch inject` does, and return the path of its target.

        Args:
            kind: The kind of fault, such as `"kill"` or `"hang"`.
            replica: The replica to strike. The default is the last one.
            rank: The rank of that replica.

        Raises:
            SpecError: There is no such kind.
            LookupError: That process is not running now.
        """
        return self._coordinator.injector.inject(kind, replica, rank)

    def check_scale(self, replicas: int) -> None:
        """Raise what `scale` would for that many replicas, and change nothing."""
        job, roster = self._coordinator.job, self._coordinator.roster.machine
        check_count("scale", "replicas", replicas, least=1)
        if not isinstance(roster, Roster) or roster.has_own_sources:
            raise SpecError(
                f"scale: each replica of {self.path} reads its own share of the data, which would be lost or "
                "repeated. A job can be scaled if it reads through replica.loader or replica.stream."
            )
        if not job.min_replicas <= replicas <= _MOST_REPLICAS:
            raise SpecError(
                f"scale: {self.path} can have from {job.min_replicas} replicas, its min_replicas, to "
                f"{_MOST_REPLICAS}."
            )
        if roster.is_ending:
            raise LookupError(f"{self.path} is ending.")

    async def scale(self, replicas: int) -> None:
        """Change the number of replicas, as `otptorch scale` does. No other replica restarts.

        New replicas get hosts, heal and join as a replacement does, and this call does not wait for that.
        When there are to be fewer, the highest-numbered leave after their next sync and give their hosts
        back, and this call returns once they have.

        Raises:
            SpecError: The job cannot have that many, or reads its data in a way that cannot be scaled.
            LookupError: The job is not running.
        """
        coordinator = self._coordinator
        async with coordinator.scaling:
            self.check_scale(replicas)
            before = coordinator.replicas
            coordinator.roster.record(JobScaled(replicas))
            coordinator.roster.handle(Resized(replicas))
            with trio.CancelScope(shield=True):  # The roster and the tree must not be left at odds.
                for number in reversed(range(replicas, before)):
                    await self.terminate_child(f"replica-{number}")
                for number in range(before, replicas):
                    # A replica that was scaled away keeps its place in the tree, and so its count of
                    # attempts.
                    if f"replica-{number}" in self._node.children:
                        await self.restart_child(f"replica-{number}")
                    else:
                        await self.start_child(_replica(coordinator, number))
