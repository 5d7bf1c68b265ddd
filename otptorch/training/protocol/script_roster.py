"""The roster of an unchanged script. TorchFT's Manager heals it, and it saves and restores by itself.

Each rank shows every new proposal of the Lighthouse to the roster, which ratifies it if it is exactly the
admitted replicas. A script without TorchFT never joins, and its roster only knows whether it runs.
"""

from dataclasses import dataclass, field

from otptorch.journal.causes import LostState
from otptorch.journal.events import CheckpointRestored, StepCommitted
from otptorch.training.protocol import membership, messages, takeover
from otptorch.training.protocol.membership import DismissAttempt, Membership, Note, RosterEntry, Standing

# The most refused proposals to remember. Without a limit they would pile up for as long as no quorum forms.
_REFUSALS_KEPT = 256


@dataclass(eq=False)
class ScriptEntry(RosterEntry):
    """An attempt of a script. `joined_ranks` are those that have made its present Manager."""

    joined_ranks: set[int] = field(default_factory=set)
    # Its script has made a second Manager, and has not committed with it yet.
    is_renewed: bool = False


class ScriptRoster(Membership[ScriptEntry]):
    """`ranks` is the size of one replica. Every rank talks to the roster, since each has a Manager."""

    def __init__(self, replicas: int, min_replicas: int, ranks: int) -> None:
        super().__init__(replicas, min_replicas)
        self._ranks = ranks
        self._round = 0
        # The round at which a replica last returned, unless the others have trained on since.
        self._complete_at: int | None = None
        # All who ask about one proposal must get one answer.
        self._verdicts: dict[messages.Ratify, messages.Verdict] = {}
        # Proposals that have no answer until somebody comes or goes, with the ranks that showed them.
        self._held: list[tuple[ScriptEntry, int, messages.Ratify]] = []

    @property
    def is_complete(self) -> bool:
        return self._complete_at is not None

    @property
    def milestones(self) -> takeover.Milestones:
        return takeover.Milestones(self.replicas, self.is_stopping, complete_at=self._complete_at)

    def needs(self, replica: int) -> bool:
        return not self.is_ending

    def _handle(self, event: membership.RosterEvent) -> None:
        match event:
            case membership.AttemptStarted(replica):
                self.entries[replica] = ScriptEntry(replica)
            case membership.Heard(replica, rank, message):
                self._hear(self.entries[replica], rank, message)
            case membership.AttemptOver(replica, has_returned=has_returned):
                if has_returned:
                    self._complete_at = self._round
                self._remove(replica)
                self._reconsider()
            case membership.GatheringOver():
                self._admit()
            case membership.StopAsked(None):
                self.is_stopping = True
                self._reconsider()
            case membership.ReplicaStalled(replica, rank=rank, cause=cause) if cause:
                self._fail(self.entries[replica], rank, cause)
            case takeover.TookOver():
                self._take_over(event)

    def _take_over(self, event: takeover.TookOver) -> None:
        """Rebuild the roster from the ranks' transcripts. See takeover.py."""
        if event.milestones:
            self.is_stopping = event.milestones.is_stopping
            self._complete_at = event.milestones.complete_at
        self.step, self._round = event.step, event.round
        for replica, transcripts in event.transcripts.items():
            self._recall(self.entries[replica], transcripts)
        verdict = max(
            event.said(messages.Verdict), key=lambda each: each.quorum or 0, default=messages.Verdict()
        )
        members = [self.entries.get(replica) for replica in verdict.replicas]
        is_whole = all(each and each.quorum == verdict.quorum for each in members)
        self._recall_quorum(event, verdict.quorum or 0, verdict.replicas, is_whole=is_whole)

        ranks = [
            (self.entries[replica], rank, transcript)
            for replica, transcripts in event.transcripts.items()
            for rank, transcript in enumerate(transcripts)
        ]
        # Those who have yet to show the last proposal must get the same answer.
        for _, _, transcript in ranks:
            talk = [each for each in transcript if isinstance(each, messages.Ratify | messages.Verdict)]
            match talk:
                case [*_, messages.Ratify() as proposal, answer] if verdict.quorum and answer == verdict:
                    self._verdicts[proposal] = verdict
        for entry, rank, transcript in ranks:
            self._answer_again(entry, rank, transcript)
        if self.step or self._with(Standing.ADMITTED) or len(self._with(Standing.JOINED)) == self.replicas:
            self._admit()

    def _recall(self, entry: ScriptEntry, transcripts: takeover.Transcripts) -> None:
        """Bring an entry to where its ranks' transcripts leave it. Only their latest Managers count."""
        joinings = [takeover.last(transcript, messages.Joining) for transcript in transcripts]
        joining = joinings[0] or next(filter(None, joinings), None)
        if joining is None:
            return
        entry.id = joining.id
        entry.joined_ranks = {rank for rank, each in enumerate(joinings) if each and each.id == entry.id}
        self._min_replicas = max(self._min_replicas, min(joining.min_replicas, self.replicas))
        if len(entry.joined_ranks) == self._ranks:
            entry.standing = Standing.JOINED
        for rank in sorted(entry.joined_ranks):
            transcript = transcripts[rank]
            for message in transcript[transcript.index(joinings[rank]) :]:
                match message:
                    case messages.Admitted() if entry.standing is Standing.JOINED:
                        entry.standing = Standing.ADMITTED
                    case messages.Verdict(int(quorum)):
                        entry.quorum = max(entry.quorum or 0, quorum)
                    case messages.Left():
                        entry.standing = Standing.RELEASED
                    case StepCommitted(step=step, round=round):
                        self._committed(entry, step)
                        self._round = max(self._round, round)
        entry.is_renewed = not entry.commits and takeover.last(transcripts[0], StepCommitted) is not None

    def _answer_again(self, entry: ScriptEntry, rank: int, transcript: takeover.RankTranscript) -> None:
        """Answer what that rank has asked an earlier controller in vain."""
        is_waiting = takeover.unanswered(transcript, messages.Joining, messages.Admitted)
        if is_waiting and entry.standing is Standing.ADMITTED:
            self._tell(entry, messages.Admitted(), rank=rank)
        proposal = takeover.unanswered(transcript, messages.Ratify, messages.Verdict)
        if proposal:
            self._ratify(entry, rank, proposal)

    def _hear(self, entry: ScriptEntry, rank: int, message: object) -> None:
        match message:
            case messages.Joining():
                self._join(entry, rank, message)
            case messages.Ratify():
                self._ratify(entry, rank, message)
            case messages.Left():
                self._leave(entry)
            case StepCommitted(step=step, round=round):
                self._committed(entry, step)
                self._round = max(self._round, round)
                entry.is_renewed = False
                if self._complete_at is not None and round > self._complete_at + 1:
                    self._complete_at = None  # That replica left early, and the job still needs its restarts.
                self._orders.append(Note(message, entry.replica))

    def _join(self, entry: ScriptEntry, rank: int, message: messages.Joining) -> None:
        """A rank has made a Manager. Its replica has joined once all of its ranks have."""
        if entry.id and entry.id != message.id:
            self._leave(entry)
            entry.standing = Standing.SETTING_UP
            entry.joined_ranks = set()
            entry.is_renewed = True
        entry.id = message.id
        entry.joined_ranks.add(rank)
        self._min_replicas = max(self._min_replicas, min(message.min_replicas, self.replicas))
        if len(entry.joined_ranks) == self._ranks:
            entry.standing = Standing.JOINED
            if not self.is_gathering or len(self._with(Standing.JOINED)) == self.replicas:
                self._admit()

    def _admit(self) -> None:
        """Admit those that are ready, and from now on each as it becomes so."""
        self.is_gathering = False
        newcomers = self._with(Standing.JOINED)
        for entry in newcomers:
            entry.standing = Standing.ADMITTED
        self._vouch()
        self._reconsider()
        for entry in newcomers:
            self._tell(entry, messages.Admitted(), rank=None)

    def _leave(self, entry: ScriptEntry) -> None:
        self._release(entry)
        self._vouch()
        self._reconsider()

    def _reconsider(self) -> None:
        """Somebody has come or gone, so the proposals that were held may have an answer now."""
        if self.is_ending and self._quorum:
            for entry in self.entries.values():
                if entry.replica not in self.members and entry.standing is not Standing.RELEASED:
                    self._orders.append(DismissAttempt(entry.replica))
        held, self._held = self._held, []
        for entry, rank, proposal in held:
            if self.entries.get(entry.replica) is entry:
                self._ratify(entry, rank, proposal)

    def _ratify(self, entry: ScriptEntry, rank: int, proposal: messages.Ratify) -> None:
        """Tell a rank the verdict on a proposal, or hold the question until there is one."""
        if proposal not in self._verdicts:
            verdict = self._judge(proposal)
            if verdict is None:
                self._held.append((entry, rank, proposal))
                return
            if verdict.quorum:  # Everyone is past the earlier proposals, or this one would not hold them all.
                self._verdicts.clear()
            elif len(self._verdicts) > _REFUSALS_KEPT:
                refused = (old for old, answer in self._verdicts.items() if not answer.quorum)
                del self._verdicts[next(refused)]
            self._verdicts[proposal] = verdict
        self._tell(entry, self._verdicts[proposal], rank=rank)

    def _judge(self, proposal: messages.Ratify) -> messages.Verdict | None:
        """The verdict on a new proposal, or None if there is none until somebody comes or goes."""
        entries = sorted(self._with(Standing.ADMITTED), key=lambda entry: entry.id)  # As the Lighthouse does.
        if proposal.digest != messages.digest_of(entry.id for entry in entries):
            return messages.Verdict()
        if proposal.max_step == 0 and all(entry.is_renewed for entry in self.entries.values()):
            self.step = self._round = 0  # A new phase, such as fine-tuning, counts from 0.
        too_few = len(entries) < self._min_replicas and not self.is_stopping
        is_half_healed = proposal.max_step < 0
        is_stateless = is_half_healed or (proposal.max_step == 0 and self.step > 0)
        if self.is_ending and (too_few or is_stateless):
            self._orders += [DismissAttempt(entry.replica) for entry in entries]
        elif is_stateless and any(entry.commits for entry in self._with(Standing.RELEASED)):
            pass  # That replica is saving or finishing, and how it ends decides what is lost.
        elif is_half_healed:  # A new attempt may find a checkpoint.
            for entry in entries:
                self._fail(entry, 0, membership.NO_DONOR_LEFT)
        elif too_few:
            self._note_too_few(entries)
        elif is_stateless:
            self._fail(entries[0], 0, LostState(self.step))
        else:
            self._notice_rollback(proposal.max_step)
            self._form_quorum(entries)
            return messages.Verdict(self._quorum, tuple(entry.replica for entry in entries))
        return None

    def _notice_rollback(self, round: int) -> None:
        """A script restores its own checkpoints, so it falls to us to say what it has lost."""
        if round < self._round and not self.members:
            step = round * self.step // self._round
            self._orders.append(Note(CheckpointRestored(step, self.step - step)))
            self.step, self._round = step, round
