"""A replica's side of the protocol, as a state machine with no I/O.

Each public method is a generator. It yields an action, is sent that action's result, and so on until it
returns. Every rank of a replica runs a machine of its own.

    JOINING ──> BETWEEN_STEPS ──> COMPUTING ──> CHECKED ──> BETWEEN_STEPS ──> ... ──> FINISHED or LEFT

From any of the first three it may ask the roster, which answers with a quorum, a donor, or an order to
found the state, to save it or to leave. LocalSGD and DiLoCo sync between steps, and EveryStep on its way to
CHECKED.

Invariants:

1. The ranks of a replica act alike. Whatever may differ between them passes through a `Tally` or a
   `Receive` before it decides anything.
2. A sync commits only after a later collective has confirmed it, on every rank. Until then it has worked
   on copies, so a failed one can be done again.
3. The version changes only by a committed sync or by taking a whole state, and never while the replica waits
   for the roster.
4. A state is loaded only between steps, when the loop's own code has finished with the old one.
5. A replica goes only when the roster lets it.
"""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeVar

from otptorch.journal.events import StepSkipped
from otptorch.training.protocol import actions, messages
from otptorch.training.protocol.progress import Progress, Version
from otptorch.training.protocol.sync import Agreement, Header

Result = TypeVar("Result")
Acting = Generator[actions.Action, Any, Result]


class Phase(Enum):
    JOINING = auto()
    BETWEEN_STEPS = auto()
    # The loop's own code is in its forward and backward passes.
    COMPUTING = auto()
    # The gradients have been looked at, and under EveryStep averaged. The optimizer has yet to step.
    CHECKED = auto()
    # Training is complete, and the code after the loop may run.
    FINISHED = auto()
    # This replica has gone before that.
    LEFT = auto()


@dataclass
class _Wishes:
    """What the roster's notices have asked for. They take effect at the next sync."""

    leave: bool = False
    stop: bool = False
    hurry: bool = False
    save: bool = False
    # The quorum that is to end.
    regroup: int = 0


@dataclass
class _Round:
    """This replica's own work since the last sync."""

    has_work: bool = False
    losses: list[float] = field(default_factory=list)


class ReplicaMachine:
    """`steps_per_round` is None under EveryStep, and `save_every` for a job without checkpoints."""

    def __init__(self, replica: int, steps_per_round: int | None, save_every: int | None) -> None:
        self.phase = Phase.JOINING
        self.progress = Progress()
        self._replica = replica
        self._steps_per_round = steps_per_round
        self._save_every = save_every
        self._quorum: messages.Train | None = None
        self._wishes = _Wishes()
        self._round = _Round()
        # What to tell the roster next, apart from the progress. While it is set, we may not train.
        self._question: messages.Ask | None = messages.Ask(None)
        self._is_aligned = True
        # Work that waits for the end of the step: a state that has been fetched, and a checkpoint.
        self._has_fetched = False
        self._is_writer = False
        # In the phase CHECKED: whether the optimizer is to step, and the commit to announce once it has.
        self._takes_step = False
        self._commit: messages.Committed | None = None
        # The heals whose joiners have yet to be given the rest of the state.
        self._donations: list[int] = []
        self._receives_in_place = True

    @property
    def is_over(self) -> bool:
        return self.phase in (Phase.FINISHED, Phase.LEFT)

    @property
    def is_mid_step(self) -> bool:
        return self.phase in (Phase.COMPUTING, Phase.CHECKED)

    @property
    def _is_every_step(self) -> bool:
        return self._steps_per_round is None

    # What the training loop calls.

    def begin_step(self, total: int | None) -> Acting[bool]:
        """Do all that is due between two steps. Returns False if there is no further step to take."""
        while not self.is_mid_step and not self.is_over:
            yield from self._catch_up()
            if self._question:
                yield from self._ask()
            elif total is not None and self.progress.step >= total:
                yield from self._end_round(finishes=True)
            elif self._steps_per_round is None:
                self.phase = Phase.COMPUTING
            else:
                yield from self._begin_inner_step(self._steps_per_round)
        return self.is_mid_step

    def check(self, is_finite: bool, loss: float | None) -> Acting[bool]:
        """Look at this step's gradients, and under EveryStep average them. True if ours are finite."""
        bad, total, count = yield actions.Tally([not is_finite, loss or 0.0, loss is not None])
        if bad:
            reason = "the loss or the gradients are not finite"
            yield actions.Send(StepSkipped(self.progress.step + 1, reason))
            yield actions.SkipStep()
        elif count:
            self._round.losses.append(total / count)
        self._takes_step = not bad
        if self._is_every_step:
            self._takes_step = yield from self._sync(contributes=not bad, finishes=False)
        if not self.is_over:
            self.phase = Phase.CHECKED
        return not bad

    def end_step(self, late_loss: float | None = None) -> Acting[bool]:
        """Returns whether the optimizer was stepped. `late_loss` counts if `check` was given none."""
        if not self._is_every_step:
            self.progress = replace(self.progress, step=self.progress.step + 1)
            self._round.has_work = True
            if late_loss is not None and self._takes_step:
                self._round.losses.append(late_loss)
        yield actions.Update(self._takes_step, self.progress)
        self.phase = Phase.BETWEEN_STEPS
        if self._commit and self._commit.loss is None:
            self._commit = replace(self._commit, loss=late_loss)
        yield from self._announce()
        return self._takes_step

    def finish(self) -> Acting[None]:
        """The loop has ended here. End the whole job's training, with a last sync and save."""
        yield from self._abandon_step()
        yield from self.begin_step(total=0)

    def leave(self) -> Acting[None]:
        """This replica's program is exiting. Go once the state is safe, and let the others train on."""
        yield from self._abandon_step()
        while not self.is_over:
            yield from self._catch_up()
            self._question = replace(self._question or messages.Ask(None), leaves=True)
            yield from self._ask()

    # Between steps.

    def _abandon_step(self) -> Acting[None]:
        if self.phase is Phase.CHECKED:  # The other replicas may have taken this step, so we must.
            yield from self.end_step()
        if self.phase is Phase.COMPUTING:
            self.phase = Phase.BETWEEN_STEPS

    def _catch_up(self) -> Acting[None]:
        if self._has_fetched:
            yield from self._load()
        if self._is_writer:
            self._is_writer = False
            yield actions.Save()

    def _begin_inner_step(self, steps_per_round: int) -> Acting[None]:
        yield from self._read_notices()
        if self._wishes.hurry or self.progress.step - self.progress.synced_step >= steps_per_round:
            yield from self._end_round(finishes=False)
        else:
            self.phase = Phase.COMPUTING

    def _end_round(self, *, finishes: bool) -> Acting[None]:
        contributes = self._round.has_work
        if contributes:
            is_finite = yield actions.Offer()
            contributes = yield from self._all_ranks(is_finite)
        yield from self._sync(contributes=contributes, finishes=finishes)
        yield from self._announce()

    def _all_ranks(self, claim: bool) -> Acting[bool]:
        (objections,) = yield actions.Tally([not claim])
        return not objections

    # A sync.

    def _sync(self, *, contributes: bool, finishes: bool) -> Acting[bool]:
        """Try until it commits, or until we have fallen behind or left. True if a mean was applied."""
        while not self._has_fetched and not self.is_over:
            yield from self._read_notices()
            if self._quorum is None:
                yield from self._ask()
                continue
            quorum = self._quorum
            header = Header(
                self.progress.step,
                contributes,
                finishes,
                leaves=self._wishes.leave,
                stops=self._wishes.stop,
                regroups=self._wishes.regroup == quorum.quorum,
                saves=self._wishes.save,
            )
            outcome = yield from self._exchange(quorum, header)
            if outcome is None:
                self._quorum = None
                continue
            agreement, snapshots = outcome
            yield from self._apply(quorum, agreement, snapshots)
            return bool(agreement.contributors)
        return False

    def _exchange(
        self, quorum: messages.Train, header: Header
    ) -> Acting[tuple[Agreement, actions.LoaderSnapshots] | None]:
        """One try at a sync's collectives. Returns None if it must be done again, in another quorum."""
        outcome = None
        has_failed = True
        headers = yield actions.ShareHeaders(quorum, header)
        if headers is not None:
            agreement = Agreement(headers, self._is_every_step)
            if agreement.is_postponed:
                has_failed = False
            else:
                snapshots = yield actions.Average(agreement)
                # A peer's abort can let the average end here without an error, but with stale numbers.
                if snapshots is not None and (yield actions.Confirm()):
                    has_failed = False
                    outcome = agreement, snapshots
        if has_failed:
            yield actions.ReportFailure(quorum.quorum)
        if (yield from self._all_ranks(not has_failed)):
            return outcome
        return None

    def _apply(
        self, quorum: messages.Train, agreement: Agreement, snapshots: actions.LoaderSnapshots
    ) -> Acting[None]:
        before = self.progress
        assert before.version is not None
        version = Version(quorum.quorum, before.version.syncs + 1)
        self.progress = after = agreement.advance(before, version, snapshots, self._save_every)
        yield from self._cancel_donations()
        yield actions.Apply(None if self.is_mid_step else after)

        writer = agreement.writer if after.saved_step > before.saved_step else None
        self._commit = messages.Committed(version, after.step, writer=writer)
        if agreement.contributors:
            losses = self._round.losses
            position = after.positions.get(self._replica)
            loss = sum(losses) / len(losses) if losses else None
            batches = position.batches if position else None
            self._commit = messages.Committed(version, after.step, after.round, loss, batches, writer)
        self._round = _Round()
        self._wishes.save &= not agreement.headers[self._replica].saves
        self._is_aligned = agreement.is_aligned(self._replica)
        self._is_writer = writer == self._replica

        leaves = agreement.headers[self._replica].leaves
        if agreement.ends_quorum:
            self._quorum = None
        # Under LocalSGD and DiLoCo, a replica that stays needs no quorum until its next sync.
        if leaves or after.ending or (self._quorum is None and self._is_every_step):
            self._question = messages.Ask(None, leaves=leaves)

    def _announce(self) -> Acting[None]:
        if self._commit:
            yield actions.Send(self._commit)
            self._commit = None

    # Talking to the roster.

    def _read_notices(self) -> Acting[None]:
        while True:
            notice = yield actions.Receive(wait=False)
            if notice is None:
                return
            yield from self._note(notice, trains_on=True)

    def _note(self, notice: messages.Notice, *, trains_on: bool) -> Acting[None]:
        match notice:
            case messages.Dissolve(number):
                if self._quorum and self._quorum.quorum <= number:
                    self._quorum = None
            case messages.Regroup(number):
                self._wishes.regroup = number
            case messages.SaveSoon():
                self._wishes.save = True
            case messages.Drain(whole_job):
                self._wishes.stop |= whole_job
                self._wishes.leave |= not whole_job
            case messages.Hurry():
                self._wishes.hurry = True
            case messages.Donate(number) if trains_on:
                self._donations.append(number)
                yield actions.GiveBulk(number, trains_on=True)
            case messages.Donate(number):
                yield actions.GiveBulk(number, trains_on=False)
                yield actions.GiveRest(number, trains_on=False)
            case messages.DonateRest(number) if number in self._donations:
                self._donations.remove(number)
                yield actions.GiveRest(number, trains_on)

    def _cancel_donations(self) -> Acting[None]:
        self._donations = []
        yield actions.CancelDonations()

    def _ask(self) -> Acting[None]:
        """Ask the roster once, serve joiners until it replies, and do as it says."""
        while self._donations:
            yield actions.GiveRest(self._donations.pop(), trains_on=False)
        question = replace(
            self._question or messages.Ask(None),
            version=self.progress.version,
            synced_step=self.progress.synced_step,
            ending=self.progress.ending,
            abandons=self._quorum is not None,
            is_aligned=self._is_aligned,
        )
        self._quorum = None
        yield actions.Send(question)
        message = yield actions.Receive(wait=True)
        while not isinstance(message, messages.Reply):
            yield from self._note(message, trains_on=False)
            message = yield actions.Receive(wait=True)
        yield from self._cancel_donations()
        self._question = replace(question, has_failed=False)
        yield from self._obey(message, self._question)

    def _obey(self, reply: messages.Reply, question: messages.Ask) -> Acting[None]:
        match reply:
            case messages.Train():
                self._quorum = reply
                self._question = None
            case messages.Heal():
                # A replica that has a state receives a copy, so that it keeps its own should the donor die.
                in_place = self.progress.version is None and self._receives_in_place
                self._has_fetched = yield from self._fetch(reply, in_place)
                is_damaged = question.is_damaged or in_place
                self._question = replace(question, is_damaged=is_damaged, has_failed=not self._has_fetched)
            case messages.Found():
                restored = yield actions.Restore(reply)
                yield from self._adopt(replace(restored, version=reply.version, ending=reply.ending))
                # A rescue may have caught its writer in the middle of a round, whose work is now ours.
                self._round.has_work = restored.step > restored.synced_step
            case messages.SaveLast(checkpoint):
                has_saved = yield actions.SaveAndWait(checkpoint)
                has_saved = yield from self._all_ranks(has_saved)
                self._question = replace(question, has_failed=not has_saved)
            case messages.Release(done):
                self.phase = Phase.FINISHED if done else Phase.LEFT

    # Taking a state.

    def _fetch(self, heal: messages.Heal, in_place: bool) -> Acting[bool]:
        """A heal counts only if all of it has arrived on every rank."""
        has_bulk = yield actions.FetchBulk(heal, in_place)
        if not (yield from self._all_ranks(has_bulk)):
            return False
        yield actions.Send(messages.HasBulk())
        has_rest = yield actions.FetchRest()
        return (yield from self._all_ranks(has_rest))

    def _load(self) -> Acting[None]:
        assert self._question is not None
        self._has_fetched = False
        loaded = yield actions.Load()
        if not (yield from self._all_ranks(loaded is not None)):
            self._receives_in_place = False
            self._question = replace(self._question, has_failed=True)
            return
        yield from self._adopt(loaded.progress)
        if loaded.donor_trains_on and not self._question.leaves:
            yield actions.Send(messages.Holds(loaded.progress.version, loaded.progress.synced_step))
            self._question = None

    def _adopt(self, progress: Progress) -> Acting[None]:
        self.progress = progress
        self.phase = Phase.BETWEEN_STEPS
        self._round = _Round()
        self._is_aligned = True
        yield actions.Adopt(progress)
