"""The shell round a replica's state machine: it carries out each action with torch, sockets and threads.

All decisions are in protocol/replica.py. Everything here runs on the rank's main thread.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from msgspec import structs

from otptorch.journal.events import DataEnded, LoopStarted, NumbersLogged
from otptorch.training.loop.averaging.accumulation import Accumulation
from otptorch.training.loop.averaging.finite import Streak
from otptorch.training.loop.averaging.syncing import Syncer
from otptorch.training.loop.data.feeds import Feed
from otptorch.training.loop.founding import Founder
from otptorch.training.loop.numbers import NumberLog
from otptorch.training.loop.replaying import EditWatch, TurnReplay
from otptorch.training.loop.shared.calls import Endpoints
from otptorch.training.loop.updating import Updater, forbid_other_steps
from otptorch.training.loop.watch import SampleWatch
from otptorch.training.protocol import actions, messages
from otptorch.training.protocol.actions import Acting
from otptorch.training.protocol.place import Plan, Reading, UnfitData
from otptorch.training.protocol.progress import Optimizers, Progress
from otptorch.training.protocol.replica import Phase, ReplicaMachine
from otptorch.training.protocol.sync import NO_STEP, Agreement, UnfitLoop
from otptorch.training.rank import sabotage
from otptorch.training.rank.peers import Peers
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.roster_client import RosterClient
from otptorch.training.rank.servers import job_servers
from otptorch.training.rank.standby import park
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import DiLoCo, EveryStep, RankSettings, steps_between_syncs
from otptorch.training.state.checkpoint.rescue import Rescuer
from otptorch.training.state.checkpoint.saving import Saver
from otptorch.training.state.checksums import flip_a_bit
from otptorch.training.state.gradients import reuse_gradient_memory
from otptorch.training.state.guard import Moment, StateGuard
from otptorch.training.state.heal.donor import Donor
from otptorch.training.state.heal.joiner import Healer
from otptorch.training.state.snapshots.taking import SnapshotTaker
from otptorch.training.state.state import State
from otptorch.training.state.tensors import local

T = TypeVar("T")


def _as_number(loss: torch.Tensor | float | None) -> float | None:
    if isinstance(loss, torch.Tensor):
        return float(local(loss))
    return None if loss is None else float(loss)


class Driver:
    """Owns one rank's machine, and the parts that sync, update, heal and save its state.

    Every rank must call the same methods in the same order. `steppers` are as for `Updater`.
    """

    def __init__(self, settings: RankSettings, state: State, steppers: Sequence[Any]) -> None:
        self.state = state
        self.ranks = Ranks(settings.timeouts)
        self.numbers = NumberLog(self.ranks)
        # What the replicas told each other at our last sync.
        self.agreement: Agreement | None = None
        self.watch = SampleWatch()
        # What the loop reads its data through, unless it reads by itself.
        self.feed: Feed | None = None
        # Whether the loop has been seen to step its optimizers in turn.
        self.steps_in_turn = False
        # For the console: after how many steps or samples training ends, if that is known.
        self.last_step: int | None = None
        self.last_sample: int | None = None
        # How often this attempt has been given a state, by a heal or as the founder.
        self.states_taken = 0
        self.is_every_step = isinstance(settings.sync, EveryStep)
        self.is_exact = settings.sync == EveryStep(exact=True)
        # What the founder does when there is no checkpoint. It returns the step that the model then has.
        self.initialise: Callable[[], int] = lambda: 0
        # What the writer of the last save does, if training has finished.
        self.export: Callable[[], None] = lambda: None
        # For a source of this replica's own. It is called before we ask to join, with a number of batches
        # that this replica has likely committed.
        self.read_ahead: Callable[[int], None] | None = None
        self._settings = settings
        self._updater = Updater(state, steppers)
        self._machine = ReplicaMachine(
            settings.replica,
            steps_per_round=None if self.is_every_step else steps_between_syncs(settings.sync),
            save_every=settings.checkpoints.every if settings.checkpoints else None,
            streams=isinstance(settings.sync, DiLoCo) and settings.sync.streams,
        )
        self.hand = self._machine.hand
        peers = Peers(settings, local(state.trained[0]).device)
        self.roster = RosterClient(settings, self.ranks, peers.dissolve)
        self.endpoints = Endpoints(settings.replica, self.ranks, self.roster)
        self._syncer = Syncer(settings, self.ranks.size, state, peers)
        self._donor = Donor(settings, state)
        self._healer = Healer(settings, state)
        self._guard = StateGuard()
        self._saver = Saver(settings, state)
        self._rescuer = Rescuer(settings, state, self._guard)
        self._founder = Founder(settings, state, self.ranks, self.roster, self._saver)
        self._snapshots = SnapshotTaker(settings, state, self.ranks)
        self._streak = Streak()
        # Whether the gradients of the next update have overflowed, and whether the last one was taken.
        self._has_overflowed = False
        self._was_taken: bool | None = None
        self._edits = EditWatch(state)
        self._replay = TurnReplay(state)
        # What ended the wait of a standby.
        self._promotion: messages.Promoted | None = None
        # Takes back what this step's microbatches have logged, should they be computed again.
        self._unlog_microbatches = self.numbers.savepoint()
        self._has_joined = False
        # False while we end a step that the loop's own code takes no part in.
        self._has_turn = True
        # Whether the machine is running. It stays set after an exception, which leaves the machine unusable.
        self._is_acting = False
        # When this replica last asked the roster, after a time of training.
        self._asked_at: float | None = None
        # When the microbatches under way were begun, and how many the hand had computed before them.
        self._computing_since = (0.0, 0)
        # Where the main thread was when the state came to be doubted.
        self._moment_before_doubt = Moment.UNSAFE
        sabotage.ACTIONS["drift"] = lambda: flip_a_bit(self._syncer.checksums)

    @property
    def is_over(self) -> bool:
        return self._machine.is_over

    @property
    def is_mid_step(self) -> bool:
        return self._machine.is_mid_step

    @property
    def is_computing(self) -> bool:
        return self._machine.phase is Phase.COMPUTING

    @property
    def pieces_in_step(self) -> int:
        return self._machine.pieces_in_step

    @property
    def has_updated(self) -> bool:
        return self._machine.has_updated

    @property
    def is_in_microbatches(self) -> bool:
        return self._syncer.accumulation is not None and self.is_computing

    @property
    def suspects(self) -> messages.Suspects:
        return self._machine.suspects

    # What the training loop calls.

    def boundary(self, total: int | None) -> bool:
        """Call it between steps. True if there is another step to take; if not, training is over."""
        self.close_step()
        if self.is_mid_step:  # There has been no step since the last call: gradients are being accumulated.
            return True
        if self.is_over:
            return False
        is_first_turn = not self._has_joined
        self._end_turn()
        if is_first_turn:
            steps = self.last_step if total in (None, math.inf) else int(total or 0)
            self.roster.send(LoopStarted(steps, self.last_sample and int(self.last_sample)))
        if not self._run(self._machine.begin_step(total)):
            return False
        self._guard.stay_if_halted()
        if not self._replay.is_under_way:  # A snapshot must be of a state between two turns.
            self._snapshots.before_step(self._machine.quorum_number, is_alone=self._machine.is_alone)
        self._guard.move_to(Moment.UNSAFE)
        self.state.begin_step()
        self._guard.move_to(Moment.COMPUTING)
        self._edits.begin_turn()
        self._was_taken = None
        if not (self.hand.plan and self.hand.plan.per_step):
            self.before_last_backward()
        return True

    def close_step(self) -> None:
        """End a step whose updates have come in turn."""
        if self.has_updated:
            self._resume_mid_turn()
            self._run(self._machine.close_step())

    def await_replicas(self, count: int, *, keeps_share: bool) -> None:
        """Under EveryStep, take no step without the first `count` replicas.

        With `keeps_share`, we are not dealt a microbatch twice, or a slow replica's.
        """
        if self.is_every_step:
            self._machine.awaits = count
            self._machine.pace.is_measured = not keeps_share
            self._syncer.can_recompute = not keeps_share

    def end_round_by(self, step: int) -> None:
        """Sync after that step at the latest. All replicas must say so in each step, before it is dealt."""
        self._machine.end_round_by(step)

    def before_last_backward(self) -> None:
        """No further microbatch will follow in this step, unless a replica fails."""
        self._syncer.before_last_backward(self._machine.quorum_number)

    def after_microbatch(self) -> None:
        self._syncer.after_microbatch()

    def deal(self, plan: Plan, accumulation: Accumulation) -> None:
        """This step is one of microbatches. Compute those that wait in the hand, then `end_microbatches`."""
        if self._syncer.accumulation or not self.is_computing or self._machine.pieces_in_step:
            raise RuntimeError(
                "Call replica.microbatches() once in each turn of `for ... in replica.steps()`, and then "
                "replica.step(). Only under EveryStep may it come again after replica.step(optimizer=...)."
            )
        if not self._machine.skips_update:
            self._replay.undo_repeats()  # The microbatches must see the weights that the others' do.
        self._syncer.accumulation = accumulation
        self._unlog_microbatches = self.numbers.savepoint()
        self._machine.deal(plan)
        self._computing_since = time.monotonic(), self.hand.pieces_computed

    def end_microbatches(self) -> None:
        """Our share has been computed. If we are still computing afterwards, we have been dealt more."""
        accumulation = self._syncer.accumulation
        assert accumulation is not None
        self._check(None if accumulation.is_finite else math.nan, accumulation.weight)
        self._computing_since = time.monotonic(), self.hand.pieces_computed
        if not self.is_every_step:
            (weight,) = self.ranks.tally(accumulation.weight)
            accumulation.divide(weight / self.ranks.size or 1)

    def check(
        self, loss: torch.Tensor | float | None, optimizers: Optimizers | None = None, *, counts: bool = True
    ) -> None:
        """Look at these optimizers' gradients, once, and with EveryStep replace them by their mean.

        Ours are in that mean if this replica `counts`.
        """
        if not self.is_computing:
            return
        if self._syncer.accumulation:
            raise RuntimeError(
                "The step has microbatches left. Let the loop over replica.microbatches() run to its end, "
                "and call replica.step() after it."
            )
        if self.is_exact:
            raise UnfitData(
                "EveryStep(exact=True) needs a loop over replica.microbatches() before each update"
            )
        has_work = self._has_turn or self.pieces_in_step > 0
        if self.has_updated:  # A joiner that has skipped this turn's microbatches has nothing to add.
            places = self.state.places_of(optimizers)
            has_work = any(self.state.trained[place].grad is not None for place in places)
        self._check(_as_number(loss), int(has_work and counts), optimizers)

    def _check(self, loss: float | None, weight: int, optimizers: Optimizers | None = None) -> None:
        """Hand the machine this rank's verdict on its gradients. Under EveryStep, that makes the sync."""
        self.state.check_gradients()
        self.state.complete_gradients()
        is_good = self._syncer.has_finite_gradients(loss, optimizers)
        timing = None
        # The check for finite gradients has waited for the device, so this is the device's time too.
        if self._syncer.accumulation:
            began, computed_before = self._computing_since
            timing = time.monotonic() - began, self.hand.pieces_computed - computed_before
        self.watch.end()
        self._edits.before_average()
        self._resume_mid_turn()
        is_scaled = self._updater.is_scaled
        checking = self._machine.check(is_good, loss, weight, optimizers, is_scaled=is_scaled, timing=timing)
        is_finite = self._run(checking)
        if is_finite:
            self._streak.count(is_bad=False)
        if self._machine.phase is Phase.CHECKED:
            self._was_taken = self._machine.is_update_taken

    def step(self, loss: torch.Tensor | float | None, optimizers: Optimizers | None = None) -> bool:
        """Step the optimizers, and return whether they were. With only some, the step ends at `boundary`."""
        late_loss = None
        if self._machine.phase is Phase.CHECKED:
            late_loss = _as_number(loss)
            if self._machine.checked_optimizers not in (None, optimizers):
                raise UnfitLoop("it gives replica.step() another optimizer than replica.average_gradients()")
        accumulation = self._syncer.accumulation
        self.steps_in_turn |= optimizers is not None
        self.check(loss, optimizers)
        is_taken = not self.is_over and self._run(self._machine.end_step(late_loss, optimizers))
        # A loop may clear its gradients only after a step that was taken.
        if accumulation and not (is_taken or accumulation.is_trainers):
            self.state.drop_gradients()
        return is_taken

    def forbid_other_steps(self) -> None:
        """From now on, only we may step an optimizer of the model in the training loop."""
        forbid_other_steps(
            self.state,
            is_loops_turn=lambda: self._has_joined and not (self._is_acting or self.is_over),
            has_mean=lambda: self._was_taken if self.is_every_step else True,
        )

    def attend(self, kind: str, parts: int, value: bytes) -> messages.Attend:
        """What to tell the roster, now that the loop has called for a meeting."""
        self.await_promotion()
        return self._machine.attend(kind, parts, value)

    def run_out(self) -> None:
        """There is no batch for this turn. What has been accumulated for this step still counts."""
        self.watch.end()
        self._machine.run_out()
        if self.is_mid_step:
            self._has_turn = False
            self.step(None)
            self._has_turn = True
            self.state.drop_gradients()

    def save_if_alone(self) -> None:
        """What comes next may kill us, and must not take the only copy of the state with it."""
        if self._machine.is_alone:
            self.save_now()

    def save_now(self) -> None:
        """Save the last whole step as a rescue would, and wait until that is done."""
        with vitals.slow(None):
            self._rescuer.save_now()

    def finish(self, *, is_late: bool = False) -> None:
        """Agree with the others to end, see the last save through, and leave together.

        If it `is_late`, the code after the loop has run already, and may have changed this replica's model.
        """
        if not self.is_over:
            self._syncer.is_compared &= not is_late
            self._end_turn()
            self._run(self._machine.finish())

    def leave(self) -> None:
        """The program is exiting in the middle of training. Go once the state is safe without us."""
        if self._has_joined and not (self.is_over or self._is_acting):
            self._end_turn()
            self._run(self._machine.leave())

    def stop_averaging(self) -> None:
        """The program is ending, perhaps by an exception in a backward pass. No sum may hold that up."""
        self._syncer.stop_averaging()

    def _end_turn(self) -> None:
        """The loop's own code has finished with a step, or with its set-up."""
        self.watch.end()
        self._syncer.accumulation = None
        if not self._has_joined:
            self._join()
        if self._guard.moment is Moment.AFTER_UPDATE:
            self._guard.move_to(Moment.BETWEEN_STEPS)
            self._rescuer.schedulers.turn_ended()

    def _resume_mid_turn(self) -> None:
        """If the loop has now come to where our donor's was, undo what it has done a second time."""
        if not self._machine.skips_update:
            self._replay.undo_repeats()
            self._replay.end()

    def await_promotion(self) -> None:
        """A standby waits here, since the roster does not know it."""
        if self._settings.standby_for and not self._promotion:
            self._promotion = park()

    def _join(self) -> None:
        """Tell the roster that this replica has set up, and where each of its ranks serves heals."""
        settings = self._settings
        self.state.forget_warm_up()
        reuse_gradient_memory(self.state.trained)
        self.await_promotion()
        if self.read_ahead:
            self.read_ahead((self._promotion or settings).batches)
        addresses = tuple(self.ranks.gather(self._donor.address))
        has_own_source = self.read_ahead is not None
        self.roster.send(
            messages.Join(self.roster.id, job_servers.store, addresses, settings.checkpoints, has_own_source)
        )
        self._has_joined = True

    def _close(self) -> None:
        """Training is over for this replica. Wait for its saves, and exit if it is only leaving."""
        self._donor.close()
        with vitals.slow(None):
            self._saver.wait()
            self._rescuer.close(self.ranks)
        self.report_numbers()
        if self._machine.phase is Phase.LEFT:
            raise SystemExit(0)  # The code after the loop is for a model that has finished training.
        if not self.state.progress.step:
            raise UnfitLoop(NO_STEP)
        if self.feed:
            place = self.state.progress.place
            self.roster.send(DataEnded(place.batches.get(self._settings.replica, 0), place.batches_left()))
        vitals.watch_stack()

    def report_numbers(self) -> None:
        """No further sync will average what has been logged, so one replica's numbers stand for all."""
        progress = self.state.progress
        if progress.ending and self._settings.replica == min(progress.place.present, default=0):
            for step, numbers in self.numbers.own_means().items():
                self.roster.send(NumbersLogged(min(step, progress.step), dict(numbers)))
        self.numbers.clear()

    # Running the machine.

    def _run(self, acting: Acting[T]) -> T:
        """Carry out each action that the machine yields and send it the result, until it returns."""
        self._is_acting = True
        result = None
        while True:
            try:
                action = acting.send(result)
            except StopIteration as end:
                outcome: T = end.value
                break
            result = self._do(action)
        self._is_acting = False
        if self.is_over:
            self._close()
        return outcome

    def _do(self, action: actions.Action) -> object:
        """Carry out one action. protocol/actions.py says what each means, and what it must return."""
        match action:
            case actions.Send(message):
                self._send(message)
            case actions.Receive(wait):
                return self.roster.receive(wait=wait)
            case actions.Tally(numbers):
                return self.ranks.tally(*numbers)
            case actions.FirstOf(value):
                return next(filter(None, self.ranks.gather(value)))

            case actions.Offer():
                return self._syncer.offer()
            case actions.ShareHeaders(quorum, header):
                self._asked_at = None
                vitals.syncs_from = self._machine.progress.version
                reading = self._reading() if header.reading.plan else header.reading
                header = structs.replace(header, reading=reading, logged=self.numbers.sums())
                return self._syncer.share_headers(quorum, header)
            case actions.Compare(agreement):
                return self._syncer.compare(agreement)
            case actions.Doubt(True):
                self._moment_before_doubt = self._guard.moment
                self._guard.move_to(Moment.UNSAFE)
            case actions.Doubt(False):
                self._guard.move_to(self._moment_before_doubt)
            case actions.Average(agreement):
                self.agreement = agreement
                return self._syncer.average(agreement)
            case actions.Confirm():
                return self._syncer.confirm()
            case actions.ReportFailure():
                self._syncer.report_failure()
            case actions.StopAveraging():
                return self._syncer.stop_averaging()
            case actions.DropMicrobatches():
                self._drop_microbatches()
            case actions.Apply(progress):
                self._apply(progress)

            case actions.SkipStep():
                self.state.undo_forward_pass()
                self._has_overflowed = not self.is_every_step  # Under EveryStep, the sync tells all.
                if not self._updater.expects_overflows:
                    self._streak.count(is_bad=True)
            case actions.Update():
                self._update(action)
            case actions.MakeCalls(calls, answerer):
                self._guard.move_to(Moment.UNSAFE)
                self.endpoints.call(calls, self.state.progress.step, answerer)
                self._guard.move_to(Moment.BETWEEN_STEPS)
            case actions.Redeal(progress):
                self.state.progress = progress

            case actions.GiveBulk(number, trains_on):
                self._donor.give_bulk(number, trains_on=trains_on)
            case actions.GiveRest(number, trains_on, repeats_turn):
                is_mid_turn = (self.is_mid_step or repeats_turn) and self._edits.has_seen_edits
                self._donor.give_rest(
                    number, trains_on=trains_on, repeats_turn=repeats_turn, is_mid_turn=is_mid_turn
                )
            case actions.Lend(number):
                self._edits.look_closely()
                self._donor.give_bulk(number, trains_on=False, lends=True)
            case actions.CancelDonations():
                self._donor.cancel()

            case actions.FetchBulk(heal, in_place):
                return self._healer.begin(heal).fetch_bulk(in_place=in_place)
            case actions.FetchRest():
                return self._healer.joiner.fetch_rest()
            case actions.HasReceived():
                return self._healer.joiner.has_begun
            case actions.Load():
                self._guard.move_to(Moment.UNSAFE)
                loaded = self._healer.joiner.load()
                self._replay.loaded(is_mid_turn=loaded is not None and loaded.is_mid_turn)
                return loaded
            case actions.Restore(found):
                return self._founder.found(found, self.initialise, self._asked_at or time.monotonic())
            case actions.Adopt(progress):
                self._adopt(progress)

            case actions.Save():
                self._saver.save()
            case actions.SaveAndWait(checkpoint):
                return self._save_last(checkpoint)
        return None

    def _send(self, message: object) -> None:
        """Send a message. An `Ask` also ends whatever heal or sync came before it."""
        if isinstance(message, messages.Ask):
            self._asked_at = self._asked_at or time.monotonic()
            self._healer.abandon()
            self._syncer.take_leaders_objects()
            vitals.syncs_from = None
        self.roster.send(message)

    def _reading(self) -> Reading:
        """What the hand has drawn, with this rank's own positions."""
        positions = self.feed.positions(self.hand) if self.feed else {}
        return structs.replace(self.hand.reading, positions=positions)

    def _drop_microbatches(self) -> None:
        if self._syncer.accumulation:  # If not, the loop has been left in the middle of the step.
            self._syncer.accumulation.start_again()
            self._unlog_microbatches()

    def _apply(self, progress: Progress | None) -> None:
        """Take a confirmed sync. With `progress` it changes the weights, so rescues are kept out."""
        self.numbers.clear()
        vitals.syncs_from = None
        if progress is None:  # In the middle of a step, only gradients and buffers change.
            self._syncer.apply()
            self._has_overflowed = self._syncer.was_spoilt
            return
        self._replay.end()
        moment = self._guard.moment
        self._guard.move_to(Moment.UNSAFE)
        self.state.reshard()
        self._syncer.apply()
        self.state.settle(progress)
        self._guard.move_to(moment if moment is Moment.AFTER_UPDATE else Moment.BETWEEN_STEPS)
        vitals.unsynced_steps = 0

    def _update(self, update: actions.Update) -> None:
        """Step the optimizers. If only some are stepped, the step goes on with the others' gradients."""
        self._donor.before_update()
        self._guard.move_to(Moment.UNSAFE)
        has_overflowed, self._has_overflowed = self._has_overflowed, False
        self._syncer.note_update(is_taken=update.is_taken)
        self._updater.update(update.optimizers, is_taken=update.is_taken, has_overflowed=has_overflowed)
        if self._replay.is_under_way:
            self.state.undo_forward_pass()
        self.state.settle(update.progress, None if self.is_every_step else self._reading())
        self._syncer.accumulation = None
        if update.optimizers is not None:
            self._syncer.after_update()
            self.state.begin_step()
            self._guard.move_to(Moment.COMPUTING)
            vitals.progress += 1
            return
        self._syncer.after_inner_step(self._machine.quorum_number)
        if self._has_turn:
            self._rescuer.schedulers.updated()
        self._guard.move_to(Moment.AFTER_UPDATE)
        vitals.step(unsynced=not self.is_every_step)

    def _adopt(self, progress: Progress) -> None:
        """A heal or a restore has loaded a state. Forget whatever belonged to the one before."""
        self.state.settle(progress)
        self.states_taken += 1
        self.numbers.clear()
        self._syncer.note_update(is_taken=False)
        self._replay.adopted(progress)
        self._edits.has_seen_edits |= self._replay.is_under_way
        self._guard.move_to(Moment.BETWEEN_STEPS)
        self._healer.finish(self._asked_at or time.monotonic())
        vitals.unsynced_steps = 0
        resumed, self._founder.resumed = self._founder.resumed, None
        if resumed:
            self._snapshots.turns.resumed_from(resumed.name)
            if resumed.saves_first:
                self.save_now()

    def _save_last(self, checkpoint: bool) -> bool:
        """Make the job's last save and its export. Returns False if the save has failed."""
        self.state.undo_forward_pass()  # We may be in the middle of a step that will never be taken.
        has_saved = not checkpoint or self._saver.save_last(self._rescuer.schedulers.owed())
        if self.state.progress.ending == "finished":
            with vitals.slow(None):
                self.export()
        return has_saved
