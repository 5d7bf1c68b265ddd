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
from otptorch.training.control.lighthouse import Lighthouse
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
    replica: int

    @property
    def labels(self) -> Mapping[str, int]:
        return {"replica": self.replica}


def _replica(coordinator: Coordinator, number: int) -> Child:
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

    A replica restarts in place up to `max_restarts` times in `within` seconds, and then gets a new
    allocation. After `max_reallocations` of those, the job gives up. `shutdown` bounds a drain.
    `replicas=None` runs a Script as torchrun would, without TorchFT. `preload=[]` turns forking off.
    """

    def _tree(self, coordinator: Coordinator) -> Supervisor:
        on = coordinator.allocator
        contact = coordinator.roster.lighthouse
        lighthouse = [] if coordinator.plain else [Lighthouse("lighthouse", contact, on.controller_address())]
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
                context.shared.abandoned.pop(replica.path, None)
            status = _status(context, coordinator)
            # Replicas that all exit in their loops have finished too, but may have exported nothing.
            coordinator.close(has_finished=status == coordinator.roster.machine.ending == "finished")
            context.emit(JobFinished(status, coordinator.roster.machine.step))
        return context.outcome


def _fail_if_unfinished(context: Context, coordinator: Coordinator) -> None:
    """Every replica has ended. The job succeeds only if all that it was to do has been done."""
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
    def __init__(self, shared: Shared) -> None:
        super().__init__()


class JobHandle(SupervisorHandle):
    """A live training job."""

    @property
    def _coordinator(self) -> Coordinator:
        coordinator = self._node.shared.service(_RunningJobs).get(self.path)
        if coordinator is None:
            raise LookupError(f"{self.path} is not running.")
        return coordinator

    @property
    def trainer(self) -> TrainerHandle:
        """The endpoints of the object that the training function gives to `replica.serve`.

        weights = await tree["job"].trainer.weights.call_one()
        """
        return TrainerHandle(self._calls)

    def _calls(self) -> TrainerCalls:
        coordinator = self._node.shared.service(_RunningJobs).get(self.path)
        if coordinator is None:
            raise ActorDied(self.path, "is not running")
        if not isinstance(coordinator.roster.machine, Roster):
            raise TypeError(f"{self.path} runs a Script, which has no endpoints. They need replica.serve().")
        return coordinator.calls

    def inject(self, kind: str, *, replica: int | None = None, rank: int = 0) -> str:
        """Inject a fault now, by default into the last replica. Returns the target's path."""
        return self._coordinator.injector.inject(kind, replica, rank)

    def check_scale(self, replicas: int) -> None:
        """Raises what `scale` would, and changes nothing."""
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
        """Change the number of replicas. No other replica restarts.

        New ones get hosts, heal and join as a replacement does; this does not wait for that. The highest
        ones leave after their next sync and give their hosts back, and this returns once they have.
        Raises SpecError if the job cannot have that many, and LookupError if it is not running.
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
                    if f"replica-{number}" in self._node.children:  # It counts on from its last attempt.
                        await self.restart_child(f"replica-{number}")
                    else:
                        await self.start_child(_replica(coordinator, number))
