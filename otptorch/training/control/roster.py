"""Who is in the job. The Lighthouse proposes each quorum, and the roster ratifies it.

A quorum goes ahead only if it is exactly the replicas that have joined and that the tree holds to be
alive. A late heartbeat can therefore cost a retry, but never a replica, and never splits the job in two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from otptorch.journal.causes import LostState, NoProgress
from otptorch.journal.events import CheckpointRestored, Event, QuorumChanged, QuorumWaiting, SyncFailed
from otptorch.runtime.group import Group
from otptorch.runtime.member import Member, announce, tell_all
from otptorch.training.control.lighthouse import Beacon
from otptorch.training.protocol import messages

# A replica fails once it has broken 5 syncs in a row by its own error, or been first to notice 20.
_BLAME_LIMIT, _OWN_BLAME = 20, 4
_REFUSALS_KEPT = 256


@dataclass(eq=False)
class Seat:
    """One attempt of one replica."""

    replica: int
    group: Group
    id: str = ""
    epoch: int | None = None  # The last that it was in.
    joining: set[Member] = field(default_factory=set)
    has_left: bool = False
    is_done: bool = False
    is_dismissed: bool = False
    doomed_at: float | None = None  # When it was dealt a fatal fault, which may not have taken effect yet.
    is_renewed: bool = False  # Its script has made a second Manager, and has not committed with it yet.
    commits: int = 0
    blame: int = 0

    @property
    def is_doomed(self) -> bool:
        return self.doomed_at is not None

    @property
    def is_ready(self) -> bool:
        return bool(self.joining) and len(self.joining) == len(self.group.members) and not self.has_left

    def tell(self, message: object) -> None:
        tell_all(self.group.members, message)

    def dismiss(self) -> None:
        self.is_dismissed = True
        self.group.finish()


class Roster:
    def __init__(self, replicas: int, min_replicas: int, emit: Callable[[Event], None], *, scripted: bool):
        self.beacon = Beacon(replicas, on_death=self.dissolve)
        self.seats: dict[int, Seat] = {}
        # Those of the last ratified quorum that are still here.
        self.members: set[Seat] = set()
        self.step = self.round = 0
        # The round at which a replica last returned, unless the others have trained on since.
        self._complete_at: int | None = None
        self.is_draining = False
        self.replicas = replicas
        self._min_replicas = min_replicas
        self._emit = emit
        # A script restores its own checkpoints, so it falls to us to notice what it has lost.
        self._scripted = scripted
        self._is_open = False
        self._admitted: dict[str, Seat] = {}
        self._epoch = self._quorum_id = 0
        self._is_dissolved = True
        # All who ask about one proposal must get one answer.
        self._verdicts: dict[messages.Ratify, messages.Verdict] = {}
        self._waiting_since: object = None  # So that a wait is told once, however often it is judged.
        self._held: list[tuple[Member, messages.Ratify]] = []

    @property
    def is_complete(self) -> bool:
        return self._complete_at is not None

    @property
    def is_ending(self) -> bool:
        """Whether there is no point in starting a replica any more."""
        return self.is_draining or self.is_complete or any(seat.is_done for seat in self.seats.values())

    @property
    def is_training(self) -> bool:
        return any(seat.commits for seat in self.members)

    @property
    def is_short(self) -> bool:
        """Whether a quorum is waiting for more replicas."""
        return bool(self._held)

    @property
    def has_enough(self) -> bool:
        return sum(seat.is_ready for seat in self.seats.values()) >= self._min_replicas

    def joining(self, seat: Seat, member: Member, message: messages.Joining) -> None:
        if seat.id and seat.id != message.id:
            self.left(seat, done=False)
            seat.joining, seat.has_left, seat.is_renewed = set(), False, True
        seat.id = message.id
        seat.joining.add(member)
        self._min_replicas = max(self._min_replicas, min(message.min_replicas, self.replicas))
        if not seat.is_ready:
            return
        if self._is_open or sum(other.is_ready for other in self.seats.values()) == self.replicas:
            self.open()

    def open(self) -> None:
        """Admit those that are ready, and from now on each as it becomes so."""
        self._is_open = True
        newcomers = [seat for seat in self.seats.values() if seat.is_ready and seat.id not in self._admitted]
        self._admitted |= {seat.id: seat for seat in newcomers}
        self._changed()
        for seat in newcomers:
            seat.tell(messages.Admitted())

    def left(self, seat: Seat, *, done: bool) -> None:
        seat.has_left, seat.is_done = True, seat.is_done or done
        if seat in self.members:
            self.members.remove(seat)
            if not self.is_ending:
                # The others may not meet again for a whole round, but the journal should know now.
                self._quorum_id += 1
                self._emit(QuorumChanged(self._quorum_id, sorted(other.replica for other in self.members)))
        self._admitted.pop(seat.id, None)
        self._changed()

    def remove(self, seat: Seat) -> None:
        if seat.epoch == self._epoch:
            self.dissolve()
        del self.seats[seat.replica]
        self.left(seat, done=False)

    def end(self, *, complete: bool) -> None:
        self._complete_at = self.round if complete else self._complete_at
        self.is_draining |= not complete
        self._changed()

    def committed(self, seat: Seat, step: int, round: int) -> None:
        self.step, self.round = max((self.step, self.round), (step, round))
        seat.commits, seat.blame, seat.is_renewed = seat.commits + 1, 0, False
        if self._complete_at is not None and round > self._complete_at + 1:
            self._complete_at = None  # That replica left early, and the job still needs its restarts.

    def _changed(self) -> None:
        self.beacon.vouch(list(self._admitted))
        if self.is_ending and self._epoch:
            for seat in self.seats.values():
                if seat not in self.members and not seat.has_left:
                    seat.dismiss()
        held, self._held = self._held, []
        for member, proposal in held:
            self.ratify(member, proposal)

    def ratify(self, member: Member, proposal: messages.Ratify) -> None:
        if proposal not in self._verdicts:
            if (verdict := self._judge(proposal)) is None:
                self._held.append((member, proposal))
                return
            if verdict.epoch:  # Everyone is past the earlier proposals, or this one would not hold them all.
                self._verdicts.clear()
            elif len(self._verdicts) > _REFUSALS_KEPT:
                del self._verdicts[next(old for old, answer in self._verdicts.items() if not answer.epoch)]
            self._verdicts[proposal] = verdict
        member.tell(self._verdicts[proposal])

    def _judge(self, proposal: messages.Ratify) -> messages.Verdict | None:
        """None means that there is no answer until somebody comes or goes."""
        ids = sorted(self._admitted)  # As the Lighthouse does.
        if proposal.digest != messages.digest_of(ids):
            return messages.Verdict()
        seats = [self._admitted[id] for id in ids]
        replicas = tuple(seat.replica for seat in seats)
        too_few = len(seats) < self._min_replicas and not self.is_draining
        if proposal.max_step == 0 and all(seat.is_renewed for seat in self.seats.values()):
            self.step = self.round = 0  # A new phase, such as fine-tuning, counts from 0.
        is_invalid = proposal.max_step < 0
        stateless = is_invalid or (proposal.max_step == 0 and self.step > 0)
        if self.is_ending and (too_few or stateless):
            for seat in seats:
                seat.dismiss()
        elif stateless and any(seat.has_left and seat.commits for seat in self.seats.values()):
            pass  # That replica is saving or finishing, and how it ends decides what is lost.
        elif is_invalid:  # A new attempt may find a checkpoint.
            for seat in seats:
                seat.group.fail(seat.group.members[0], NoProgress("no donor is left to complete its state"))
        elif too_few:
            if self._waiting_since != (self._epoch, replicas):
                self._waiting_since = self._epoch, replicas
                self._emit(QuorumWaiting(sorted(replicas), self._min_replicas))
        elif stateless and self._scripted:
            seats[0].group.fail(seats[0].group.members[0], LostState(self.step))
        else:
            if self._scripted and proposal.max_step < self.round and not self.members:
                step = proposal.max_step * self.step // self.round
                self._emit(CheckpointRestored(step, self.step - step))
                self.step, self.round = step, proposal.max_step
            self._epoch = self._quorum_id = self._quorum_id + 1
            self._is_dissolved, self.members = False, set(seats)
            for seat in seats:
                seat.epoch = self._epoch
            self._emit(QuorumChanged(self._epoch, sorted(replicas)))
            return messages.Verdict(self._epoch, replicas, self.step)
        return None

    def broken(self, seat: Seat, member: Member, message: messages.Broken) -> None:
        is_first = message.epoch == self._epoch and not self._is_dissolved
        seat.blame += _OWN_BLAME if message.own else is_first
        if is_first:
            member.emit(SyncFailed(message.error, message.own))
            self.dissolve()
        if message.epoch != self._epoch or seat not in self.members:  # It waits for news that may not come.
            member.tell(messages.Dissolve(message.epoch))
        if seat.blame >= _BLAME_LIMIT:
            seat.group.fail(member, NoProgress(f"its syncs keep failing, last with {message.error}"))

    def dissolve(self) -> None:
        """Free everyone who is waiting inside the current quorum."""
        if not self._is_dissolved:
            self._is_dissolved = True
            announce([seat.group.members for seat in self.members], messages.Dissolve(self._epoch))
