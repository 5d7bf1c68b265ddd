"""A stand-in for a rank: a training loop round the real machine, and a shell that carries out its actions."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from otptorch.journal.events import CheckpointRestored, SnapshotRestored
from otptorch.training.protocol import actions, drift, messages
from otptorch.training.protocol.place import Place
from otptorch.training.protocol.progress import Progress
from otptorch.training.protocol.replica import Phase, ReplicaMachine
from otptorch.training.protocol.sync import UnfitLoop
from tests.simulation.checks import Model, Violation, require
from tests.simulation.collectives import FAILED, STALE
from tests.simulation.snapshots import Taker

# What an action gives if its result comes later, through `Rank.resume`.
BLOCKED = object()
# A place after the first step, where the loop can no longer be refused for having taken none.
_UNDER_WAY = Place(step=1)
_FOR_THE_MACHINE = messages.Reply | messages.Notice


class Sleep:
    """What a loop does while only an absent replica has data left."""


class Hear(NamedTuple):
    """Wait for the roster's next word on a meeting."""

    wait: bool = True


class Checkpoint(NamedTuple):
    progress: Progress
    models: tuple[Model, ...]


@dataclass
class Transfer:
    """One rank's side of one heal."""

    bulk: Model | None = None
    rest: actions.Loaded | None = None
    is_cut: bool = False
    # The joiner's rank, while it waits, and the part that it waits for.
    waiter: tuple | None = None


@dataclass(eq=False)
class Attempt:
    """One start of a replica, with what its ranks share."""

    world: object
    replica: int
    id: str
    ranks: list = field(default_factory=list)
    is_alive: bool = True
    is_released: bool = False
    has_tried_to_save: bool = False
    # Whether its stuck rank holds the GIL, so that no other thread can save either.
    is_mute: bool = False
    rescue_requests: int = 0
    # Its seconds for a microbatch, and whether a majority has found its state wrong.
    pace: float = 1.0
    is_outvoted: bool = False
    returned: int = 0
    # What rank 0 has heard, and the ranks that wait for each other in a `Tally` or a `Receive`.
    inbox: deque = field(default_factory=deque)
    meeting_inbox: deque = field(default_factory=deque)
    barrier: list = field(default_factory=list)

    @property
    def version(self):
        """What all of its ranks hold, if anything."""
        versions = [rank.progress.version for rank in self.ranks]
        return None if None in versions else min(versions)

    @property
    def synced_step(self):
        return min(rank.progress.synced_step for rank in self.ranks)

    def meet(self):
        """Once all ranks wait in the same action, and its result is there, give it to them."""
        if len(self.barrier) < len(self.ranks):
            return
        asked = [action for _, action in self.barrier]
        action = asked[0]
        if isinstance(action, actions.Tally):
            require(set(map(type, asked)) == {actions.Tally}, "ranks act differently")
            result = list(map(sum, zip(*[each.numbers for each in asked], strict=True)))
        elif isinstance(action, actions.FirstOf):
            values = [each.value for _, each in sorted(self.barrier, key=lambda pair: pair[0].number)]
            result = next(filter(None, values))
            self.is_outvoted |= self.replica in result.culprits and not result.is_guess
        else:
            require(asked.count(action) == len(asked), "ranks act differently")
            inbox = self.meeting_inbox if isinstance(action, Hear) else self.inbox
            if action.wait and not inbox:
                return
            result = inbox.popleft() if inbox else None
        barrier, self.barrier = self.barrier, []
        for rank, _ in barrier:
            self.world.soon(rank.resume, result)

    def checkpoint(self):
        """None while the ranks are at different steps, or their state is doubted."""
        first = self.ranks[0]
        if any(rank.is_doubted for rank in self.ranks):
            return None
        where = first.progress.version, first.progress.step
        if self.version is None or any((r.progress.version, r.progress.step) != where for r in self.ranks):
            return None
        progress, models = first.progress, [rank.model for rank in self.ranks]
        if first.unsynced:
            reading, work = first.unsynced
            place = progress.place.after({self.replica: reading}, progress.step, is_every_step=False)
            progress = replace(progress, place=place)
            models = [model.including([work]) for model in models]
        return Checkpoint(replace(progress, version=None, ending=None), tuple(models))


class Rank:
    """`_train` is its training loop. The method `_do_NAME` carries out the action of that name."""

    def __init__(self, world, attempt, number):
        self.world, self.attempt, self.replica, self.number = world, attempt, attempt.replica, number
        shape = world.shape
        self.machine = ReplicaMachine(
            self.replica, shape.steps_per_round, shape.save_every, streams=shape.streams
        )
        self.machine.awaits = shape.awaits
        self.machine.pace.is_measured = shape.awaits <= 1
        self.progress = Progress()
        self.model = None
        self.is_doubted = False
        # The data in its gradients. And in a round, what its hand has drawn and the data in its weights.
        self.gradients = []
        self.unsynced = None
        self.to_roster, self.from_roster = deque(), deque()
        self.collective = self.transfer = None
        # While its main thread is stuck: what it will do when it moves again.
        self.paused = None
        self._quorum = None
        self._collectives = 0
        self._dissolved_up_to = 0
        self._awaited_dissolution = None
        self._is_own_error = False
        self._averaged = self._mean = None
        # The quorum whose next sync begins with early sums, and their result.
        self._overlaps_in = None
        self._early_sums = None
        # The quorum in which a sum has been written over the gradients.
        self._overwritten_in = None
        self._donations = []
        self.saves = 0
        self.taker = Taker(self)
        self._program = self._train()

    def _train(self):
        shape, machine = self.world.shape, self.machine
        addresses = (self.attempt.id,)
        yield actions.Send(messages.Join(self.attempt.id, addresses=addresses, checkpoints=shape.checkpoints))
        idled_at = None
        while (yield from machine.begin_step(shape.steps)):
            if shape.has_snapshots and not self.progress.updates:
                yield from self.taker.before_step(self.own_checkpoint)
            if shape.breaks == self.replica and self.progress.step >= shape.steps - 2:
                break
            has_turn = True
            if shape.plan.per_step:
                yield from self._compute_microbatches()
            elif not self._compute_batches():
                if idled_at == self.progress.step:
                    yield Sleep()
                idled_at = self.progress.step
                machine.run_out()
                has_turn = False
            is_in_turn = shape.steps_in_turn and has_turn
            if machine.phase is Phase.COMPUTING:
                yield from machine.check(True, 1.0, bool(self.gradients), 1 if is_in_turn else None)
            if machine.is_mid_step:
                yield from machine.end_step(optimizers=1 if is_in_turn else None)
            if machine.has_updated:
                yield from machine.check(True, 1.0, 1, optimizers=2)
            if machine.has_updated:
                yield from machine.end_step(optimizers=2)
            if shape.meets and has_turn and not machine.is_over:
                yield from self._meet()
            if machine.has_updated:
                yield from machine.close_step()
        yield from machine.finish()
        if shape.meets and self.is_done:
            yield from self._meet()

    def own_checkpoint(self):
        return Attempt(self.world, self.replica, self.attempt.id, [self]).checkpoint()

    def _meet(self):
        """As `replica.mean` and `replica.evaluate` do."""
        for kind, parts in [("mean", 0), ("evaluate", 2)]:
            attend = self.machine.attend(kind, parts, self.attempt.id.encode())
            yield actions.Send(attend)
            while isinstance(reply := (yield Hear()), messages.DoPart):
                self.world.checks.works_on(self, attend, reply.part)
                yield actions.Send(messages.PartDone(f"{reply.part} {self.attempt.id}".encode()))
            self.world.checks.has_met(self, attend, reply.results)

    def _compute_microbatches(self):
        machine = self.machine
        machine.deal(self.world.shape.plan)
        while machine.phase is Phase.COMPUTING:
            count = len(machine.hand.waiting)
            while machine.hand.waiting:
                self._compute(machine.hand.next_microbatch())
            if self._overlaps_in == machine.quorum_number and self.world.chance.random() < 0.5:
                self._overwrite(self._overlaps_in)
            timing = count * self.attempt.pace, count
            yield from machine.check(is_finite=True, loss=1.0, weight=machine.pieces_in_step, timing=timing)

    def _compute_batches(self):
        """Returns False if the data ran out before the step had all its turns."""
        shape, hand = self.world.shape, self.machine.hand
        hand.follow(shape.plan)
        while self.machine.pieces_in_step < shape.turns:
            piece = hand.next_batch(is_every_step=not shape.steps_per_round)
            if piece is None:
                return False
            self._compute(piece)
        return True

    def _compute(self, piece):
        if piece.spans:
            self.gradients += [position for start, stop in piece.spans for position in range(start, stop)]
        elif piece.before < self.world.shape.shard_size(piece.number):
            self.gradients.append(piece.name)
        else:
            return self.machine.hand.end_shard(piece)
        return self.machine.hand.draw(piece)

    @property
    def _work(self):
        """What it has to put into an average."""
        if self.world.shape.steps_per_round:
            return self.unsynced[1] if self.unsynced else ()
        require(self._overwritten_in in (None, self._quorum.quorum), "overwritten gradients were sent")
        return tuple(self.gradients)

    def _overwrite(self, quorum):
        shape = self.world.shape
        if shape.plan.per_step and not shape.steps_per_round and not self.machine.has_updated:
            self._overwritten_in = self._overwritten_in or quorum

    def resume(self, result=None):
        """Send the loop the result of its last action, and run it until an action blocks."""
        while self.attempt.is_alive:
            if self.paused is not None:
                self.paused.append(result)
                return
            try:
                action = self._program.send(result)
            except StopIteration:
                self.world.soon(self.world.rank_returned, self)
                return
            result = _HANDLERS[type(action).__name__](self, action)
            if result is BLOCKED:
                return

    @property
    def is_done(self):
        return self.machine.phase is Phase.FINISHED

    def _later(self, result=None):
        self.world.soon(self.resume, result)
        return BLOCKED

    def hear(self, message):
        """On the link's thread, which runs even while the main one is stuck."""
        match message:
            case messages.Dissolve(number):
                self._dissolved_up_to = max(self._dissolved_up_to, number)
                if self.collective and self._quorum.quorum <= number:
                    self.collective.abort(self)
                if self._awaited_dissolution is not None and self._awaited_dissolution <= number:
                    self._awaited_dissolution = None
                    self._later()
            case messages.CutHeal(number):
                self.cut(self.world.transfer(number, self.number))
            case messages.Rescue():
                self.world.rescue_requested(self.attempt)
            case messages.Propose():
                self.world.lighthouse_asked(self)
        if self.number == 0 and isinstance(message, _FOR_THE_MACHINE):
            self.attempt.inbox.append(message)
            self.attempt.meet()
        if isinstance(message, messages.DoPart | messages.Adjourned):
            self.attempt.meeting_inbox.append(message)
            self.attempt.meet()

    def fail_collective(self, *, own):
        self._is_own_error = own
        self.collective.abort(self)

    # The replica's own ranks, and the roster.

    def _do_Send(self, action):
        if self.number == 0:
            self.world.send_to_roster(self, action.message)

    def _do_Tally(self, action):
        self.attempt.barrier.append((self, action))
        self.attempt.meet()
        return BLOCKED

    _do_Receive = _do_Hear = _do_FirstOf = _do_Tally

    # A sync.

    def _enter(self, value, go_on):
        """`go_on` is given everyone's values, or FAILED or STALE."""
        quorum = self._quorum
        if quorum.quorum <= self._dissolved_up_to:
            go_on(FAILED)
        else:
            self._collectives += 1
            self.world.collective(quorum, self.number, self._collectives).enter(self, value, go_on)
        return BLOCKED

    def _sum_work(self, work, go_on):
        def summed(values):
            # Even a sum that fails may have got through some buckets.
            if values != FAILED or self.world.chance.random() < 0.5:
                self._overwrite(self._quorum.quorum)
            go_on(values)

        return self._enter(work, summed)

    def _do_Offer(self, _):
        return True

    def _do_ShareHeaders(self, action):
        if self._quorum is None or action.quorum.quorum != self._quorum.quorum:
            self._quorum, self._collectives = action.quorum, 0
        self.world.checks.syncs(action.quorum.quorum, self.machine.progress)
        # The state has three slices here, and a flaw lies in one of them.
        flaw = self.model.flaw
        is_seen = flaw % 3 == self.progress.version.syncs % 3
        action = structs.replace(action, header=structs.replace(action.header, checksum=flaw * is_seen))
        is_early = self._overlaps_in == action.quorum.quorum
        self._overlaps_in = self._early_sums = None
        if not is_early:
            return self._share(action.header)
        misses = self.world.chance.random() < 0.02 / self.world.shape.ranks
        self.world.seen["early sums"] += 1
        self.world.seen["wrong guess"] += misses

        def summed(values):
            self._early_sums = values
            if values == FAILED:
                self._later(None)
            elif self.attempt.is_alive:
                self._share(structs.replace(action.header, misses=misses))

        # After a wrong guess, what has been sent lacks the last of the work.
        return self._sum_work(self._work[:-1] if misses else self._work, summed)

    def _share(self, header):
        # Headers carry a checksum, so stale ones are known for what they are.
        return self._enter(
            header, lambda values: self._later(None if values in (FAILED, STALE) else dict(values))
        )

    def _do_Compare(self, action):
        def shared(flaws):
            if flaws in (FAILED, STALE):
                return self._later(False)
            for peers in action.agreement.comparable:
                camps = drift.camps_of({each: flaws[each] for each in peers})
                if len(camps) > 1:
                    # Odd flaws make a number larger, and even ones do not.
                    marks = {each: {"w": drift.TensorMark(flaws[each], flaws[each] % 2)} for each in peers}
                    found = drift.judge(
                        self._quorum.quorum, self.number, camps, marks, action.agreement.origin
                    )
                    self.world.checks.compares(found, {each: flaws[each] for each in peers}, action.agreement)
                    self.world.seen["guess" if found.is_guess else "majority"] += 1
                    return self._later(found)
            return self._later(True)

        return self._enter(self.model.flaw, shared)

    def _do_Doubt(self, action):
        self.is_doubted = action.is_doubted

    def _do_Average(self, action):
        try:
            action.agreement.check_loops(self.replica, _UNDER_WAY)
        except UnfitLoop as error:
            raise Violation(f"a loop that is right was refused: {error}") from None

        def summed(values):
            self._averaged = values
            if values not in (FAILED, STALE):
                self._averaged = [values[each] for each in action.agreement.contributors]
            self._later(values != FAILED)

        if self._early_sums and action.agreement.keeps_early_sums:
            summed(self._early_sums)
            return BLOCKED
        is_overwritten = self._overwritten_in and action.agreement.contributors
        require(not is_overwritten, "overwritten gradients were sent")
        return self._sum_work(self._work, summed)

    def _do_StopAveraging(self, _):
        self._overlaps_in = None
        return self._overwritten_in is None

    def _do_DropMicrobatches(self, _):
        self.world.seen["DropMicrobatches"] += 1
        self.gradients, self._overwritten_in = [], None

    def _do_Confirm(self, _):
        return self._enter(None, lambda values: self._later(values not in (FAILED, STALE)))

    def _do_ReportFailure(self, action):
        self.world.send_to_roster(self, messages.Broken(action.quorum, "an error", self._is_own_error))
        self._is_own_error = False
        if action.quorum <= self._dissolved_up_to:
            return None
        self._awaited_dissolution = action.quorum
        return BLOCKED

    def _do_Apply(self, action):
        require(self._averaged != STALE, "stale data was committed")
        self.world.checks.builds_on(self.progress.version, self.machine.progress.version)
        self.world.seen["uneven dealing"] += bool(self.machine.progress.place.slowness)
        self._mean = self._averaged
        self._overwritten_in = None
        # The ranks of one number decide this among themselves.
        can_overlap = (self.number + self.machine.progress.step) % 4 and len(self._quorum.replicas) > 1
        if can_overlap and not self.world.shape.steps_per_round:
            self._overlaps_in = self._quorum.quorum
        if action.progress:
            self._take_mean(action.progress)

    def _take_mean(self, progress):
        if self._mean:
            self.model = self.model.including(self._mean)
        self._mean = self.unsynced = None
        self.progress = progress
        self.world.checks.holds(self, progress)

    def _do_Update(self, action):
        if self._mean is not None:
            self._take_mean(action.progress)
        elif self.world.shape.steps_per_round:
            self.unsynced = self.machine.hand.reading, (*self._work, *self.gradients)
            self.progress = action.progress
        self.gradients = []
        if action.optimizers is not None:
            self._overlaps_in = None
        return self._later()

    def _do_MakeCalls(self, action):
        self.model = self.model._replace(calls=self.model.calls + tuple(call.number for call in action.calls))
        self.world.checks.has_called(self)

    def _do_Redeal(self, action):
        self.progress = action.progress

    def _do_Moment(self, _):
        return self._later()

    def _do_Sleep(self, _):
        self.world.sleepers.append(self)
        return BLOCKED

    # Heals.

    def _do_GiveBulk(self, action):
        require(not self.attempt.is_outvoted, "a state that is known to be wrong was donated")
        transfer = self.world.transfer(action.number, self.number)
        self._donations.append(transfer)
        transfer.bulk = self.model
        self._wake(transfer)

    def _do_GiveRest(self, action):
        transfer = self.world.transfer(action.number, self.number)
        # A bit may flip between the two, which the next sync finds.
        is_same = transfer.is_cut or transfer.bulk._replace(flaw=self.model.flaw) == self.model
        require(is_same, "a heal's two parts are of different syncs")
        progress = replace(self.progress, step=self.progress.step - action.repeats_turn)
        transfer.rest = actions.Loaded(progress, action.trains_on)
        self._wake(transfer)

    def _do_Lend(self, action):
        self.world.seen["Lend"] += 1
        self._do_GiveBulk(action)

    def _do_CancelDonations(self, _):
        while self._donations:
            self.cut(self._donations.pop())

    def cut(self, transfer):
        transfer.is_cut = True
        self._wake(transfer)

    def _wake(self, transfer):
        if transfer.waiter:
            self.world.soon(transfer.waiter[0]._try_to_receive, transfer)

    def _do_FetchBulk(self, action):
        require(self.progress.version is None or not action.in_place, "a heal overwrote a state in place")
        self.transfer = self.world.transfer(action.heal.number, self.number)
        self._donor = action.heal.donor
        return self._wait_for("bulk")

    def _do_HasReceived(self, _):
        return self.transfer.bulk is not None

    def _do_FetchRest(self, _):
        return self._wait_for("rest")

    def _wait_for(self, part):
        self.transfer.waiter = self, part
        self._wake(self.transfer)
        return BLOCKED

    def _try_to_receive(self, transfer):
        if transfer.waiter is None:
            return
        can_arrive = getattr(transfer, transfer.waiter[1]) and not self.world.is_cut(
            (self.replica, self._donor)
        )
        if transfer.is_cut or can_arrive:
            transfer.waiter = None
            self.resume(not transfer.is_cut)

    def _do_Load(self, _):
        require(not self.machine.is_mid_step, "a state was loaded in the middle of a step")
        self._loaded = self.transfer.bulk
        return self._later(self.transfer.rest)

    def _do_Restore(self, action):
        found = action.found
        self.world.checks.builds_on(None, found.version)
        snapshot = self.world.snapshot_to_restore(self.attempt, found)
        if snapshot:
            return self._resume(*snapshot)
        checkpoint = self.world.checkpoint_to_restore(self.attempt, found)
        if checkpoint is None:
            return BLOCKED
        if self.number == 0 and checkpoint.progress.step:
            self.world.send_to_roster(self, CheckpointRestored(checkpoint.progress.step, 0))
        self._loaded = checkpoint.models[self.number]._replace(calls=())
        return self._later(replace(checkpoint.progress, calls=0))

    def _resume(self, name, shares, saved_step):
        progress, (self._loaded,) = shares[self.number]
        self.taker.turns.resumed_from(name)
        if self.number == 0:
            self.world.seen["resumed from a snapshot"] += 1
            self.world.send_to_roster(self, SnapshotRestored(name.step, 0))
        return self._later(replace(progress, saved_step=min(progress.saved_step, saved_step)))

    def _do_Adopt(self, action):
        self.model, self.progress = self._loaded, action.progress
        self.world.seen["mid-turn state"] += bool(action.progress.updates)
        self.world.checks.holds(self, action.progress)
        self.gradients, self.unsynced = [], None

    # Saves.

    def _do_Save(self, _):
        self.world.save(self, wait=False)

    def _do_SaveAndWait(self, action):
        if not action.checkpoint:
            return True
        self.world.save(self, wait=True)
        return BLOCKED


_HANDLERS = {name.removeprefix("_do_"): each for name, each in vars(Rank).items() if name.startswith("_do_")}
