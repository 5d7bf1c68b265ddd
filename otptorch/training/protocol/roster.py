"""The roster of a job of `Replica`s: it knows who holds which state, and answers each replica that asks.

Once every admitted replica is waiting, the roster knows the newest version, and does the first of these
that applies:

    nobody has a state                      one replica founds it, from a snapshot, a checkpoint or nothing
    the job has stopped                     one holder saves, and then all leave
    only replicas that are leaving hold it  one of them saves
    some do not hold it                     they heal, each holder serving one at a time
    training has finished                   one holder saves, and then all run the code after the loop
    there are fewer than `min_replicas`     they wait, as they do for a replica that a loop awaits
    otherwise                               they are a quorum, once the Lighthouse has proposed any newcomer

Invariants, beside those of membership.py:

1. All members of a quorum hold the same version when it forms, and it is the newest that a live replica has.
2. The state is founded anew only when no live replica holds one or is fetching one.
3. The last holder of the newest state is neither released nor ended before it has been told to save,
   unless a majority has found that its state is wrong.
4. `unfinished` is None only if the last save was made, and replica 0 has run the code after the loop.

replica_entry.py has what it knows of each attempt, donors.py its choice of donors, and meetings.py the
meetings. resumable_roster.py adds how a new controller rebuilds all this.
"""

from dataclasses import dataclass, field

from otptorch.journal.causes import Cause, NoProgress
from otptorch.journal.events import (
    CheckpointRestored,
    CheckpointSaved,
    NumbersLogged,
    PaceChanged,
    SnapshotRestored,
)
from otptorch.training.protocol import membership, messages, takeover
from otptorch.training.protocol.donors import DonorChoice
from otptorch.training.protocol.drift import Drift, DriftRecord
from otptorch.training.protocol.meetings import Meetings
from otptorch.training.protocol.membership import (
    DismissAttempt,
    Membership,
    Note,
    Standing,
    TellRanks,
)
from otptorch.training.protocol.progress import Ending, Version
from otptorch.training.protocol.replica_entry import DueFailure, ReplicaEntry, ReplicaTask

# A save that has failed on this many replicas is the folder's fault, and not a host's.
_WRITERS_TRIED = 2


@dataclass
class LastSave:
    """The save of one version, before its holders go."""

    version: Version
    is_finished_state: bool
    is_made: bool = False
    failed_on: set[int] = field(default_factory=set)

    def next_writer(self, holders: list[ReplicaEntry]) -> ReplicaEntry | None:
        """The holder that should try, or None once the save has been made or is to be given up."""
        writers = [entry for entry in holders if entry.replica not in self.failed_on]
        if self.is_made or not writers or len(self.failed_on) >= _WRITERS_TRIED:
            return None
        aligned = [entry for entry in writers if entry.is_aligned]
        return (aligned or writers)[0]


class Roster(Membership[ReplicaEntry]):
    """Owns who holds which version, what has been saved, and how the job is to end.

    `has_rounds` is True under LocalSGD and DiLoCo, `has_epilogue` if the user has code after the loop, and
    `can_rescue` if the job has somewhere to save even without checkpoints.
    """

    def __init__(
        self, replicas: int, min_replicas: int, *, has_rounds: bool, has_epilogue: bool, can_rescue: bool
    ) -> None:
        super().__init__(replicas, min_replicas)
        # The newest step on the disk, and the newest that is not there only by a rescue.
        self.saved_step = self.checkpoint_step = 0
        self._has_rounds = has_rounds
        self._has_epilogue = has_epilogue
        # Whether replica 0 has yet to run the code after the loop, and must be restarted until it has.
        self._is_epilogue_owed = has_epilogue
        self._can_rescue = can_rescue
        self._save_every: int | None = None
        # Whether the replicas read sources that only they themselves can, as far as any has said.
        self.has_own_sources = False
        # The last version whose logged numbers have gone to the journal.
        self._logged: Version | None = None
        self._last_save: LastSave | None = None
        # The attempt that was to write the latest periodic checkpoint, and that checkpoint's step.
        self._writer: ReplicaEntry | None = None
        self._due_step = 0
        # Replicas that the tree will not start again.
        self._retired: set[int] = set()
        # Those of them whose own code has returned. The others were stopped, and a user may restart them.
        self._returned: set[int] = set()
        # The digest of the replicas that the Lighthouse has last proposed.
        self._proposal = b""
        # The last change of dealing between two syncs, under the version that it was made for.
        self._dealings: dict[Version | None, messages.Dealing] = {}
        # The number of the last heal.
        self._heals = 0
        # True from a founding until the next quorum. Heals in that time only spread the founder's state.
        self._is_state_initial = True
        # Under EveryStep: whether a donor can lend its state while it computes.
        self._can_lend = False
        self._drifts = DriftRecord()
        self._meetings = Meetings(self._on_their_way, self.is_last_holder)
        # So that a message costs no pass over a large job: who is admitted and not waiting, who wants or
        # has been told to go, and the newest version that anyone has reported.
        self._busy: set[int] = set()
        self._leaving: set[int] = set()
        self._newest: Version | None = None

    @property
    def is_complete(self) -> bool:
        if self.ending:
            return self.ending == "finished"
        return len(self._returned) == self.replicas and not self.is_stopping

    @property
    def is_ending(self) -> bool:
        return self.is_stopping or self.ending is not None

    @property
    def milestones(self) -> takeover.Milestones:
        has_ended = self.ending is not None
        return takeover.Milestones(
            self.replicas,
            self.is_stopping,
            self.ending,
            frozenset(self._retired),
            frozenset(self._returned),
            self._is_epilogue_owed,
            has_last_save_failed=has_ended and self._last_save is not None and not self._last_save.is_made,
            step=self.step * has_ended,
            saved_step=self.saved_step * has_ended,
            save_every=self._save_every,
        )

    def needs(self, replica: int) -> bool:
        if self.ending == "finished" and not self.is_stopping:
            return replica == 0 and self._is_epilogue_owed
        return replica < self.replicas and not self.is_ending

    def unfinished(self) -> str | None:
        has_failed = self._last_save is not None and not self._last_save.is_made and self.ending is not None
        must_save = self._save_every or (self._can_rescue and self.is_stopping and self.ending != "finished")
        if must_save and (has_failed or self.saved_step < self.step):
            return f"step {self.step} was not saved"
        if self.ending == "finished" and self._is_epilogue_owed:
            return "replica 0 did not finish the code after the training loop"
        return None

    # Events.

    def _handle(self, event: membership.RosterEvent) -> None:
        match event:
            case membership.AttemptStarted(replica):
                self.entries[replica] = ReplicaEntry(replica)
                self._retired.discard(replica)
                self._returned.discard(replica)
                if replica == 0 and not self.is_ending:
                    self._is_epilogue_owed = self._has_epilogue
            case membership.Heard(replica, rank, messages.CannotTrain(cause)):
                self._fail(self.entries[replica], rank, cause)
                self._advance()
            case membership.Heard(replica, _, message):
                self._hear(self.entries[replica], message)
            case membership.AttemptOver():
                self._attempt_ended(event)
            case membership.GatheringOver():
                self.is_gathering = False
                self._advance()
            case membership.StopAsked(replica):
                self._drain(replica)
            case membership.Resized(replicas):
                self._resize(replicas)
            case membership.ReplicaStalled():
                self._stalled(event)
            case membership.RescueOverdue(replica):
                self._rescue_ended(self.entries[replica])

    def _hear(self, entry: ReplicaEntry, message: object) -> None:
        """Act on a message from a replica. The first cases hold even for one that has been released."""
        match message:
            case messages.Saved(step, folder, seconds, is_rescue):
                self.saved_step = max(self.saved_step, step)
                if not is_rescue:
                    self.checkpoint_step = max(self.checkpoint_step, step)
                # Without checkpoints, the finished state is saved only for the epilogue, and then removed.
                if self._save_every or not (self._last_save and self._last_save.is_finished_state):
                    self._orders.append(Note(CheckpointSaved(step, folder, seconds), entry.replica))
            case messages.RescueEnded():
                self._rescue_ended(entry)
            case messages.Attend():
                self._orders += self._meetings.attend(entry.replica, message)
            case messages.PartDone(result):
                self._orders += self._meetings.part_done(entry.replica, result)
            case messages.AtSync(version):
                self._orders += self._meetings.excuse(entry.replica, version)
            case _ if entry.standing is Standing.RELEASED:
                pass  # It has been dismissed, and sent this before it was ended.
            case messages.Join():
                self._joined(entry, message)
            case messages.Ask():
                self._asked(entry, message)
            case messages.HasBulk() if isinstance(entry.task, messages.Heal):
                # In this order, the donor asks its next sync to wait before it hands over a current step.
                self._admit([entry])
                if entry.task.donor in self.entries:
                    self._tell(self.entries[entry.task.donor], messages.DonateRest(entry.task.number))
            case messages.Holds(version, synced_step):
                self._task_ended(entry, has_failed=False)
                self._holds(entry, version, synced_step)
                self._advance()
            case messages.Committed():
                self._hear_commit(entry, message)
            case messages.Proposed(digest):
                entry.is_proposing = False
                self._proposal = digest or self._proposal
                self._advance_if_all_wait()
            case CheckpointRestored(step=step):
                self.step = self.saved_step = self.checkpoint_step = self._due_step = step
                self._orders.append(Note(message, entry.replica))
            case SnapshotRestored(step=step):
                self.step = step
                self._due_step = min(step, self.saved_step)
                self._orders.append(Note(message, entry.replica))

    def _joined(self, entry: ReplicaEntry, join: messages.Join) -> None:
        entry.join = join
        entry.id = join.id
        entry.standing = Standing.JOINED
        self.has_own_sources |= join.has_own_source
        self._save_every = join.checkpoints.every if join.checkpoints else None

    def _on_their_way(self, turn: int) -> set[int]:
        """The replicas that may yet come to a meeting in that turn of the loop."""
        if turn == messages.AFTER_THE_LOOP:
            return {entry.replica for entry in self.entries.values() if entry.is_in_epilogue}
        return {entry.replica for entry in self._holders() if not (entry.question or entry.task)}

    def _asked(self, entry: ReplicaEntry, question: messages.Ask) -> None:
        """A replica waits for an answer. Its question also reports how its last task has gone."""
        # After a failure every survivor asks. Only the last of such ordinary questions can change anything.
        is_ordinary = entry.task is None and entry.standing is Standing.ADMITTED and not question.leaves
        if question.abandons:
            self._dissolve()
        self._orders += self._meetings.excuse(entry.replica)
        entry.question = question
        if question.leaves:
            self._leaving.add(entry.replica)
        self._busy.discard(entry.replica)
        self._task_ended(entry, has_failed=question.has_failed)
        if question.version is not None:
            is_ordinary &= question.version == self._newest
            self._holds(entry, question.version, question.synced_step)
        if question.drift:
            self._end_drifted(entry, question.drift)
        if is_ordinary:
            self._advance_if_all_wait()
        else:
            self._advance()

    def _end_drifted(self, reporter: ReplicaEntry, drift: Drift) -> None:
        """End the replicas whose state has been found to differ, without a rescue.

        Culprits that were picked on a guess are spared if none of the replicas that were to be kept is left.
        """
        members = {entry.replica for entry in self._holders() if entry.quorum == drift.quorum}
        culprits = members & drift.culprits.keys()
        is_news = self._drifts.note(drift)
        if drift.is_guess and not (is_news and members.intersection(drift.kept)):
            return
        if not is_news:
            culprits &= {reporter.replica}  # The first report may have been of another rank's finding.
        for replica in sorted(culprits):
            culprit = self.entries[replica]
            culprit.due_failure = DueFailure(drift.rank, self._drifts.cause(drift, replica))
            super()._fail(culprit, *culprit.due_failure)

    def _task_ended(self, entry: ReplicaEntry, *, has_failed: bool) -> None:
        """Take note of how a last save or a heal has gone. A joiner whose heals keep failing is ended."""
        task, entry.task = entry.task, None
        match task:
            case messages.SaveLast() if self._last_save and has_failed:
                self._last_save.failed_on.add(entry.replica)
            case messages.SaveLast() if self._last_save:
                self._last_save.is_made = True
            case messages.Heal() if not has_failed:
                entry.failed_heals.refill()
            case messages.Heal() if entry.standing is Standing.ADMITTED and not entry.failed_heals.spend():
                self._fail(entry, 0, NoProgress(f"its heals keep failing, last from replica-{task.donor}"))

    def _holds(self, entry: ReplicaEntry, version: Version, step: int) -> None:
        entry.version = version
        entry.step = step
        # The report of that commit may have been lost, with a host that died while no controller listened.
        self.step = max(self.step, step)
        self._newest = max(version, self._newest or version)

    def _hear_commit(self, entry: ReplicaEntry, commit: messages.Committed) -> None:
        """Every member reports each sync, so what concerns the whole job is taken from the first report."""
        # The first word of a new version may leave a waiting replica behind, and any may let a leaver go.
        is_news = commit.version != self._newest or bool(self._leaving - self._busy)
        self._holds(entry, commit.version, commit.step)
        self._committed(entry, commit.step)
        self._can_lend = commit.can_lend
        entry.drag = commit.drag
        self.steps_left = commit.steps_left
        if commit.slowness != entry.slowness:
            entry.slowness = commit.slowness
            self._orders.append(Note(PaceChanged(commit.step, commit.slowness), entry.replica))
        if commit.writer is not None and commit.step > self._due_step:
            self._due_step = commit.step
            writer = self.entries.get(commit.writer)
            # It may have died, and even been restarted, before anyone could tell us of this sync.
            self._writer = writer if writer and writer.quorum == commit.version.quorum else None
            self._replace_dead_writer()
        event = commit.event()
        if event:
            self._orders.append(Note(event, entry.replica))
        if self._logged is None or commit.version > self._logged:
            self._logged = commit.version
            if len(self.members) > 1:
                self._drifts.note_equal()
            self._orders += [Note(NumbersLogged(step, dict(each))) for step, each in commit.logged.items()]
        if is_news:
            self._advance()

    def _attempt_ended(self, event: membership.AttemptOver) -> None:
        """Forget an attempt, and hand on whatever it was doing: a heal, a checkpoint or a meeting."""
        was_holder = self.entries[event.replica] in self._holders()
        entry = self._remove(event.replica)
        self._busy.discard(entry.replica)
        self._leaving.discard(entry.replica)
        self._orders += self._meetings.attempt_over(entry.replica)
        self._newest = max((each.version for each in self.entries.values() if each.version), default=None)
        has_done_epilogue = entry.is_in_epilogue and event.has_returned
        if (event.is_final or has_done_epilogue) and entry.replica < self.replicas:
            self._retired.add(entry.replica)
            if self.has_own_sources and not self.is_ending:  # The others must not wait for its share.
                self._regroup()
            if event.has_returned and not entry.is_draining:
                self._returned.add(entry.replica)
            if entry.replica == 0 and (has_done_epilogue or not self.is_stopping):
                self._is_epilogue_owed = False
        for joiner in self._with(Standing.JOINED, Standing.ADMITTED):
            if isinstance(joiner.task, messages.Heal) and joiner.task.donor == entry.replica:
                self._tell(joiner, messages.CutHeal(joiner.task.number), rank=None)
                joiner.failed_heals.refill()
                self._admit([joiner])  # It may have got the only copy of the newest state just in time.
        if was_holder and not self.is_ending:
            self._keep_state_twice()
        if entry is self._writer:
            self._replace_dead_writer()
        self._advance()

    def _keep_state_twice(self) -> None:
        """A holder that is left alone saves, so that one more failure cannot lose the state."""
        holders = self._holders()
        if len(holders) == 1:
            self._rescue(holders[0])

    def _replace_dead_writer(self) -> None:
        """If the checkpoint that is due has lost its writer, ask the holders for another."""
        is_alive = self._writer is not None and self.entries.get(self._writer.replica) is self._writer
        if is_alive or self.saved_step >= self._due_step:
            return
        for holder in self._holders():
            self._tell(holder, messages.SaveSoon())

    def _drain(self, replica: int | None) -> None:
        """Tell that replica, or with None every one, to leave after its next sync."""
        self.is_stopping |= replica is None
        for entry in self.entries.values():
            if replica in (None, entry.replica) and entry.standing is not Standing.RELEASED:
                entry.is_draining = True
                self._leaving.add(entry.replica)
                self._tell(entry, messages.Drain(whole_job=replica is None))
        self._advance()

    def _resize(self, replicas: int) -> None:
        self.replicas = replicas
        self._retired &= set(range(replicas))
        self._returned &= self._retired
        for replica in [each for each in self.entries if each >= replicas]:
            self._drain(replica)
        self._advance()

    # Ending a replica, which never comes before a try at saving what it alone holds.

    def _stalled(self, event: membership.ReplicaStalled) -> None:
        """A last holder that stands still is told to save, even before it is known to be hung."""
        entry = self.entries[event.replica]
        is_saving = any(isinstance(each.task, messages.SaveLast) for each in self.entries.values())
        if self.is_last_holder(entry.replica, event.doubted) and (event.cause or not is_saving):
            self._rescue(entry)
        if event.cause:
            self._fail(entry, event.rank, event.cause)

    def _fail(self, entry: ReplicaEntry, rank: int, cause: Cause) -> None:
        """End an attempt for that cause: at once, or if it is saving the state, when its rescue is over."""
        if entry.due_failure:
            return
        if self.is_last_holder(entry.replica):
            self._rescue(entry)
        entry.due_failure = DueFailure(rank, cause)
        if not entry.is_rescuing:
            super()._fail(entry, rank, cause)

    def _holders(self) -> list[ReplicaEntry]:
        return [entry for entry in super()._holders() if not entry.due_failure]

    def _rescue(self, entry: ReplicaEntry) -> None:
        if not entry.is_rescuing:
            entry.is_rescuing = True
            self._tell(entry, messages.Rescue(), rank=None)

    def _rescue_ended(self, entry: ReplicaEntry) -> None:
        was_rescuing, entry.is_rescuing = entry.is_rescuing, False
        if was_rescuing and entry.due_failure:
            super()._fail(entry, *entry.due_failure)

    # Answering those who wait.

    def _advance_if_all_wait(self) -> None:
        if not self._busy:
            self._advance()

    def _advance(self) -> None:
        """Answer whoever can be answered now. It is safe to call at any time, but passes over all entries."""
        self._dismiss_the_useless()
        if self.ending:
            self._run_epilogue_again()
            return
        if self.is_gathering:
            waiting = [entry for entry in self.entries.values() if entry.question]
            if len(waiting) + len(self._retired) < self.replicas:
                return
            self.is_gathering = False
        self._release_covered_leavers()
        if self._has_rounds or (self._can_lend and not self._is_dissolved):
            self._heal_beside_training()
        self._admit([entry for entry in self._with(Standing.JOINED) if entry.question])
        admitted = sorted(self._with(Standing.ADMITTED), key=lambda entry: entry.replica)
        is_settled = all(entry.question or isinstance(entry.task, messages.Heal) for entry in admitted)
        # A replica that is about to be ended takes no part in anything, and its end will bring us here again.
        if admitted and is_settled and not any(entry.due_failure for entry in admitted):
            self._decide(admitted)

    def _dismiss_the_useless(self) -> None:
        """End each attempt that is not wanted and holds no state, so that no stop waits for its set-up."""
        for entry in self.entries.values():
            is_unwanted = entry.will_leave or not self.needs(entry.replica)
            # One that is fetching may turn out to have the only copy, if its donor is gone.
            is_empty = entry.version is None and not (entry.task and entry.standing is Standing.ADMITTED)
            if is_unwanted and is_empty and entry.standing is not Standing.RELEASED:
                self._let_go(entry)
                self._orders.append(DismissAttempt(entry.replica))

    def _let_go(self, entry: ReplicaEntry) -> None:
        """Release an attempt from the job. The caller tells it so, or has it ended."""
        entry.question = None
        self._busy.discard(entry.replica)
        self._release(entry)
        if not self.ending:
            self._vouch()

    def _reply(self, entry: ReplicaEntry, task: ReplicaTask) -> None:
        """Answer a replica's question with a task, whose outcome its next question will report."""
        entry.question = None
        entry.task = task
        if entry.standing is Standing.ADMITTED:
            self._busy.add(entry.replica)
        self._tell(entry, task)

    def _admit(self, entries: list[ReplicaEntry]) -> None:
        """From now on no quorum forms without these replicas, and the present one is asked to make room."""
        newcomers = [entry for entry in entries if entry.standing is Standing.JOINED]
        for entry in newcomers:
            entry.standing = Standing.ADMITTED
            if not entry.question:
                self._busy.add(entry.replica)
        if newcomers:
            self._vouch()
            self._regroup()

    def _regroup(self) -> None:
        """Ask the members to come back to the roster after their next sync, so that no work is lost."""
        if not self._is_dissolved:
            self._orders.append(TellRanks(sorted(self.members), messages.Regroup(self._quorum)))

    def _release_covered_leavers(self) -> None:
        """A replica that leaves may go as soon as one that stays is known to hold all that it does."""
        leavers = [entry for entry in self._holders() if self._is_leaving(entry)]
        if not leavers:
            return
        staying = [each.version for each in self._holders() if each.version and not each.will_leave]
        for entry in leavers:
            if staying and entry.version and entry.version <= max(staying):
                self._tell(entry, messages.Release(done=False))
                self._let_go(entry)

    def _is_leaving(self, entry: ReplicaEntry) -> bool:
        """Whether it waits to be let go. A draining one syncs first, unless there are too few for a sync."""
        if entry.question is None or entry.question.ending:
            return False
        return entry.question.leaves or (entry.is_draining and self._is_short())

    def _is_short(self) -> bool:
        return len(self._with(Standing.ADMITTED)) < self._fewest()

    def _fewest(self) -> int:
        """How many a quorum needs now: `min_replicas`, or more if a loop awaits a replica that is away."""
        admitted = self._with(Standing.ADMITTED)
        awaits = max((entry.question.awaits for entry in admitted if entry.question), default=0)
        away = set(range(min(awaits, self.replicas))) - {entry.replica for entry in admitted} - self._returned
        return max(self._min_replicas, len(admitted) + len(away))

    def _heal_beside_training(self) -> None:
        """A donor that trains serves a joiner meanwhile, and nobody waits for that. See heals.py.

        Under LocalSGD and DiLoCo, the next sync cuts off a first try. The second try begins with a round,
        and its sync waits for it. Under EveryStep, only a first try is made beside training.
        """
        joiners = [each for each in self.entries.values() if each.question and each.version != self._newest]
        if not self._has_rounds:
            joiners = [each for each in joiners if each.standing is Standing.JOINED]
        if not joiners:
            return
        donors = [each for each in self._holders() if each.version == self._newest]
        donors = [each for each in donors if not each.question and not each.task and not each.is_draining]
        choice = DonorChoice(self.entries.values(), self.replicas)
        for joiner in joiners:
            if joiner.due_failure:
                continue
            donor = choice.among_training(joiner, donors)
            if donor is None:
                return
            if joiner.last_donor is not None or self._is_short() or not self._has_rounds:
                self._admit([joiner])
            self._heal(joiner, donor)

    def _spread(self, joiners: list[ReplicaEntry], holders: list[ReplicaEntry]) -> None:
        """Heal as many joiners as the waiting holders can serve. The others wait for the next free one."""
        donors = [entry for entry in holders if entry.is_aligned] or holders
        choice = DonorChoice(self._with(Standing.ADMITTED), self.replicas)
        for joiner in joiners:
            donor = choice.among_waiting(joiner, donors)
            if donor is None:
                return
            self._heal(joiner, donor)

    def _heal(self, joiner: ReplicaEntry, donor: ReplicaEntry) -> None:
        """Order one heal, from both of its sides."""
        joiner.last_donor = donor.replica
        self._heals += 1
        self._tell(donor, messages.Donate(self._heals))
        is_routine = self._is_state_initial or bool(joiner.question and joiner.question.has_idled)
        self._reply(joiner, messages.Heal(self._heals, donor.replica, donor.join.addresses, is_routine))

    def _decide(self, admitted: list[ReplicaEntry]) -> None:
        """Go through the table at the top of this module. All admitted replicas wait or are healing."""
        waiting = [entry for entry in admitted if entry.question]
        is_healing = len(waiting) < len(admitted)
        newest = max((entry.version for entry in waiting if entry.version), default=None)
        if newest is None:
            if not is_healing:
                self._found(waiting)
            return
        holders = [entry for entry in waiting if entry.version == newest]
        behind = [entry for entry in waiting if entry.version != newest]
        ending = self._ending_of(holders[0])
        is_going = ending == "stopped" or all(self._is_leaving(entry) for entry in holders)
        if is_going and (is_healing or not self._save_last(holders, newest, checkpoint=True)):
            return
        if ending == "stopped":
            self._end("stopped", waiting)
        elif behind or is_healing:
            self._spread(behind, holders)
        elif ending == "finished":
            self._finish(holders, newest)
        elif any(self._is_leaving(entry) for entry in holders):
            self._release_leavers(holders)
        elif self._is_short():
            self._note_too_few(holders, self._fewest())
        else:
            self._train(holders)

    def _ending_of(self, holder: ReplicaEntry) -> Ending | None:
        """How the job ends, if it does: as that holder's last sync has agreed, or since none can follow."""
        assert holder.question is not None
        can_never_sync = self.is_stopping or self.replicas - len(self._returned) < self._min_replicas
        if holder.question.ending is None and can_never_sync and self._is_short():
            return "stopped"
        return holder.question.ending

    def _release_leavers(self, holders: list[ReplicaEntry]) -> None:
        """Let the leaving holders go. One has tried to save, or a replica that stays has the same state."""
        for entry in [each for each in holders if self._is_leaving(each)]:
            self._tell(entry, messages.Release(done=False))
            self._let_go(entry)
        self._advance()

    def _found(self, waiting: list[ReplicaEntry]) -> None:
        """Nobody holds a state, so one replica loads or makes it. The others will heal from that one."""
        if any(entry.step is not None for entry in self._with(Standing.RELEASED)):
            return  # A replica that has been let go may still be writing a checkpoint in the background.
        whole = [entry for entry in waiting if entry.question and not entry.question.is_damaged]
        if whole:
            self._is_state_initial = True
            self._meetings.forget_after(None)
            self._reply(whole[0], messages.Found(Version(self._next_number(), 0), self.step, self.ending))
            return
        for entry in waiting:
            self._fail(entry, 0, membership.NO_DONOR_LEFT)

    def _train(self, holders: list[ReplicaEntry]) -> None:
        """Make these holders a quorum, or first have them ask the Lighthouse to propose one."""
        # A drain must not wait for a Lighthouse, which may be the very reason that the job gave up.
        # Nor do survivors, whom it would keep until the dead replica's heartbeat had timed out.
        are_survivors = all(entry.quorum == self._quorum for entry in holders)
        is_proposed = are_survivors or self._proposal == messages.digest_of(entry.id for entry in holders)
        if not (self.is_stopping or is_proposed):
            for entry in holders:
                if not entry.is_proposing:
                    entry.is_proposing = True
                    self._tell(entry, messages.Propose())
            return
        self._form_quorum(holders)
        self._is_state_initial = False
        replicas = tuple(entry.replica for entry in holders)
        questions = [entry.question for entry in holders if entry.question]
        absent = tuple(sorted(set(range(self.replicas)) - self.members - self._retired))
        version = holders[0].version
        self._meetings.forget_after(version)
        # While nobody has drawn any data, newcomers can have their share at once. Later quorums of this
        # version are told again, since a joiner may have copied the state just before the change.
        if not any(question.has_drawn for question in questions):
            self._dealings = {version: messages.Dealing(replicas, absent)}
        train = messages.Train(
            self._quorum,
            replicas,
            holders[0].join.store,
            absent,
            self._dealings.get(version),
            computed=frozenset(number for question in questions for number in question.computed),
        )
        for entry in holders:
            entry.question = None
            entry.last_donor = None
        self._busy.update(replicas)
        self._orders.append(TellRanks(replicas, train))

    # The end.

    def _save_last(self, holders: list[ReplicaEntry], version: Version, *, checkpoint: bool) -> bool:
        """Have one holder save this version. Returns True once that is done, or has been given up."""
        if self._ending_of(holders[0]):
            # The job ends with this state, even if a replica that has since died had committed a later step.
            self.step = holders[0].step or 0
        if self._last_save is None or self._last_save.version != version:
            self._last_save = LastSave(version, self._ending_of(holders[0]) == "finished")
        writer = self._last_save.next_writer(holders)
        if writer is None:
            return True
        self._reply(writer, messages.SaveLast(checkpoint))
        return False

    def _finish(self, holders: list[ReplicaEntry], version: Version) -> None:
        """Training is complete, and all hold the final state. Save it, and then release them."""
        # Even a job without checkpoints saves here, in case replica 0 has to run its epilogue again.
        checkpoint = self._save_every is not None or self._is_epilogue_owed
        if not self._save_last(holders, version, checkpoint=checkpoint):
            return
        assert self._last_save is not None
        is_replica_0_away = self._is_epilogue_owed and holders[0].replica != 0 and not self.is_stopping
        if is_replica_0_away and not self._last_save.is_made and not self._save_every:
            return  # With nothing on disk, it can get the final state only from a peer.
        self._end("finished", holders)

    def _end(self, ending: Ending, entries: list[ReplicaEntry]) -> None:
        """Release these replicas for good. If training has finished, they run the code after the loop."""
        self.ending = ending
        for entry in entries:
            entry.is_in_epilogue = ending == "finished"
            self._tell(entry, messages.Release(done=entry.is_in_epilogue))
            self._let_go(entry)
        self._advance()

    def _run_epilogue_again(self) -> None:
        """All others have gone. Replica 0 may still come, for the final state and the code after the loop."""
        for entry in self._with(Standing.JOINED, Standing.ADMITTED):
            if entry.question is None:
                continue
            if entry.question.ending and self.ending:
                self._end(self.ending, [entry])
            elif not self.needs(entry.replica):
                self._let_go(entry)
                self._orders.append(DismissAttempt(entry.replica))
            else:
                self._reply(entry, messages.Found(Version(self._next_number(), 0), self.step, self.ending))
