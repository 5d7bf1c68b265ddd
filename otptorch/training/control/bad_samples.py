"""The shell round the list of suspects: it tells the replicas, and journals what is condemned."""

from otptorch.journal import events
from otptorch.journal.causes import Cause
from otptorch.runtime.member import tell_all
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.roster import LiveRoster
from otptorch.training.protocol import messages
from otptorch.training.protocol.dealing import PieceName
from otptorch.training.protocol.suspects import Blame, SuspectList, began_in_worker


class SampleInquiry:
    """Finds the samples that kill whoever trains on them. The rules are in protocol/suspects.py."""

    def __init__(self, roster: LiveRoster, steps_per_round: int, *, skips: bool) -> None:
        self._steps_per_round = steps_per_round
        self._roster = roster
        self._suspects = SuspectList(skips=skips)

    def died(self, attempt: ReplicaAttempt, work: messages.Computing | None, cause: Cause) -> Blame:
        """Count a death against the `work` that its rank was computing, and return what that shows.

        Call it before the roster hears of the death, so that whoever is dealt this work next is warned first.
        """
        before = self._suspects.notice
        blame = Blame.NONE
        # A DataLoader's worker may have died of samples that it read ahead, and not of those in `work`. So
        # for a while nobody reads ahead, and the next death names the right ones.
        if began_in_worker(cause):
            self._suspects.stop_reading_ahead(self._roster.machine.step + self._steps_per_round)
        if work:
            blame = self._suspects.died(attempt.replica, work, cause, self._roster.machine.replicas)
        if work and blame is Blame.CONDEMNED:
            attempt.record(
                events.BadSamples(work.step, [*work.samples], work.where, cause, self._suspects.skips)
            )
        if self._suspects.notice != before:
            self._tell_all()
        return blame

    def trained(self) -> None:
        """Some replica has committed a step."""
        self._suspects.trained()

    def survived(self, name: PieceName) -> None:
        """All ranks of a replica have got through that suspect, which clears it."""
        if self._suspects.clear(name):
            self._tell_all()

    def tell(self, attempt: ReplicaAttempt) -> None:
        """Tell a replica that joins of the suspects so far."""
        notice = self._suspects.notice
        if notice.names or notice.reads_ahead_from:
            attempt.group.members[0].tell(notice)

    def _tell_all(self) -> None:
        """Send the suspects to each replica's rank 0."""
        leaders = [each for attempt in self._roster.attempts.values() for each in attempt.group.members[:1]]
        tell_all(leaders, self._suspects.notice)
