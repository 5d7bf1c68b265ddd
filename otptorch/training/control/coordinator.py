"""What the parts of one running job share."""

import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import trio

from otptorch.cluster import Local
from otptorch.journal.events import DrainStarted, Event, NumbersLogged
from otptorch.runtime.debuggers import debuggers_of
from otptorch.runtime.group import Store
from otptorch.runtime.takeover.succession import Succession
from otptorch.training.control.bad_samples import SampleInquiry
from otptorch.training.control.calls import TrainerCalls
from otptorch.training.control.escalation import Answer, Escalation
from otptorch.training.control.evictions import Evictions
from otptorch.training.control.faults import Injector
from otptorch.training.control.folders import JobFolders
from otptorch.training.control.hangs import HangWatch
from otptorch.training.control.incidents import Incidents
from otptorch.training.control.lighthouse import Lighthouse
from otptorch.training.control.recovery import Recovery
from otptorch.training.control.roster import LiveRoster
from otptorch.training.control.snapshots import SnapshotHosts
from otptorch.training.control.spec import JobSpec
from otptorch.training.control.standby_slot import STANDBY, StandbySlot
from otptorch.training.control.takeover import JobTakeover
from otptorch.training.control.tensorboard import NumbersBoard
from otptorch.training.protocol.history import HistoryKeeper
from otptorch.training.protocol.membership import GatheringOver, Membership, StopAsked
from otptorch.training.protocol.resumable_roster import ResumableRoster
from otptorch.training.protocol.script_roster import ScriptRoster
from otptorch.training.script.integrated import IntegratedScript
from otptorch.training.settings import EveryStep, JobTimeouts, RankSettings
from otptorch.training.workloads import Script, Titan
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context
from otptorch.tree.server import Server

# Once enough replicas are ready, how long the first quorum waits for the rest, to spare them a heal.
_GATHER_SECONDS = 10.0


class Coordinator:
    """Owns the parts of one attempt of a job, and runs their background services until `close`.

    The job's tree, in job.py, only starts and restarts things. Whatever concerns several replicas is a part
    here: the roster, the search for hangs, the choice between a restart and new hosts, and so on.
    """

    def __init__(self, job: JobSpec, context: Context) -> None:
        self.job = job
        self.allocator = job.on.fitted(
            hosts=job.hosts_per_replica,
            procs=job.procs_per_host,
            ship=job.workload.files if isinstance(job.workload, Script | IntegratedScript | Titan) else (),
            shared=[str(job.checkpoints.folder)] if job.checkpoints else [],
        )
        # The user's own script syncs, heals and saves, and there is no Replica in the ranks.
        self.scripted = isinstance(job.workload, Script)
        # A script that knows nothing of TorchFT: one replica, and no Lighthouse.
        self.plain = job.replicas is None
        replicas = job.replicas or 1
        self.takeover = JobTakeover(context)
        self.folders = JobFolders(
            context, self.takeover, needs_rescue_folder=not (self.scripted or job.checkpoints)
        )
        self.roster = LiveRoster(self._roster_machine(), context, self._record, job.shutdown, self.takeover)
        self.inquiry = SampleInquiry(self.roster, job.sync.every, skips=job.bad_samples == "skip")
        self.calls = TrainerCalls(context.path, self.roster)
        self.history = HistoryKeeper(job.ranks)
        # The last save that failed, unless one has succeeded since.
        self.failed_save: Exit | None = None
        self._timeouts = JobTimeouts(**vars(job.timeouts), ranks=replicas * job.ranks)
        # On one machine, new hosts would be the same machine again.
        evictions = Evictions(job.timeouts.slow, 0 if isinstance(job.on, Local) else job.max_reallocations)
        self.hangs = HangWatch(
            self.roster,
            self._timeouts,
            debuggers_of(context.shared.journal),
            plain=self.plain,
            can_mark=not self.scripted,
            evictions=evictions,
        )
        self.escalation = Escalation(self.roster.machine, job, self._refund)
        self.injector = Injector(
            self.roster, job.ranks, plain=self.plain, takes_snapshots=job.takes_snapshots
        )
        self.incidents = Incidents(context.shared)
        self.standby_slots: defaultdict[int, StandbySlot] = defaultdict(StandbySlot)
        self.recoveries: defaultdict[int, Recovery] = defaultdict(Recovery)
        # How many batches each replica had committed at its last two commits. A new attempt is told the older
        # count, since the replica's death may have undone the very last commit.
        self.batches: defaultdict[int, deque[int]] = defaultdict(lambda: deque([0], maxlen=2))
        # One change of the job's size is made at a time.
        self.scaling = trio.Lock()
        self._board: NumbersBoard | None = None
        self._context = context
        self._secret = context.shared.service(Succession).secret(context)
        self.snapshots = SnapshotHosts(job, self.allocator, self.roster, context.shared, self._secret)
        self._is_closed = trio.Event()
        self._start_service("hang watch", self.hangs.run)
        if not self.plain:
            self._start_service("wait for the first quorum", self._gather)
        if job.faults:
            self._start_service(
                "fault injector", partial(self.injector.follow, job.faults, self._faults_done())
            )
        if self.takeover.term:
            self._prepare_takeover()

    def _faults_done(self) -> int:
        """How many of the job's planned faults earlier controllers have injected."""
        faults = self._context.shared.past.faults
        return sum(count for path, count in faults.items() if path.startswith(f"{self._context.path}/"))

    def _prepare_takeover(self) -> None:
        """Begin from what an earlier controller has recorded, and keep the record for a later one."""
        record = self.takeover.record
        if record.milestones:
            self.roster.machine.replicas = record.milestones.replicas
        self.hangs.allow(record.deadline)
        if self.scripted and self._context.is_resumed:
            self.incidents.report_missed(self._context.path)
        # On loopback, Managers connect straight to the Lighthouse, so a new one must take the old port. On a
        # cluster, the ranks' tunnels follow it to any port.
        if self.allocator.controller_address() is None:
            self.roster.lighthouse.address = record.lighthouse
            self.roster.lighthouse.on_address = lambda address: self.takeover.note(lighthouse=address)
        self._start_service(
            "record of the job", partial(self.takeover.keep_noting, lambda: self.hangs.deadline)
        )

        async def finish_after_boot() -> None:
            await self._context.settled.wait()
            self.finish_takeover()

        self._context.shared.spawn(finish_after_boot)

    def finish_takeover(self) -> None:
        """Rebuild the roster from the ranks that have been adopted, unless that has been done.

        Call it when every replica that lives on has been added to the roster, or the job cannot wait for
        more.
        """
        if self.takeover.is_over.is_set():
            return
        attempts = list(self.roster.attempts.values())
        event = self.takeover.event(
            {each.replica: [member.transcript for member in each.group.members] for each in attempts}
        )
        for attempt in attempts:
            attempt.group.resume()
        self.calls.take_over(event)
        self.roster.take_over(event)

    @property
    def replicas(self) -> int:
        """How many the job is to have now."""
        return self.roster.machine.replicas

    @property
    def store(self) -> Store:
        """How each replica's store is set up. The ranks of its peers use that store too."""
        return Store(self.job.master_addr, self.job.master_port, self._secret)

    def lighthouse(self) -> Lighthouse:
        """The child spec of the job's Lighthouse."""
        return Lighthouse(
            "lighthouse", self.roster.lighthouse, self.allocator.controller_address(), self._secret
        )

    def _record(self, event: Event) -> None:
        """Journal an event as the job's own, and pass logged numbers on to TensorBoard."""
        self._context.emit(event)
        self.snapshots.note(event)
        run_folder = self._context.shared.journal.folder
        if not isinstance(event, NumbersLogged) or run_folder is None:
            return
        if self._board is None and NumbersBoard.is_possible():
            self._board = NumbersBoard(run_folder / "tensorboard" / self._context.path)
            self._start_service("TensorBoard writer", self._board.run)
        if self._board:
            self._board.add(event)

    def _refund(self, replica: int, failure: Exit) -> None:
        """Give a replica back the restart that it spent on a failure that was its data's fault."""
        supervisor = self._context.node.children[f"replica-{replica}"].context
        if supervisor and isinstance(supervisor.server, Server):
            supervisor.server.budget.refund(failure)

    def _roster_machine(self) -> Membership[Any]:
        job = self.job
        if self.scripted:
            return ScriptRoster(job.replicas or 1, job.min_replicas, job.ranks)
        return ResumableRoster(
            job.replicas or 1,
            job.min_replicas,
            has_rounds=not isinstance(job.sync, EveryStep),
            has_epilogue=not isinstance(job.workload, Titan),
            can_rescue=self.folders.rescue is not None,
        )

    def _start_service(self, name: str, task: Callable[[], Awaitable[None]]) -> None:
        """Run a task until `close`, and again if it raises.

        It runs outside the job's own scope, because hangs must still be found while the job drains.
        """

        async def run_until_closed() -> None:
            with unwrapped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(task)
                    await self._is_closed.wait()
                    nursery.cancel_scope.cancel()

        self._context.shared.supervise(name, run_until_closed)

    def close(self, *, has_finished: bool) -> None:
        """End the services, fail the calls that wait, free the snapshots, and let go of the folders."""
        self._is_closed.set()
        self.calls.close()
        self.snapshots.close()
        self.folders.close(has_finished=has_finished)

    async def settings(self, replica: int) -> RankSettings:
        """What that replica's ranks are told when they start.

        Call it once the replica has its hosts, when the allocator knows how many GPUs it has asked for.
        """
        job = self.job
        return RankSettings(
            replica=replica,
            replicas=None if self.plain else self.replicas,
            sync=job.sync,
            timeouts=self._timeouts,
            checkpoints=job.checkpoints,
            secret=self._secret,
            collectives=job.collectives,
            gpus=await self.allocator.gpus_asked(self._context.shared),
            has_shared_compile_cache=job.compile_cache is not None,
            job=job.name,
            rescue_folder=self.folders.rescue,
            shutdown=job.shutdown,
            first_replicas=job.replicas or 1,
            check_drift=job.check_drift,
            snapshots=job.snapshots,
            expects_checkpoint=self.folders.had_checkpoint and not self.roster.machine.step,
        )

    def environment(self, replica: int) -> dict[str, str]:
        """The variables that a replica's ranks get beside torchrun's."""
        env = {"TORCHELASTIC_MAX_RESTARTS": str(self.job.max_restarts)}
        if not self.plain:
            env["TORCHFT_LIGHTHOUSE"] = self.roster.lighthouse.address
            env["REPLICA_GROUP_ID"] = str(replica)
            env["NUM_REPLICA_GROUPS"] = str(self.replicas)
            # TorchFT would set this to 60 s, but a group's first call waits for a joiner's first step.
            name = "TORCH_NCCL_NONBLOCKING_TIMEOUT"
            if name not in self.job.program.env:
                env[name] = str(math.ceil(self.job.timeouts.for_collective))
        # Each replica has a folder, since many writers to one network folder trip each other.
        if self.job.compile_cache:
            env["TORCHINDUCTOR_CACHE_DIR"] = str(Path(self.job.compile_cache) / f"replica-{replica}")
        return env

    def decide(self, replica: int, exit: Exit) -> Answer:
        """What that replica's supervisor is to do about the exit of one of its children."""
        if exit.name == STANDBY:
            return self.standby_slots[replica].decide()
        return self.escalation.in_replica(replica, exit)

    async def _gather(self) -> None:
        """Tell the roster when the first quorum has waited long enough for the slowest replicas."""
        while not self.roster.machine.has_enough:
            await trio.sleep(0.1)
        await trio.sleep(_GATHER_SECONDS)
        self.roster.handle(GatheringOver())

    async def drain(self) -> None:
        """End all replicas at once, before the ordered stop takes them one by one."""
        self.finish_takeover()
        attempts = list(self.roster.attempts.values())
        if attempts:
            self._context.emit(DrainStarted(self.job.shutdown))
        self.roster.handle(StopAsked())
        for attempt in attempts:
            attempt.group.context.scope.cancel()
        for attempt in attempts:
            await attempt.group.context.ended.wait()
