"""What the parts of one running job share."""

import math
import secrets
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from otptorch.journal.events import DrainStarted
from otptorch.training.control.escalation import Answer, Escalation
from otptorch.training.control.faults import Injector
from otptorch.training.control.hangs import HangWatch
from otptorch.training.control.incidents import Incidents
from otptorch.training.control.loans import Loans
from otptorch.training.control.recovery import Recovery
from otptorch.training.control.roster import Roster
from otptorch.training.control.standby import STANDBY, Bench
from otptorch.training.protocol.messages import Drain
from otptorch.training.settings import JobTimeouts, RankSettings
from otptorch.training.workloads import Script, Titan
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context

if TYPE_CHECKING:
    from otptorch.training.control.job import TrainingJob

# Once enough replicas are ready, how long the first quorum waits for the rest, to spare them a heal.
_GATHER_SECONDS = 10.0


class Coordinator:
    def __init__(self, job: "TrainingJob", context: Context) -> None:
        self.job = job
        self.allocator = job.on.fitted(
            hosts=job.hosts_per_replica,
            procs=job.procs_per_host,
            ship=job.workload.files if isinstance(job.workload, Script | Titan) else (),
            shared=[str(job.checkpoints.folder)] if job.checkpoints else [],
        )
        self.scripted = isinstance(job.workload, Script)
        # A script that knows nothing of TorchFT: one replica, and no Lighthouse.
        self.plain = job.replicas is None
        self.replicas = replicas = job.replicas or 1
        self.roster = Roster(replicas, job.min_replicas, context.emit, scripted=self.scripted)
        self._timeouts = JobTimeouts(**vars(job.timeouts), ranks=replicas * job.ranks)
        self.hangs = HangWatch(self.roster, self._timeouts, plain=self.plain, can_mark=not self.scripted)
        self.escalation = Escalation(self.roster, replicas, job.max_restarts, plain=self.plain)
        self.injector = Injector(self.roster, replicas, job.ranks, plain=self.plain)
        self.incidents = Incidents(context.shared)
        self.loans = Loans(self.roster)
        self.benches = [Bench() for _ in range(replicas)]
        self.recoveries = [Recovery() for _ in range(replicas)]
        # At each replica's last two commits. Its death may undo the very last.
        self.batches = [deque([0], maxlen=2) for _ in range(replicas)]
        self._context = context
        self._secret = secrets.token_bytes(32)
        # Not under the job's own scope, because hangs must still be found while it drains.
        self._scope = trio.CancelScope()
        context.shared.spawn(self._watch)

    async def _watch(self) -> None:
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.hangs.run)
                if not self.plain:
                    nursery.start_soon(self._gather)
                if self.job.faults:
                    nursery.start_soon(self.injector.follow, self.job.faults)

    def close(self) -> None:
        self._scope.cancel()

    async def settings(self, replica: int) -> RankSettings:
        """Call it once the replica has its hosts, when the allocator knows what it asked for."""
        job = self.job
        return RankSettings(
            replica,
            job.replicas,
            job.sync,
            self._timeouts,
            job.checkpoints,
            self._secret,
            job.collectives,
            gpus=await self.allocator.gpus_asked(self._context.shared),
            has_shared_compile_cache=job.compile_cache is not None,
        )

    def environment(self, replica: int) -> dict[str, str]:
        env = {"TORCHELASTIC_MAX_RESTARTS": str(self.job.max_restarts)}
        if not self.plain:
            env["TORCHFT_LIGHTHOUSE"] = self.roster.beacon.address
            env["REPLICA_GROUP_ID"] = str(replica)
            env["NUM_REPLICA_GROUPS"] = str(self.replicas)
            # TorchFT would make it 60 s, and a group's first call waits for a joiner's first step.
            if (name := "TORCH_NCCL_NONBLOCKING_TIMEOUT") not in self.job.program.env:
                env[name] = str(math.ceil(self.job.timeouts.for_collective))
        if self.job.compile_cache:  # One each, since many writers to a network folder trip each other.
            env["TORCHINDUCTOR_CACHE_DIR"] = str(Path(self.job.compile_cache) / f"replica-{replica}")
        return env

    def decide(self, replica: int, exit: Exit) -> Answer:
        if exit.name == STANDBY:
            return self.benches[replica].decide()
        return self.escalation.in_replica(replica, exit)

    async def _gather(self) -> None:
        while not self.roster.has_enough:
            await trio.sleep(0.1)
        await trio.sleep(_GATHER_SECONDS)
        self.roster.open()

    async def drain(self) -> None:
        """End all replicas at once, before the ordered stop takes them one by one."""
        self.roster.end(complete=False)
        seats = list(self.roster.seats.values())
        self._context.emit(DrainStarted(self.job.shutdown))
        for seat in seats:
            seat.tell(Drain(whole_job=True, seconds=self.job.shutdown))
            seat.group.context.scope.cancel()
        for seat in seats:
            await seat.group.context.ended.wait()
