"""A replica's side of the protocol, as a state machine with no I/O.

Each public method is a generator. It yields an action, is sent that action's result, and so on until it
returns. Every rank of a replica runs a machine of its own.

    JOINING ──> BETWEEN_STEPS ──> COMPUTING ──> CHECKED ──> BETWEEN_STEPS ──> ... ──> FINISHED or LEFT

From any of the first three it may ask the roster, which answers with a quorum, a donor, or an order to
found the state, to save it or to leave. LocalSGD and DiLoCo sync as soon as they are between steps, and
EveryStep on its way to CHECKED.

A loop that steps its optimizers in turn goes from CHECKED back to COMPUTING after each *update*, and its step
ends when it comes for the next. Under EveryStep each update has a sync and a version of its own, and one more
sync ends the step. A replica that is given such a state begins the turn anew, and skips the updates it has.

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

committing.py has the collectives of a sync, heals.py the two sides of a heal, and dealing.py the hand.
"""

from dataclasses import replace
from enum import Enum, auto

from otptorch.journal.events import StepSkipped
from otptorch.training.protocol import actions, committing, heals, messages
from otptorch.training.protocol.actions import Acting, all_ranks
from otptorch.training.protocol.dealing import Hand
from otptorch.training.protocol.drift import Drift
from otptorch.training.protocol.pacing import Pace
from otptorch.training.protocol.place import Plan, Reading
from otptorch.training.protocol.progress import Optimizers, Progress, Version
from otptorch.training.protocol.sync import Agreement, Header
from otptorch.training.protocol.turn import Gradient, PendingRequests, Round, Turn


class Phase(Enum):
    """Where a replica is in its loop."""

    # It has no state yet.
    JOINING = auto()
    BETWEEN_STEPS = auto()
    # The loop's own code is in its forward and backward passes.
    COMPUTING = auto()
    # The gradients have been looked at, and under EveryStep averaged. The optimizer has yet to step.
    CHECKED = auto()
    # Training is complete, and the code after the loop may run.
    FINISHED = auto()
    # This replica has gone before training was complete.
    LEFT = auto()


class ReplicaMachine:
    """One rank's copy of its replica's decisions. It owns the phase, the progress and the hand.

    `steps_per_round` is None under EveryStep, and `save_every` is None for a job without checkpoints. With
    `streams`, a sync may average only a fragment of the weights, and leave other work where it is.
    """

    def __init__(
        self, replica: int, steps_per_round: int | None, save_every: int | None, *, streams: bool = False
    ) -> None:
        self.phase = Phase.JOINING
        self.progress = Progress()
        self.hand = Hand(replica)
        self.pace = Pace()
        self.suspects = messages.Suspects()
        # Under EveryStep, no step is taken without the replicas whose numbers are below this.
        self.awaits = 0
        # What `awaits` was in our last question, which is all that the roster knows of it.
        self._awaits_told = 0
        self._replica = replica
        # The step at which the loop ends, if it has said.
        self._total: int | None = None
        self._steps_per_round = steps_per_round
        self._save_every = save_every
        self._streams = streams
        self._is_every_step = steps_per_round is None
        self._quorum: messages.Train | None = None
        # A quorum that has ended only to let a joiner in. The next step is still dealt among its members.
        self._former_quorum: messages.Train | None = None
        self._requests = PendingRequests()
        self._round = Round()
        # What to tell the roster next, apart from the progress. While it is set, we may not train.
        self._question: messages.Ask | None = messages.Ask(None)
        # Whether our loop has taken one turn for each step, as of the last sync. See `Agreement.is_aligned`.
        self._is_aligned = True
        # Work that waits for the end of the step: a state fetched from this replica, and a checkpoint.
        self._fetched_from: int | None = None
        self._is_writer = False
        # The replica that sends the results of calls to the trainer, which all of them make.
        self._answerer = replica
        self._turn = Turn()
        # Whether the loop has ever called `replica.step`, and whether its last step had updates in turn.
        self._has_stepped = False
        self._steps_in_turn = False
        # Whether our weights have work that the last sync did not average.
        self._carries_work = False
        # Whether there is no data for us until after the next sync.
        self._is_idle = False
        # The commit to announce once the optimizer has stepped.
        self._commit: messages.Committed | None = None
        self._donations = heals.Donations(is_every_step=self._is_every_step)
        # False once a state that came into our live tensors has failed to load. Later heals then use a copy.
        self._receives_in_place = True
        # What the last try at a sync has found, until the roster has been told.
        self._drift: Drift | None = None

    @property
    def is_over(self) -> bool:
        return self.phase in (Phase.FINISHED, Phase.LEFT)

    @property
    def is_mid_step(self) -> bool:
        return self.phase in (Phase.COMPUTING, Phase.CHECKED)

    @property
    def quorum_number(self) -> int | None:
        """The number of the quorum that the next sync will be tried in, if there is one yet."""
        return self._quorum.quorum if self._quorum else None

    @property
    def is_alone(self) -> bool:
        """Whether no other replica is known to hold the state."""
        holders = self._quorum.replicas if self._quorum else self.progress.place.present
        return len(holders) < 2

    @property
    def pieces_in_step(self) -> int:
        """How many pieces the loop has been given in this step, or under EveryStep since its last update."""
        return self.hand.pieces_computed - self._turn.gradient.computed_before

    @property
    def has_updated(self) -> bool:
        """Whether the step under way has had an update, so that it ends with the loop's turn."""
        return self.is_mid_step and self._turn.asked > 0

    @property
    def checked_optimizers(self) -> Optimizers | None:
        """The optimizers that the last `check` was for, or None for all of them."""
        return self._turn.gradient.optimizers

    @property
    def is_update_taken(self) -> bool:
        """In the phase CHECKED: whether the optimizers are to step."""
        return self._turn.gradient.is_taken

    @property
    def skips_update(self) -> bool:
        """Whether the state has the loop's next update already, or training has ended before it."""
        return self._turn.asked < len(self._turn.updates) or self.progress.ending == "finished"

    @property
    def _has_fetched(self) -> bool:
        return self._fetched_from is not None

    @property
    def _lacks_awaited(self) -> bool:
        """Whether our quorum lacks a replica that the roster did not know us to need."""
        if self._quorum is None or self.awaits <= self._awaits_told:
            return False
        return not set(range(self.awaits)) <= set(self._quorum.replicas)

    @property
    def _is_outvoted(self) -> bool:
        """Whether a majority has found our state wrong, and the roster has yet to hear of that."""
        return self._drift is not None and self._replica in self._drift.culprits and not self._drift.is_guess

    # What the training loop calls.

    def begin_step(self, total: int | None) -> Acting[bool]:
        """Do all that is due between two steps. Returns False if there is no further step to take."""
        self._total = total
        while not self.is_mid_step and not self.is_over:
            yield from self._catch_up()
            has_no_data = self.hand.is_exhausted and not self.progress.updates
            if self._question or self._lacks_awaited:
                yield from self._ask()
            elif (total is not None and self.progress.step >= total) or has_no_data:
                yield from self._end_round(finishes=True)
            elif self._is_every_step:
                if self._former_quorum:
                    yield from self._read_notices()
                    yield from self._donations.lend()
                self._begin_turn()
            else:
                yield from self._begin_inner_step()
        return self.is_mid_step

    def end_round_by(self, step: int) -> None:
        """For this turn, rounds end as if `step` were the last. Training goes on after it."""
        self._total = step

    def deal(self, plan: Plan) -> None:
        """This step is one of microbatches. Ours go to `hand.waiting`, and `check` may put more there."""
        self.hand.follow(plan)
        self._turn.gradient.has_microbatches = True
        if not self._is_every_step:
            self.hand.deal_inner_step(self.progress.step, self._round_end)
        elif not self.skips_update:
            self._take_share()

    def run_out(self) -> None:
        """There is no batch for us. If the phase is still COMPUTING, the step must be ended as usual."""
        self._is_idle = True
        self._turn.asked = len(self._turn.updates)
        if not self._is_every_step and not self.pieces_in_step:
            self.phase = Phase.BETWEEN_STEPS

    def check(
        self,
        is_finite: bool,
        loss: float | None,
        weight: int,
        optimizers: Optimizers | None = None,
        *,
        is_scaled: bool = False,
        timing: tuple[float, int] | None = None,
    ) -> Acting[bool]:
        """Look at the gradients of these optimizers, and under EveryStep average them. True if finite.

        `weight` is what this rank's gradients count for. If they are scaled, an overflow is every replica's.
        `timing` is this rank's seconds for the microbatches just computed, and how many those were.
        If the phase is still COMPUTING afterwards, another replica has gone, and its microbatches are waiting
        for us.
        """
        gradient = self._turn.gradient
        gradient.optimizers = optimizers
        self._has_stepped |= not self._is_idle
        if self.skips_update:
            self.phase = Phase.CHECKED
            return True
        seconds, microbatches = timing or (0.0, 0)
        own = [not is_finite, loss or 0.0, loss is not None, weight, seconds, microbatches, 1]
        bad, loss_sum, ranks_with_loss, weight, seconds, microbatches, ranks = yield actions.Tally(own)
        if timing:
            self.pace.note(seconds / ranks, int(microbatches / ranks))
        if bad and not gradient.is_spoilt:
            gradient.is_spoilt = True
            reason = "the loss or the gradients are not finite"
            if is_scaled:
                reason = "the scaled gradients overflow"
            yield actions.Send(StepSkipped(self.progress.step + 1, reason))
            yield actions.SkipStep()
        losses = []
        if ranks_with_loss and not bad:
            losses.append(loss_sum / ranks_with_loss)
        gradient.is_taken = bool(weight) and not bad
        if self._is_every_step:
            self._round.losses = self._turn.losses + losses
            spoils = bool(bad) and (gradient.has_microbatches or is_scaled)
            gradient.is_taken = yield from self._sync(0 if bad else int(weight), spoils=spoils)
            self._turn.losses += losses
        else:
            self._round.losses += losses
        if not (self.is_over or self.hand.waiting):
            self.phase = Phase.CHECKED
        return not bad

    def end_step(self, late_loss: float | None = None, optimizers: Optimizers | None = None) -> Acting[bool]:
        """Have the optimizers stepped, unless `check` has ruled that out. Returns whether they were.

        `late_loss` counts if `check` was given no loss. With `optimizers`, this is one update of several, and
        `close_step` must follow the last.
        """
        turn = self._turn
        is_taken = turn.gradient.is_taken
        turn.has_worked |= is_taken
        if late_loss is not None and is_taken:
            losses = turn.losses if self._is_every_step else self._round.losses
            losses.append(late_loss)
        if optimizers is not None or turn.asked < len(turn.updates):
            yield from self._end_update(optimizers or 0)
            return is_taken
        if self._commit and self._commit.loss is None:
            self._commit = replace(self._commit, loss=late_loss)
        self._steps_in_turn = False
        yield from self._end_step()
        if not (self._is_every_step or self._is_idle) and self.progress.step >= self._round_end:
            # The rest of this turn may evaluate or export, and should see the synced weights.
            self._donations.repeats_turn = True
            yield from self._end_round(finishes=False)
            self._donations.repeats_turn = False
        return is_taken

    def close_step(self) -> Acting[None]:
        """The loop has come to the end of a turn in which it `has_updated`."""
        if self.phase is Phase.CHECKED:
            yield from self.end_step(optimizers=self._turn.gradient.optimizers or 0)
        self._turn.gradient = Gradient(optimizers=0, computed_before=self._turn.gradient.computed_before)
        self._steps_in_turn = True
        if self._is_every_step and self.progress.ending != "finished":
            self._forget_work()
            self._round.losses = self._turn.losses
            yield from self._sync(0)
        if not self.is_over:
            yield from self._end_step()

    def _end_update(self, optimizers: Optimizers) -> Acting[None]:
        """Step some of the optimizers, and go back to COMPUTING for the others."""
        turn, gradient = self._turn, self._turn.gradient
        turn.asked += 1
        if self._commit and self.progress.ending != "finished":
            # The sync may have come before the loop said that the step goes on, so it has counted the step.
            start = turn.start
            turn.updates += (optimizers,)
            self.progress = replace(
                self.progress,
                step=start.step,
                synced_step=start.step,
                calls=start.calls,
                updates=turn.updates,
            )
            self._commit = replace(self._commit, step=start.step, round=None)
        turn.gradient = Gradient(gradient.drawn_before, gradient.computed_before)
        if self._is_every_step:
            self._forget_work()
            turn.gradient = Gradient(0, self.hand.pieces_computed)
        yield actions.Update(gradient.is_taken, self.progress, optimizers)
        self.phase = Phase.COMPUTING
        yield from self._announce()

    def _end_step(self) -> Acting[None]:
        """Step the optimizers if the step is taken, and only then tell the roster of its commit."""
        if self._is_every_step:  # If the sync has not committed here, our gradients are thrown away.
            self._forget_work()
        else:
            self.progress = replace(self.progress, step=self.progress.step + 1)
            self._round.work += self._turn.has_worked * max(1, self.pieces_in_step)
        yield actions.Update(self._turn.gradient.is_taken, self.progress)
        self.phase = Phase.BETWEEN_STEPS
        yield from self._announce()

    def attend(self, kind: str, parts: int, value: bytes) -> messages.Attend:
        """What to tell the roster, now that the loop has called for a meeting of this kind."""
        turn = self._turn
        earlier = turn.meetings.get(kind, 0)
        turn.meetings[kind] = earlier + 1
        name = messages.MeetingName(turn.number, kind, earlier)
        return messages.Attend(name, self.progress.version, parts, value, is_behind=self._has_fetched)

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
        """The loop has been left in the middle of a turn. Complete its step if we must, or else undo it."""
        if self.phase is Phase.CHECKED:  # The other replicas may have made this update, so we must.
            yield from self.end_step(optimizers=self._turn.gradient.optimizers)
        if self.has_updated and not self._is_every_step:
            yield from self.close_step()
        if self.phase is Phase.COMPUTING:
            self.phase = Phase.BETWEEN_STEPS
            self.hand.put_back(self._turn.gradient.drawn_before)
        self._turn.gradient = Gradient()

    def _begin_turn(self) -> None:
        self.phase = Phase.COMPUTING
        progress = self.progress
        gradient = Gradient(self.hand.pieces_drawn, self.hand.pieces_computed)
        self._turn = Turn(progress.step + 1, progress, gradient, updates=progress.updates)

    def _forget_work(self) -> None:
        """What we have computed since the last sync has been committed, or counts for nothing."""
        self._round = Round()
        self._is_idle = False
        self.hand.reset(self.progress.place)

    def _catch_up(self) -> Acting[None]:
        """Do what had to wait for the end of the step: load a fetched state, make calls, and save."""
        if self._has_fetched:
            yield from self._load()
        calls = self._take_due_calls()
        if calls:
            yield actions.MakeCalls(calls, self._answerer)
        if self._is_writer:
            self._is_writer = False
            yield actions.Save()

    def _take_due_calls(self) -> list[messages.TrainerCall]:
        """Remove and return the calls to the trainer that our progress says are to be made by now."""
        due = [call for call in self._requests.calls if call.number <= self.progress.calls]
        del self._requests.calls[: len(due)]
        return due

    @property
    def _round_end(self) -> int:
        """The step after which this round syncs."""
        assert self._steps_per_round is not None
        end = self.progress.synced_step + self._steps_per_round
        return end if self._total is None else min(end, self._total)

    def _begin_inner_step(self) -> Acting[None]:
        """Under LocalSGD and DiLoCo: begin a turn, or sync first if that is due or we have no data."""
        yield from self._read_notices()
        place = self.progress.place
        is_due = self._requests.hurry or self.progress.step >= self._round_end
        if not is_due and place.plan and place.plan.per_step and self._replica not in place.present:
            self._is_idle = True  # This round's microbatches were dealt before we came.
        if is_due or self._is_idle:
            yield from self._end_round(finishes=False)
        else:
            self._begin_turn()

    def _end_round(self, *, finishes: bool) -> Acting[None]:
        """Sync between two steps. A round's work is offered only if it is finite on every rank."""
        weight = self._round.work or int(self._carries_work)
        if weight:
            is_finite = yield actions.Offer()
            weight *= yield from all_ranks(is_finite)
        yield from self._sync(weight, finishes=finishes)
        yield from self._announce()

    # A sync.

    def _take_share(self) -> None:
        """Under EveryStep, each quorum that a step sees deals the microbatches that are left."""
        quorum, gradient = self._quorum or self._former_quorum, self._turn.gradient
        if quorum and gradient.has_microbatches and gradient.dealt_in != quorum.quorum:
            gradient.dealt_in = quorum.quorum
            self.hand.deal_step(quorum.replicas, quorum.absent, quorum.computed)

    def _sync(self, weight: int, *, finishes: bool = False, spoils: bool = False) -> Acting[bool]:
        """Try a sync until it commits, or we have more to compute, or have fallen behind or left.

        The arguments are as in `Header`. Returns True if a mean was applied.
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
            header = self._header(quorum, weight, finishes=finishes, spoils=spoils)
            agreement, drift = yield from committing.try_sync(
                quorum, header, self.progress.saved_step, self._save_every, is_every_step=self._is_every_step
            )
            self._drift = drift or self._drift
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

    def _header(self, quorum: messages.Train, weight: int, *, finishes: bool, spoils: bool) -> Header:
        """What we tell our peers at this sync. The rank adds what only it knows."""
        progress = self.progress
        gradient = self._turn.gradient
        requests = self._requests
        reading = self.hand.reading
        optimizers = None
        if self._is_every_step and self.is_mid_step:
            optimizers = gradient.optimizers
            if reading.plan and reading.plan.per_step and not gradient.has_microbatches:
                reading = Reading()  # With a plan, the sync would move the place on by a step's microbatches.
            # A change of the quorum is best left to the sync that ends the step.
            if optimizers or (optimizers is None and self._steps_in_turn and not self._is_idle):
                requests = PendingRequests()
        is_last_step = self._total is not None and bool(progress.step >= self._total)
        return Header(
            progress.step,
            weight,
            finishes,
            idles=self._is_idle,
            leaves=requests.leave,
            stops=requests.stop,
            regroups=requests.regroup == quorum.quorum,
            saves=requests.save,
            reading=reading,
            leads=self._is_every_step and 0 in self.hand.computed,
            spoils=spoils,
            updates=progress.updates,
            optimizers=optimizers,
            is_whole=is_last_step or finishes or requests.leave or requests.stop,
            calls=requests.calls[-1].number if requests.calls else 0,
            has_stepped=self._has_stepped,
            pace=self.pace.microseconds,
            origin=self.progress.origin,
        )

    def _keep_work(self) -> Acting[bool]:
        """End our part in a quorum's sums. False if one that never committed has overwritten our work."""
        is_intact = yield actions.StopAveraging()
        if (yield from all_ranks(is_intact)):
            return True
        self._forget_work()
        self._turn.gradient.computed_before = self.hand.pieces_computed
        yield actions.DropMicrobatches()
        return False

    def _apply(self, quorum: messages.Train, agreement: Agreement) -> Acting[None]:
        """Take the result of a confirmed sync, and work out whether the next one needs a new quorum."""
        before = self.progress
        assert before.version is not None
        version = Version(quorum.quorum, before.version.syncs + 1)
        after = agreement.advance(before, version, quorum.absent, self._save_every)
        self.progress = after
        yield from self._donations.cancel()
        yield actions.Apply(None if self.is_mid_step else after)

        writer = agreement.writer if after.saved_step > before.saved_step else None
        self._commit = committing.report_of(
            self._replica, agreement, after, losses=self._round.losses, writer=writer, last_step=self._total
        )
        self._forget_work()
        self._requests.save &= not agreement.headers[self._replica].saves
        self._is_aligned = agreement.is_aligned(self._replica)
        self._is_writer |= writer == self._replica
        self._answerer = agreement.writer
        self._carries_work = self._streams and not agreement.is_whole

        leaves = agreement.headers[self._replica].leaves
        # What had been computed when the quorum formed was of the step that has now ended.
        if quorum.computed:
            quorum = replace(quorum, computed=frozenset())
        self._quorum = quorum
        if agreement.trains_on_without_quorum:
            self._former_quorum = self._quorum
        if agreement.ends_quorum:
            self._quorum = None
        # Under LocalSGD and DiLoCo, a replica that stays needs no quorum until its next sync.
        needs_quorum = self._is_every_step and not (self._quorum or self._former_quorum)
        if leaves or after.ending or needs_quorum:
            self._question = messages.Ask(None, leaves=leaves)

    def _announce(self) -> Acting[None]:
        if self._commit:
            yield actions.Send(self._commit)
            self._commit = None

    # Talking to the roster.

    def _read_notices(self) -> Acting[None]:
        """Take note of all that the roster has sent, without waiting for more."""
        while True:
            notice = yield actions.Receive(wait=False)
            if notice is None:
                return
            yield from self._note(notice, trains_on=True)

    def _note(self, notice: messages.Notice, *, trains_on: bool) -> Acting[None]:
        """Act on a notice, or keep it for the next sync. Without `trains_on`, we are waiting for a reply."""
        match notice:
            case messages.Dissolve(number):
                if self._quorum and self._quorum.quorum <= number:
                    self._quorum = None
            case messages.Regroup(number):
                self._requests.regroup = number
            case messages.SaveSoon():
                self._requests.save = True
            case messages.Drain(whole_job):
                self._requests.stop |= whole_job
                self._requests.leave |= not whole_job
            case messages.Hurry():
                self._requests.hurry = True
            case messages.Suspects():
                self.suspects = notice
            case messages.TrainerCall(number) if number > self.progress.calls:
                # An earlier call is in our state already, because our donor has made it.
                self._requests.calls.append(notice)
            case messages.Donate() | messages.DonateRest() if self._is_outvoted:
                pass  # The roster will end this attempt, and then find the joiner another donor.
            case messages.Donate(number) if not trains_on:
                yield from self._donations.give_all(number)
            case messages.Donate() | messages.DonateRest():
                yield from self._donations.note(notice)

    def _ask(self) -> Acting[None]:
        """Ask the roster once, serve joiners until it replies, and do as it says."""
        is_outvoted = self._is_outvoted
        drift, self._drift = self._drift, None
        is_blamed = drift is not None and self._replica in drift.culprits
        if is_blamed:
            yield actions.Doubt(True)
        if is_outvoted:
            yield from self._donations.cancel()
        else:
            yield from self._donations.give_all()
        question = replace(
            self._question or messages.Ask(None),
            version=self.progress.version,
            synced_step=self.progress.synced_step,
            ending=self.progress.ending,
            abandons=self._quorum is not None,
            is_aligned=self._is_aligned,
            awaits=self.awaits,
            has_drawn=self.hand.reading != Reading(self.hand.plan),
            computed=tuple(self.hand.computed) if self._is_every_step else (),
        )
        self._awaits_told = self.awaits
        self._quorum = self._former_quorum = None
        yield actions.Send(replace(question, drift=drift))
        while is_outvoted:  # The roster will end this attempt.
            yield actions.Receive(wait=True)
        message = yield actions.Receive(wait=True)
        while not isinstance(message, messages.Reply):
            yield from self._note(message, trains_on=False)
            message = yield actions.Receive(wait=True)
        if is_blamed:  # The blame was a guess, and those whose state was to be kept have died since.
            yield actions.Doubt(False)
        yield from self._donations.cancel()
        self._question = replace(question, has_failed=False)
        yield from self._obey(message, self._question)

    def _obey(self, reply: messages.Reply, question: messages.Ask) -> Acting[None]:
        """Carry out the roster's reply to `question`. All but `Train` and `Release` lead to another one."""
        match reply:
            case messages.Train():
                self._quorum = reply
                self._question = None
                if reply.dealing:
                    yield from self._deal_among(reply.dealing)
            case messages.Heal():
                # A replica that has a state receives a copy, so that it keeps its own should the donor die.
                in_place = self.progress.version is None and self._receives_in_place
                has_fetched = yield from heals.fetch(reply, in_place=in_place)
                self._fetched_from = reply.donor if has_fetched else None
                # A donor may die before it has sent a byte, and we can then still found the state anew.
                is_damaged = question.is_damaged
                if in_place and not is_damaged:
                    is_damaged = yield from heals.has_received()
                self._question = replace(question, is_damaged=is_damaged, has_failed=not has_fetched)
            case messages.Found():
                restored = yield actions.Restore(reply)
                founded = replace(restored, version=reply.version, ending=reply.ending, origin=None)
                yield from self._adopt(founded)
                # A rescue may have caught its writer in the middle of a round, whose work is now ours.
                self._round.work = restored.step - restored.synced_step
            case messages.SaveLast(checkpoint):
                has_saved = yield actions.SaveAndWait(checkpoint)
                has_saved = yield from all_ranks(has_saved)
                self._question = replace(question, has_failed=not has_saved)
            case messages.Release(done):
                self.phase = Phase.FINISHED if done else Phase.LEFT
                self._turn = Turn(messages.AFTER_THE_LOOP)

    def _deal_among(self, dealing: messages.Dealing) -> Acting[None]:
        """Take up a quorum's dealing. Whatever we have drawn since the last sync was drawn by it."""
        place = replace(self.progress.place, present=dealing.present, absent=dealing.absent)
        self.progress = replace(self.progress, place=place)
        self.hand.redeal(place)
        yield actions.Redeal(self.progress)

    # Taking a state.

    def _load(self) -> Acting[None]:
        """Load the state that a heal has fetched. If its donor trains on, we join in without asking."""
        assert self._question is not None
        donor, self._fetched_from = self._fetched_from, None
        loaded = yield actions.Load()
        if not (yield from all_ranks(loaded is not None)):
            self._receives_in_place = False
            self._question = replace(self._question, has_failed=True)
            return
        origin = donor if loaded.progress.origin is None else loaded.progress.origin
        yield from self._adopt(replace(loaded.progress, origin=origin))
        if loaded.donor_trains_on and not self._question.leaves:
            yield actions.Send(messages.Holds(loaded.progress.version, loaded.progress.synced_step))
            self._question = None

    def _adopt(self, progress: Progress) -> Acting[None]:
        """Every rank has loaded a whole state. Make it ours, and forget what belonged to the one before."""
        self.progress = progress
        self.phase = Phase.BETWEEN_STEPS
        self._forget_work()
        self._is_aligned = True
        self._carries_work = False
        self._take_due_calls()  # Our donor has made them.
        yield actions.Adopt(progress)
