"""How the roster of a job of `Replica`s is rebuilt when a new controller takes over.

takeover.py describes what it is rebuilt from, and states the invariants. The roster first *recalls*: it
replays each replica's transcript to learn where that replica stands, and gives no orders. Then it finishes
whatever the last controller had done only in part. From there on it is an ordinary roster.
"""

from otptorch.journal.events import CheckpointRestored
from otptorch.training.protocol import membership, messages, takeover
from otptorch.training.protocol.membership import Standing
from otptorch.training.protocol.progress import Version
from otptorch.training.protocol.replica_entry import ReplicaEntry
from otptorch.training.protocol.roster import LastSave, Roster


class ResumableRoster(Roster):
    """A `Roster` that also handles `TookOver`."""

    def _handle(self, event: membership.RosterEvent) -> None:
        if isinstance(event, takeover.TookOver):
            self._take_over(event)
        else:
            super()._handle(event)

    def _take_over(self, event: takeover.TookOver) -> None:
        self._recall_milestones(event)
        # Rank 0 speaks for its replica, so its transcript has all the questions and answers.
        for replica, transcripts in event.transcripts.items():
            self._recall(self.entries[replica], transcripts[0])
        entries = list(self.entries.values())
        self._busy = {entry.replica for entry in self._with(Standing.ADMITTED) if not entry.question}
        self._leaving = {entry.replica for entry in entries if entry.will_leave}
        # The numbers that were logged up to here reach the journal by another way, and must not come twice.
        self._logged = self._newest
        last_heal = max((each.number for each in event.said(messages.Donate)), default=0)
        self._heals = event.last_number(last_heal)
        self.is_gathering = not (self.step or self._with(Standing.ADMITTED))
        self._recall_last_quorum(event)
        self._recall_writer(event)

        for replica, transcripts in event.transcripts.items():
            self._finish_orders(self.entries[replica], transcripts)
        of_first_ranks = {replica: ranks[0] for replica, ranks in event.transcripts.items()}
        self._orders += self._meetings.take_over(of_first_ranks)
        for entry in entries:
            if entry.question:
                self._orders += self._meetings.excuse(entry.replica)
            if entry.replica >= self.replicas:
                self._drain(entry.replica)
        if self.is_stopping:
            self._drain(None)
        self._advance()

    def _recall_milestones(self, event: takeover.TookOver) -> None:
        """Take up what outlasts the ranks. A job that has recorded no milestone is as it began."""
        milestones = event.milestones or self.milestones
        self.replicas = milestones.replicas
        self.is_stopping = milestones.is_stopping
        self.ending = milestones.ending
        self._retired = set(milestones.retired)
        self._returned = set(milestones.returned)
        self._is_epilogue_owed = milestones.is_epilogue_owed
        self._save_every = milestones.save_every
        self.step = milestones.step if self.ending else event.step
        self.saved_step = max(event.saved_step, milestones.saved_step)
        if self.ending:
            is_made = not milestones.has_last_save_failed
            self._last_save = LastSave(Version(0, 0), self.ending == "finished", is_made)

    def _recall(self, entry: ReplicaEntry, transcript: takeover.RankTranscript) -> None:
        """Bring the entry to where these messages have left it, and give no orders."""
        for message in transcript:
            match message:
                case messages.Join():
                    self._joined(entry, message)
                case messages.Ask(version, synced_step) | messages.Holds(version, synced_step):
                    entry.question = message if isinstance(message, messages.Ask) else None
                    entry.task = None
                    if version is not None:
                        self._holds(entry, version, synced_step)
                case messages.Committed(version, step):
                    self._holds(entry, version, step)
                    self._committed(entry, step)
                    self._can_lend = message.can_lend
                    entry.slowness = message.slowness
                case messages.Train(quorum):
                    entry.question = entry.task = None
                    entry.quorum = quorum
                case messages.Heal() | messages.Found() | messages.SaveLast():
                    entry.question = None
                    entry.task = message
                case messages.Release(done):
                    entry.question = entry.task = None
                    entry.is_in_epilogue = done
                    entry.standing = Standing.RELEASED
                case messages.Drain():
                    entry.is_draining = True
                case messages.Saved(step=step) | CheckpointRestored(step=step):
                    self.saved_step = max(self.saved_step, step)
                    if not (isinstance(message, messages.Saved) and message.is_rescue):
                        self.checkpoint_step = max(self.checkpoint_step, step)
        if entry.standing is Standing.JOINED and (entry.version or entry.task):
            entry.standing = Standing.ADMITTED
        if isinstance(entry.task, messages.SaveLast) and entry.version and not self.ending:
            question = takeover.last(transcript, messages.Ask)
            self._last_save = LastSave(entry.version, bool(question and question.ending == "finished"))

    def _recall_last_quorum(self, event: takeover.TookOver) -> None:
        """Keep the last quorum if all of its members are known to train in it, and otherwise dissolve it."""
        none = messages.Train(0, (), "")
        train = max(event.said(messages.Train), key=lambda each: each.quorum, default=none)
        self._is_state_initial = train is none
        members = [self.entries.get(replica) for replica in train.replicas]
        is_whole = all(
            each and each.quorum == train.quorum and each.replica in self._busy and not each.task
            for each in members
        )
        self._recall_quorum(event, train.quorum, train.replicas, is_whole=is_whole)
        if self._newest:
            self._last_number = max(self._last_number, self._newest.quorum)
        for member in filter(None, members):
            # Until a sync of this quorum has committed, its members hold the version that it was dealt for.
            version = member.version
            if train.dealing and member.quorum == train.quorum and version and version.quorum < train.quorum:
                self._dealings = {version: train.dealing}
        if len(self._with(Standing.ADMITTED)) > len(self.members):
            self._regroup()
        if not (all(members) or self.is_ending):
            self._keep_state_twice()

    def _recall_writer(self, event: takeover.TookOver) -> None:
        """Have the latest periodic checkpoint made again, if its writer has died meanwhile."""
        commits = (each for each in event.said(messages.Committed) if each.writer is not None)
        due = max(commits, key=lambda each: each.version, default=None)
        if due and due.writer is not None:
            self._due_step = due.step
            writer = self.entries.get(due.writer)
            self._writer = writer if writer and writer.commits else None
            self._replace_dead_writer()

    def _finish_orders(self, entry: ReplicaEntry, transcripts: takeover.Transcripts) -> None:
        """Deal with what the last controller may have done only in part, or not heard."""
        if isinstance(entry.task, messages.Heal):  # Its donor may not have been told, so it begins again.
            self._tell(entry, messages.CutHeal(entry.task.number), rank=None)
        if entry.question and entry.question.drift:
            self._end_drifted(entry, entry.question.drift)
        for rank in takeover.missing_rescues(transcripts):
            self._tell(entry, messages.Rescue(), rank=rank)
        for rank, transcript in enumerate(transcripts):
            refusal = takeover.last(transcript, messages.CannotTrain)
            if refusal:
                self._fail(entry, rank, refusal.cause)
