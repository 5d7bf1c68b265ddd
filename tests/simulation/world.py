"""One simulated job: its shape, its faults, the order of its events, and a stand-in for the tree."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from otptorch.journal.causes import Hung
from otptorch.journal.events import SnapshotsStarted
from otptorch.training import Checkpoints
from otptorch.training.protocol import membership, messages
from otptorch.training.protocol.membership import Standing
from otptorch.training.protocol.place import Plan
from otptorch.training.protocol.progress import Progress
from otptorch.training.protocol.resumable_roster import ResumableRoster
from tests.simulation.checks import Checks, Model, Violation, require
from tests.simulation.collectives import Collective
from tests.simulation.ranks import Attempt, Checkpoint, Rank, Transfer
from tests.simulation.snapshots import Memory
from tests.simulation.takeover import FAULTS_WITHOUT_A_CONTROLLER, Takeovers

# Each is a method `_fault_NAME`, and this is how often it is tried. Some can strike only at certain moments.
FAULTS = {
    "kill": 5,
    "lost_host": 3,
    "mid_snapshot": 10,
    "failed_collective": 15,
    "failed_heal": 30,
    "hang": 2,
    "partition": 1,
    "preemption": 3,
    "failed_save": 1,
    "resize": 2,
    "call": 4,
    "drift": 4,
    "slow": 3,
    "stop": 0.5,
    "lost_controller": 0.5,
    "takeover": 8,
}
# A job that has not ended after so many events never will.
_MOST_EVENTS = 400_000


@dataclass(frozen=True)
class Shape:
    """The job, and how its loop is written."""

    replicas: int
    ranks: int
    min_replicas: int
    # None is EveryStep. LocalSGD and DiLoCo differ only in their arithmetic.
    steps_per_round: int | None
    steps: int
    checkpoints: Checkpoints | None
    # The replica that breaks out of its loop two steps early, if any does.
    breaks: int | None
    plan: Plan
    # How many turns a loop over batches accumulates for each step.
    turns: int
    # Whether the loop steps two optimizers in turn, whether it calls meetings, and whether DiLoCo streams.
    steps_in_turn: bool
    meets: bool
    streams: bool
    # The loop takes no step without the replicas whose numbers are below this.
    awaits: int = 0
    has_snapshots: bool = False

    def shard_size(self, shard):
        """Shards are of unequal lengths, if they end at all."""
        return self.plan.end + shard % 3 if self.plan.end else 200

    def all_data(self):
        if self.plan.kind == "samples":
            return set(range(self.plan.end))
        return {
            (shard, batch) for shard in range(self.plan.shards) for batch in range(self.shard_size(shard))
        }

    @property
    def save_every(self):
        return self.checkpoints.every if self.checkpoints else None

    @classmethod
    def random(cls, chance):
        replicas = chance.choices(range(1, 9), [4, 12, 12, 4, 1, 1, 0.5, 0.5])[0]
        steps_per_round = chance.choice([None, None, 2, 4])
        return cls(
            replicas,
            ranks=chance.choices(range(1, 9), [16, 10, 2, 1, 0.5, 0.3, 0.3, 0.3])[0],
            min_replicas=chance.choice([1, 1, chance.randint(1, replicas)]),
            steps_per_round=steps_per_round,
            steps=chance.randint(4, 10),
            checkpoints=chance.choice([None, Checkpoints("/saves", every=3)]),
            breaks=chance.choice([None, None, None, chance.randrange(replicas)]),
            plan=random_plan(chance, replicas),
            turns=chance.choice([1, 1, 2]),
            steps_in_turn=chance.random() < 0.2,
            meets=chance.random() < 0.2,
            streams=steps_per_round is not None and chance.random() < 0.2,
            has_snapshots=chance.random() < 0.7,
        )


def random_plan(chance, replicas):
    per_step = chance.choice([0, chance.randint(1, 2 * replicas)])
    kind = chance.choice(["samples", "samples", "stream"] + ["own"] * (not per_step))
    if kind == "samples":
        end = None if per_step else chance.choice([None, chance.randint(2, 25 * replicas)])
        return Plan(kind, parts=2, per_step=per_step, end=end, size=10, batch_size=2)
    return Plan(kind, per_step=per_step, end=chance.choice([None, 2, 5]), shards=per_step or replicas)


class World:
    """Owns the roster, the attempts, the links between them, the disk, and the events that are ready."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.shape = Shape.random(self.chance)
        self.checks = Checks(self)
        # What happened, for the tests to see that schedules reach what they are meant to.
        self.seen = Counter()
        self.disk = {}
        self._rescued_steps = set()
        # Whether the job may fail, because its disk has, or because all holders of the state have died.
        self.has_excuse = False
        self.step_of_last_try_at_saving = 0
        self.announced_step = 0
        # The step of the replicas that were released because the job has ended.
        self.step_at_ending = 0
        self._ready = []
        self._attempts_started = 0
        self._failing_saves = 0
        self._cuts = []
        self._faults_left = self.chance.randint(0, 8)
        # Faults come close together in some schedules, so that they strike in each other's recoveries.
        self._fault_rate = self.chance.choice([0.02, 0.06, 0.2]) / (self.shape.replicas * self.shape.ranks)
        self._start_controller()

    def new_roster(self):
        shape = self.shape
        has_rounds = shape.steps_per_round is not None
        return ResumableRoster(
            shape.replicas, shape.min_replicas, has_rounds=has_rounds, has_epilogue=True, can_rescue=True
        )

    def _start_controller(self):
        shape = self.shape
        self.roster = self.new_roster()
        self.takeovers = Takeovers(self)
        self.checks.forget_versions()
        self.attempts, self.epilogues = {}, {}
        self._collectives, self._transfers = {}, defaultdict(Transfer)
        self._vouched, self._proposers = set(), {}
        self._staged, self._restoring = defaultdict(list), {}
        self.memory, self._resuming = Memory(self), {}
        self._failure = None
        self._calls = []
        self.sleepers = []
        for replica in range(shape.replicas):
            self.soon(self._start, replica)

    def run(self):
        """Raises Violation. Each event that is ready is as likely as any other to happen next."""
        chance, ready = self.chance, self._ready
        for _ in range(_MOST_EVENTS):
            if self._faults_left and self.attempts and chance.random() < self._fault_rate:
                self._inject()
            if ready:
                place = chance.randrange(len(ready))
                ready[place], ready[-1] = ready[-1], ready[place]
                event, arguments = ready.pop()
                event(*arguments)
            elif self.attempts:
                require(self._let_time_pass(), "the job is stuck")
            else:
                self._judge()
                return self
        raise Violation("the job does not end")

    def _judge(self):
        why = self._failure or self.roster.unfinished()
        self.seen["failed" if why else self.roster.ending or "stopped"] += 1
        if why:
            self.checks.failed(why)
        else:
            self.checks.succeeded()

    def soon(self, event, *arguments):
        self._ready.append((event, arguments))

    # The tree.

    def _start(self, replica):
        if self.takeovers.defer(self._start, replica):
            return
        if not self.roster.needs(replica) or replica in self.attempts:
            return
        self._attempts_started += 1
        attempt = self.attempts[replica] = Attempt(self, replica, f"{replica}:{self._attempts_started}")
        attempt.pace = self.chance.choice([1.0] * 6 + [3.0])
        attempt.ranks = [Rank(self, attempt, number) for number in range(self.shape.ranks)]
        self._tell_roster(membership.AttemptStarted(replica))
        for rank in attempt.ranks:
            self.soon(rank.resume)

    def rank_returned(self, rank):
        attempt = rank.attempt
        attempt.returned += 1
        if attempt.is_alive and attempt.returned == len(attempt.ranks):
            if rank.is_done:
                self.epilogues[attempt.replica] = tuple(
                    each.model._replace(calls=()) for each in attempt.ranks
                )
            self._end(attempt, has_returned=True)

    def _end(self, attempt, *, has_returned=False):
        if attempt.is_alive:
            attempt.is_alive = False
            self.soon(self._report_end, attempt, has_returned)

    def _report_end(self, attempt, has_returned):
        if self.attempts.get(attempt.replica) is not attempt:  # A new controller has not found it.
            return
        if self.takeovers.defer(self._report_end, attempt, has_returned):
            return
        if any(rank.to_roster for rank in attempt.ranks):  # A process's end comes after all that it sent.
            self.soon(self._report_end, attempt, has_returned)
            return
        self.remove(attempt, has_returned)
        self._tell_roster(membership.AttemptOver(attempt.replica, has_returned=has_returned))

    def remove(self, attempt, has_returned):
        del self.attempts[attempt.replica]
        if attempt.version is not None and not has_returned:
            holders = [each for each in self.attempts.values() if each.is_alive and each.version is not None]
            self.has_excuse |= not holders or all(each.is_released for each in holders)
            self.checks.has_died(attempt)
        self.soon(self._start, attempt.replica)

    def _give_up(self, why):
        self._failure = self._failure or why
        if self.takeovers.defer(self._give_up, why):
            return
        self._tell_roster(membership.StopAsked())

    def _tell_roster(self, event):
        for order in self.roster.handle(event):
            match order:
                case membership.TellRanks(replicas, message, number):
                    for replica in replicas:
                        self._send_to_ranks(self.attempts[replica], message, number)
                case membership.Note(event):
                    self.memory.note(event)
                    self.takeovers.journal(event)
                case membership.Vouch(ids):
                    self._vouched = set(ids)
                    self.soon(self._lighthouse_ticks)
                case membership.DismissAttempt(replica) | membership.FailAttempt(replica):
                    self.seen[type(order).__name__] += 1
                    self.checks.is_ended(self.attempts[replica])
                    self.soon(self._end, self.attempts[replica])

    # Links, each of which keeps its order.

    def _send_to_ranks(self, attempt, message, number):
        self.seen[type(message).__name__] += 1
        if isinstance(message, messages.Release):
            self.checks.is_ended(attempt)
            attempt.is_released = True
            if self.roster.ending:
                self.step_at_ending = max(self.step_at_ending, attempt.synced_step)
        if isinstance(message, messages.Rescue | messages.SaveLast):
            attempt.has_tried_to_save = True
            self.step_of_last_try_at_saving = max(self.step_of_last_try_at_saving, attempt.synced_step)
        for rank in attempt.ranks if number is None else [attempt.ranks[number]]:
            rank.from_roster.append(message)
            self.soon(self._deliver_to_rank, rank)

    def _deliver_to_rank(self, rank):
        if rank.attempt.is_alive and rank.from_roster:
            rank.hear(self.takeovers.record(rank, rank.from_roster.popleft()))

    def send_to_roster(self, rank, message):
        rank.to_roster.append(message)
        self.soon(self._deliver_to_roster, rank)

    def _deliver_to_roster(self, rank):
        if rank.to_roster:
            message = self.takeovers.record(rank, rank.to_roster.popleft())
            if self.takeovers.is_controller_down:
                return
            if isinstance(message, messages.Committed):
                self.announced_step = max(self.announced_step, message.step)
            elif isinstance(message, messages.Ask | messages.Holds):
                self.announced_step = max(self.announced_step, message.synced_step)
            elif isinstance(message, SnapshotsStarted):
                self.memory.note(message)
            elif isinstance(message, messages.Join):
                for call in self._calls:
                    self._send_to_ranks(rank.attempt, call, 0)
            self._tell_roster(membership.Heard(rank.replica, rank.number, message))

    # The network between replicas.

    def collective(self, quorum, rank, sequence):
        key = quorum.quorum, rank, sequence
        if key not in self._collectives:
            self._collectives[key] = Collective(self, quorum.replicas)
        return self._collectives[key]

    def transfer(self, heal, rank):
        return self._transfers[heal, rank]

    def is_cut(self, replicas):
        if not self._cuts:
            return False
        return any(one in replicas and other in replicas for one, other in self._cuts)

    # The Lighthouse.

    def lighthouse_asked(self, rank):
        self._proposers[rank.attempt.id] = rank
        self.soon(self._lighthouse_ticks)

    def _lighthouse_ticks(self):
        has_late_heartbeat = self.chance.random() < 0.1
        if self._vouched <= self._proposers.keys() or has_late_heartbeat:
            proposed, self._proposers = self._proposers, {}
            digest = messages.digest_of(self._vouched & proposed.keys())
            for rank in proposed.values():
                if rank.attempt.is_alive:
                    self.send_to_roster(rank, messages.Proposed(digest))

    # The disk.

    def save(self, rank, *, wait):
        """Each rank copies its own state. The save is written once all have."""
        attempt = rank.attempt
        require(not attempt.is_outvoted, "a state that is known to be wrong was saved")
        rank.saves += 1
        copy = rank.own_checkpoint()
        staged = self._staged[attempt, rank.saves]
        staged.append((rank.number, copy))
        if len(staged) == len(attempt.ranks):
            copies = [each for _, each in sorted(staged, key=lambda each: each[0])]
            require(len({each.progress.step for each in copies}) == 1, "a save is of several steps")
            checkpoint = Checkpoint(copy.progress, tuple(each.models[0] for each in copies))
            self.soon(self._write_last if wait else self._write, attempt, checkpoint)

    def _write(self, attempt, checkpoint, *, replace=False, is_rescue=False):
        if not attempt.is_alive:
            return False
        if self._failing_saves:
            self._failing_saves -= 1
            return False
        step = checkpoint.progress.step
        if replace or step not in self.disk:
            self.disk[step] = checkpoint
            (self._rescued_steps.add if is_rescue else self._rescued_steps.discard)(step)
        self.send_to_roster(attempt.ranks[0], messages.Saved(step, "", 0, is_rescue))
        return True

    def _write_last(self, attempt, checkpoint):
        has_saved = self._write(attempt, checkpoint, replace=True)
        if has_saved and attempt.ranks[0].progress.ending:  # As `prune` does.
            for step in self._rescued_steps:
                if step > checkpoint.progress.step:
                    self.disk.pop(step, None)
        for rank in attempt.ranks:
            self.soon(rank.resume, has_saved)

    def rescue_requested(self, attempt):
        attempt.rescue_requests += 1
        if attempt.rescue_requests % len(attempt.ranks) == 0:
            self.soon(self._rescue, attempt, 50)

    def _rescue(self, attempt, tries):
        if attempt.is_mute or not attempt.is_alive:
            return
        checkpoint = attempt.checkpoint()
        if checkpoint is None and tries:
            self.soon(self._rescue, attempt, tries - 1)
            return
        if checkpoint and checkpoint.progress.step:
            self._write(attempt, checkpoint, is_rescue=True)
        self.send_to_roster(attempt.ranks[0], messages.RescueEnded())

    def snapshot_to_restore(self, attempt, found):
        """The same for all of the founder's ranks: a name, the shares and the step on the disk. Or None."""
        if found not in self._resuming:
            newest = found.committed_step and not found.ending and self.memory.to_resume_from(attempt)
            self._resuming[found] = (*newest, self.roster.saved_step) if newest else None
        return self._resuming[found]

    def checkpoint_to_restore(self, attempt, found):
        """The same for all of the founder's ranks. None if the state is lost, which ends the job."""
        if found not in self._restoring:
            newest = max(self.disk, default=0)
            initial = [Model(number) for number in range(self.shape.ranks)]
            self._restoring[found] = self.disk.get(newest, Checkpoint(Progress(), tuple(initial)))
            has_nothing = found.committed_step and not newest
            if has_nothing or not found.can_begin_at(self._restoring[found].progress.synced_step):
                self._restoring[found] = None
                self._end(attempt)
                self.soon(self._give_up, "the training state is lost")
        return self._restoring[found]

    # Time passes only when nothing else can happen, so no timeout hides a missing message.

    def _let_time_pass(self):
        """Fire one of the timers that would really be running. Returns False if there is none."""
        alive = [attempt for attempt in self.attempts.values() if attempt.is_alive]
        ranks = [rank for attempt in alive for rank in attempt.ranks]
        stuck = [rank for rank in ranks if rank.paused is not None]
        for attempt in alive:
            if self.roster.entries[attempt.replica].is_rescuing:
                self._tell_roster(membership.RescueOverdue(attempt.replica))
                return True
        for attempt in alive:  # A pulse says that its rank is in a sync.
            if self.shape.meets and attempt.ranks[0].collective:
                pulse = messages.AtSync(attempt.ranks[0].machine.progress.version)
                self._tell_roster(membership.Heard(attempt.replica, 0, pulse))
        if self._ready:
            return True
        if self.roster.has_enough and self.roster.is_gathering:
            self._tell_roster(membership.GatheringOver())
        elif stuck:
            self._hang_watch_looks(self.chance.choice(stuck), {rank.replica for rank in stuck})
        elif self._cuts:
            self._time_out_across_a_cut(ranks)
        elif not self.sleepers:
            return False
        while self.sleepers:
            self.soon(self.sleepers.pop().resume)
        return True

    def _hang_watch_looks(self, rank, doubted):
        verdict = self.chance.choice(["a guess", "hung", "it was only slow"])
        if verdict == "it was only slow":
            results, rank.paused, rank.attempt.is_mute = rank.paused, None, False
            for result in results:
                rank.resume(result)
        else:
            cause = Hung(60) if verdict == "hung" else None
            self._tell_roster(membership.ReplicaStalled(rank.replica, doubted, rank.number, cause))

    def _time_out_across_a_cut(self, ranks):
        for rank in ranks:
            if rank.collective:
                rank.fail_collective(own=False)
            elif rank.transfer and rank.transfer.waiter:
                rank.cut(rank.transfer)
        if self.chance.random() < 0.15:
            self._cuts.pop()

    # Faults.

    def _inject(self):
        kind = self.chance.choices(list(FAULTS), FAULTS.values())[0]
        attempt = self.chance.choice(list(self.attempts.values()))
        if self.takeovers.is_controller_down and kind not in FAULTS_WITHOUT_A_CONTROLLER:
            return
        if attempt.is_alive and getattr(self, f"_fault_{kind}")(attempt) is not False:
            self._faults_left -= 1
            self.seen[kind] += 1

    def _fault_kill(self, attempt):
        """Its peers may notice before the tree does."""
        self._end(attempt)
        for other in self.attempts.values():
            for rank in other.ranks:
                if rank.collective and self.chance.random() < 0.5:
                    rank.fail_collective(own=False)

    def _fault_lost_host(self, attempt):
        """What it had sent is lost too, and it closes no connection."""
        for rank in attempt.ranks:
            rank.to_roster.clear()
        self.memory.lose(self.memory.hosts_of(self.chance.choice(attempt.ranks))[0])
        self.takeovers.lose_host(attempt)
        self._end(attempt)

    def _fault_mid_snapshot(self, attempt):
        """It is armed now, and strikes when that rank next copies."""
        taker = attempt.ranks[-1].taker
        taker.is_doomed = taker.turns.quorum is not None
        return taker.is_doomed

    def _fault_failed_collective(self, attempt):
        rank = self.chance.choice(attempt.ranks)
        if rank.collective is None:
            return False
        return rank.fail_collective(own=self.chance.random() < 0.5)

    def _fault_failed_heal(self, attempt):
        rank = self.chance.choice(attempt.ranks)
        if not (rank.transfer and rank.transfer.waiter):
            return False
        return rank.cut(rank.transfer)

    def _fault_hang(self, attempt):
        rank = self.chance.choice(attempt.ranks)
        rank.paused = rank.paused or []
        attempt.is_mute = self.chance.random() < 0.3

    def _fault_partition(self, attempt):
        other = self.chance.randrange(self.shape.replicas)
        if other == attempt.replica:
            return False
        return self._cuts.append((attempt.replica, other))

    def _fault_preemption(self, attempt):
        self._tell_roster(membership.StopAsked(attempt.replica))

    def _fault_failed_save(self, _):
        self._failing_saves += self.chance.randint(1, 3)
        self.has_excuse = True

    def _fault_resize(self, _):
        """The tree makes one change at a time, and none to a job whose replicas have sources of their own."""
        before = self.roster.replicas
        if self.shape.plan.kind == "own" or self.roster.is_ending or max(self.attempts) >= before:
            return False
        self._tell_roster(membership.Resized(self.chance.randint(self.shape.min_replicas, before + 2)))
        for replica in range(before, self.roster.replicas):
            self.soon(self._start, replica)
        return True

    def _fault_call(self, _):
        """It is no fault, but it too comes at any moment."""
        self._calls.append(messages.TrainerCall(self.takeovers.next_call(), "", b"", wants_result=False))
        for replica, attempt in self.attempts.items():
            if self.roster.entries[replica].standing in (Standing.JOINED, Standing.ADMITTED):
                self._send_to_ranks(attempt, self._calls[-1], 0)

    def _fault_drift(self, attempt):
        """Nothing could find a bit that flips after the last sync, or that only one replica lives to hold."""
        rank, shape = self.chance.choice(attempt.ranks), self.shape
        is_early = all(
            r.progress.step < shape.steps - 2 for each in self.attempts.values() for r in each.ranks
        )
        ends_together = shape.breaks is None and shape.plan.end is None
        if attempt.version is None or not (is_early and ends_together) or self.roster.is_ending:
            return False
        rank.model = rank.model._replace(flaw=self.chance.randrange(1, 10**9))
        return True

    def _fault_slow(self, attempt):
        attempt.pace = self.chance.choice([0.3, 1.0, 3.0, 20.0])

    def _fault_stop(self, _):
        self._tell_roster(membership.StopAsked())

    def _fault_takeover(self, _):
        self.takeovers.kill_controller()

    def _fault_lost_controller(self, _):
        """Each replica saves what it can, and the user runs the command again."""
        for attempt in self.attempts.values():
            checkpoint = attempt.checkpoint()
            if attempt.is_alive and checkpoint and checkpoint.progress.step and not attempt.is_mute:
                self.disk.setdefault(checkpoint.progress.step, checkpoint)
            attempt.is_alive = False
        self._ready.clear()
        self._start_controller()
