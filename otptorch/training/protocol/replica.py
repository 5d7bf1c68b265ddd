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
2. A sync commits only after a later collective has confirmed it, on every rank. A failed one is done
   again: from the same work if it has used copies, and from microbatches computed anew if it has not.
3. The version changes only by a committed sync or by taking a whole state, and never while the replica waits
   for the roster.
4. A state is loaded only between steps, when the loop's own code has finished with the old one.
5. A replica goes only when the roster lets it.
6. Its gradients, or its weights in a round, hold exactly the data that its hand has drawn.
"""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeVar

from otptorch.journal.events import StepSkipped
from otptorch.training.protocol import actions, messages
from otptorch.training.protocol.dealing import Hand
from otptorch.training.protocol.place import Plan, Reading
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

    # Microbatches or batches, or steps in a loop that reads its data by itself.
    work: int = 0
    losses: list[float] = field(default_factory=list)


@dataclass
class _Turn:
    """The step that is being computed."""

    # How much the hand had drawn before it, and how much of all that it ever drew had been computed.
    drawn_before: int = 0
    computed_before: int = 0
    has_microbatches: bool = False
    # The quorum whose dealing of them has been taken.
    dealt_in: int = 0
    # Whether its numbers have been found not to be finite.
    is_spoilt: bool = False
    # In the phase CHECKED: whether the optimizer is to step.
    is_taken: bool = False


class ReplicaMachine:
    """`steps_per_round` is None under EveryStep, and `save_every` for a job without checkpoints."""

    def __init__(self, replica: int, steps_per_round: int | None, save_every: int | None) -> None:
        self.phase = Phase.JOINING
        self.progress = Progress()
        self.hand = Hand(replica)
        self.suspects = messages.Suspects()
        self._replica = replica
        self._total: int | None = None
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
        self._turn = _Turn()
        # Whether there is no data for us until after the next sync.
        self._is_idle = False
        # The commit to announce once the optimizer has stepped.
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
    def quorum_number(self) -> int | None:
        """Of the quorum that the next sync will be tried in, if there is one yet."""
        return self._quorum.quorum if self._quorum else None

    @property
    def is_alone(self) -> bool:
        """Whether no other replica is known to hold the state."""
        return len(self._quorum.replicas if self._quorum else self.progress.place.present) < 2

    @property
    def pieces_in_step(self) -> int:
        """How many the loop has been given in this step."""
        return self.hand.pieces_computed - self._turn.computed_before

    @property
    def _is_every_step(self) -> bool:
        return self._steps_per_round is None

    # What the training loop calls.

    def begin_step(self, total: int | None) -> Acting[bool]:
        """Do all that is due between two steps. Returns False if there is no further step to take."""
        self._total = total
        while not self.is_mid_step and not self.is_over:
            yield from self._catch_up()
            if self._question:
                yield from self._ask()
            elif (total is not None and self.progress.step >= total) or self.hand.is_exhausted:
                yield from self._end_round(finishes=True)
            elif self._is_every_step:
                self._begin_turn()
            else:
                yield from self._begin_inner_step()
        return self.is_mid_step

    def deal(self, plan: Plan) -> None:
        """This step is one of microbatches. Ours go to `hand.waiting`, and `check` may put more there."""
        self.hand.follow(plan)
        self._turn.has_microbatches = True
        if self._is_every_step:
            self._take_share()
        else:
            self.hand.deal_inner_step(self.progress.step, self._round_end)

    def run_out(self) -> None:
        """There is no batch for us. If the phase is still COMPUTING, the step must be ended as usual."""
        self._is_idle = True
        if not self._is_every_step and not self.pieces_in_step:
            self.phase = Phase.BETWEEN_STEPS

    def check(self, is_finite: bool, loss: float | None, weight: int) -> Acting[bool]:
        """Look at this step's gradients, and under EveryStep average them. True if ours are finite.

        `weight` is what this rank's gradients count for. If the phase is still COMPUTING afterwards, another
        replica has gone, and its microbatches are waiting for us.
        """
        numbers = [not is_finite, loss or 0.0, loss is not None, weight]
        bad, total, count, weight = yield actions.Tally(numbers)
        if bad and not self._turn.is_spoilt:
            self._turn.is_spoilt = True
            yield actions.Send(
                StepSkipped(self.progress.step + 1, "the loss or the gradients are not finite")
            )
            yield actions.SkipStep()
        losses = [total / count] if count and not bad else []
        self._turn.is_taken = bool(weight) and not bad
        if self._is_every_step:
            self._round.losses = losses
            spoils = bool(bad) and self._turn.has_microbatches
            self._turn.is_taken = yield from self._sync(0 if bad else int(weight), spoils=spoils)
        else:
            self._round.losses += losses
        if not (self.is_over or self.hand.waiting):
            self.phase = Phase.CHECKED
        return not bad

    def end_step(self, late_loss: float | None = None) -> Acting[bool]:
        """Returns whether the optimizer was stepped. `late_loss` counts if `check` was given none."""
        is_taken = self._turn.is_taken
        if self._is_every_step:  # If the sync has not committed here, our gradients are thrown away.
            self._forget_work()
        else:
            self.progress = replace(self.progress, step=self.progress.step + 1)
            self._round.work += is_taken * max(1, self.pieces_in_step)
            if late_loss is not None and is_taken:
                self._round.losses.append(late_loss)
        yield actions.Update(is_taken, self.progress)
        self.phase = Phase.BETWEEN_STEPS
        if self._commit and self._commit.loss is None:
            self._commit = replace(self._commit, loss=late_loss)
        yield from self._announce()
        return is_taken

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
            self.hand.put_back(self._turn.drawn_before)
        self._turn = _Turn()

    def _begin_turn(self) -> None:
        self.phase = Phase.COMPUTING
        self._turn = _Turn(self.hand.reading.drawn, self.hand.pieces_computed)

    def _forget_work(self) -> None:
        self._round = _Round()
        self._is_idle = False
        self.hand.reset(self.progress.place)

    def _catch_up(self) -> Acting[None]:
        if self._has_fetched:
            yield from self._load()
        if self._is_writer:
            self._is_writer = False
            yield actions.Save()

    @property
    def _round_end(self) -> int:
        assert self._steps_per_round is not None
        end = self.progress.synced_step + self._steps_per_round
        return end if self._total is None else min(end, self._total)

    def _begin_inner_step(self) -> Acting[None]:
        yield from self._read_notices()
        place = self.progress.place
        is_due = self._wishes.hurry or self.progress.step >= self._round_end
        if not is_due and place.plan and place.plan.per_step and self._replica not in place.present:
            self._is_idle = True  # This round's microbatches were dealt before we came.
        if is_due or self._is_idle:
            yield from self._end_round(finishes=False)
        else:
            self._begin_turn()

    def _end_round(self, *, finishes: bool) -> Acting[None]:
        weight = self._round.work
        if weight:
            is_finite = yield actions.Offer()
            weight *= yield from self._all_ranks(is_finite)
        yield from self._sync(weight, finishes=finishes)
        yield from self._announce()

    def _all_ranks(self, claim: bool) -> Acting[bool]:
        (objections,) = yield actions.Tally([not claim])
        return not objections

    # A sync.

    def _take_share(self) -> None:
        """Under EveryStep, each quorum that a step sees deals the microbatches that are left."""
        quorum = self._quorum
        if quorum and self._turn.has_microbatches and self._turn.dealt_in != quorum.quorum:
            self._turn.dealt_in = quorum.quorum
            self.hand.deal_step(quorum.replicas, quorum.absent, quorum.computed)

    def _sync(self, weight: int, *, finishes: bool = False, spoils: bool = False) -> Acting[bool]:
        """Try until it commits, or we have more to compute, or have fallen behind or left.

        Returns True if a mean was applied.
        """
        while not self._has_fetched and not self.is_over:
            yield from self._read_notices()
            if self._quorum is None:
                if not (yield from self._keep_work()):
                    weight, spoils = 0, False
                yield from self._ask()
                continue
            if self._is_every_step and self.is_mid_step:
                self._take_share()
                if self.hand.waiting:
                    return False
            quorum = self._quorum
            header = Header(
                self.progress.step,
                weight,
                finishes,
                idles=self._is_idle,
                leaves=self._wishes.leave,
                stops=self._wishes.stop,
                regroups=self._wishes.regroup == quorum.quorum,
                saves=self._wishes.save,
                reading=self.hand.reading,
                leads=self._is_every_step and 0 in self.hand.computed,
                spoils=spoils,
            )
            agreement = yield from self._exchange(quorum, header)
            if agreement is None:
                self._quorum = None
            elif self._replica in agreement.left_behind:
                yield actions.StopAveraging()
                self._quorum = None
                self._is_idle = False
                self._question = messages.Ask(None, leaves=header.leaves, has_idled=True)
                return False
            else:
                yield from self._apply(quorum, agreement)
                return bool(agreement.contributors)
        return False

    def _keep_work(self) -> Acting[bool]:
        """Between two quorums. Returns False if an average that never committed has overwritten our work."""
        is_intact = yield actions.StopAveraging()
        if (yield from self._all_ranks(is_intact)):
            return True
        self._forget_work()
        self._turn.computed_before = self.hand.pieces_computed
        yield actions.DropMicrobatches()
        return False

    def _exchange(self, quorum: messages.Train, header: Header) -> Acting[Agreement | None]:
        """One try at a sync's collectives. Returns None if it must be done again, in another quorum."""
        outcome = None
        has_failed = True
        headers = yield actions.ShareHeaders(quorum, header)
        if headers is not None:
            agreement = Agreement(headers, self._is_every_step)
            if agreement.is_postponed:
                has_failed = False
            # A peer's abort can let the average end here without an error, but with stale numbers.
            elif (yield actions.Average(agreement)) and (yield actions.Confirm()):
                has_failed = False
                outcome = agreement
        if has_failed:
            yield actions.ReportFailure(quorum.quorum)
        # Ranks have headers of their own, so only some may have found that the sync is postponed.
        if (yield from self._all_ranks(outcome is not None)):
            return outcome
        return None

    def _apply(self, quorum: messages.Train, agreement: Agreement) -> Acting[None]:
        before = self.progress
        assert before.version is not None
        version = Version(quorum.quorum, before.version.syncs + 1)
        self.progress = after = agreement.advance(before, version, quorum.absent, self._save_every)
        yield from self._cancel_donations()
        yield actions.Apply(None if self.is_mid_step else after)

        writer = agreement.writer if after.saved_step > before.saved_step else None
        self._commit = self._commit_of(agreement, version, writer)
        self._forget_work()
        self._wishes.save &= not agreement.headers[self._replica].saves
        self._is_aligned = agreement.is_aligned(self._replica)
        self._is_writer = writer == self._replica

        leaves = agreement.headers[self._replica].leaves
        # What had been computed when the quorum formed was of the step that has now ended.
        self._quorum = None if agreement.ends_quorum else replace(quorum, computed=frozenset())
        # Under LocalSGD and DiLoCo, a replica that stays needs no quorum until its next sync.
        if leaves or after.ending or (self._quorum is None and self._is_every_step):
            self._question = messages.Ask(None, leaves=leaves)

    def _commit_of(self, agreement: Agreement, version: Version, writer: int | None) -> messages.Committed:
        progress, logged = self.progress, agreement.logged()
        commit = messages.Committed(version, progress.step, writer=writer, logged=logged)
        if not agreement.contributors:
            return commit
        losses = self._round.losses or [each["loss"] for each in logged.values() if "loss" in each]
        plan = progress.place.plan
        return replace(
            commit,
            round=progress.round,
            loss=sum(losses) / len(losses) if losses else None,
            batches=progress.place.batches.get(self._replica),
            samples=progress.place.samples if plan and plan.kind == "samples" else None,
        )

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
            case messages.Suspects():
                self.suspects = notice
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
            has_drawn=self.hand.reading != Reading(self.hand.plan),
            computed=tuple(self.hand.computed) if self._is_every_step else (),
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
                if reply.dealing:
                    yield from self._deal_among(reply.dealing)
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
                self._round.work = restored.step - restored.synced_step
            case messages.SaveLast(checkpoint):
                has_saved = yield actions.SaveAndWait(checkpoint)
                has_saved = yield from self._all_ranks(has_saved)
                self._question = replace(question, has_failed=not has_saved)
            case messages.Release(done):
                self.phase = Phase.FINISHED if done else Phase.LEFT

    def _deal_among(self, dealing: messages.Dealing) -> Acting[None]:
        """If we have drawn anything since the last sync, it was by this very dealing."""
        place = replace(self.progress.place, present=dealing.present, absent=dealing.absent)
        self.progress = replace(self.progress, place=place)
        self.hand.redeal(place)
        yield actions.Redeal(self.progress)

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
        self._forget_work()
        self._is_aligned = True
        yield actions.Adopt(progress)
