"""The roster's side of `replica.mean`, `replica.once` and `replica.evaluate`, as a machine with no I/O.

Replicas that come to the same call in their loops attend the same *meeting*. In it they either share out
*parts* of some work, or each bring a *value*. When it is adjourned, all get the same results, and so does a
replica that comes later.

Invariants:

1. A part is with one replica at a time, and goes to another only if that one dies or fails at it.
2. A meeting waits only for replicas that are on their way to it. One that waits for the roster, in a sync or
   in another meeting is not, so no meeting can hold up the replicas that it waits for.
3. What a meeting has found out from a state that was then lost is forgotten. So is an outcome whose
   controller has died, with every replica that it had told. The survivors then hold that meeting again.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from otptorch.training.protocol import messages
from otptorch.training.protocol.membership import TellRanks
from otptorch.training.protocol.progress import Version
from otptorch.training.protocol.takeover import RankTranscript

# Of the meetings before the loop, of those in it and of those after it, only so much of the latest is kept.
_KEPT_MEETINGS = 4096
_KEPT_BYTES = 64 << 20


@dataclass(eq=False)
class _Meeting:
    turn: int
    version: Version | None
    # The parts that nobody has, and the replicas whose values are still to come.
    undealt: deque[int]
    awaited: set[int]
    # By part, or by replica.
    results: dict[int, bytes] = field(default_factory=dict)
    # Each replica that is here, with the part that it is working on.
    workers: dict[int, int] = field(default_factory=dict)
    idlers: deque[int] = field(default_factory=deque)
    # Those that have died in a part, or have raised in one and may be about to die.
    failed: set[int] = field(default_factory=set)
    outcome: messages.Adjourned | None = None


@dataclass
class _Minutes:
    """Some meetings by name, the oldest first."""

    meetings: dict[messages.MeetingName, _Meeting] = field(default_factory=dict)
    bytes: int = 0

    def drop(self, name: messages.MeetingName) -> None:
        self.bytes -= sum(map(len, self.meetings.pop(name).results.values()))


@dataclass
class _Attendance:
    """One replica at one meeting, as its transcript has it."""

    attend: messages.Attend
    results: dict[int, bytes] = field(default_factory=dict)
    part: int | None = None
    has_left: bool = False
    outcome: messages.Adjourned | None = None


def _attendances(transcript: RankTranscript) -> list[_Attendance]:
    found: list[_Attendance] = []
    for message in transcript:
        if isinstance(message, messages.Attend):
            if found:
                found[-1].has_left = True
            found.append(_Attendance(message))
        elif found and not found[-1].has_left:
            current = found[-1]
            match message:
                case messages.DoPart(part):
                    current.part = part
                case messages.PartDone(None):
                    current.has_left = True
                case messages.PartDone(bytes(result)) if current.part is not None:
                    current.results[current.part] = result
                    current.part = None
                case messages.Adjourned():
                    current.outcome = message
                    current.has_left = True
    return found


class Meetings:
    """Its methods return the messages to send.

    `on_their_way` gives the replicas that may come to a meeting in that turn, and `is_last_holder` whether a
    replica's death would lose a step, if some others die too.
    """

    def __init__(
        self, on_their_way: Callable[[int], set[int]], is_last_holder: Callable[[int, set[int]], bool]
    ) -> None:
        self._on_their_way = on_their_way
        self._is_last_holder = is_last_holder
        self._minutes = {turn: _Minutes() for turn in (messages.BEFORE_THE_LOOP, 1, messages.AFTER_THE_LOOP)}
        # Where each replica is, and the meetings that wait for values.
        self._places: dict[int, tuple[_Minutes, _Meeting]] = {}
        self._awaiting: list[_Meeting] = []

    def attend(self, replica: int, message: messages.Attend) -> list[TellRanks]:
        minutes = self._minutes[min(message.name.turn, 1)]
        meeting = self._find(minutes, message) or self._open(minutes, message)
        if meeting.outcome:
            return [TellRanks([replica], meeting.outcome)]
        self._places[replica] = minutes, meeting
        meeting.idlers.append(replica)
        if not message.parts:
            self._keep(minutes, meeting, replica, message.value)
        return self.excuse(replica) + self._go_on(meeting)

    def take_over(self, transcripts: Mapping[int, RankTranscript]) -> list[TellRanks]:
        """Rebuild the minutes from what each replica has been told, and go on with the meetings under way."""
        attendances = [
            (replica, each) for replica in transcripts for each in _attendances(transcripts[replica])
        ]
        attendances.sort(key=lambda pair: pair[1].attend.name.turn)
        for _, each in attendances:
            if each.outcome and not each.attend.is_behind:
                self._recall(each.attend, each.outcome)
        # All work that was dealt is put back before any more is, so that no part is dealt twice.
        idlers = []
        for replica, each in attendances:
            if each.outcome is None and (each.results or not each.has_left):
                self._recall_work(replica, each)
            if each.part is None and not each.has_left:
                idlers.append((replica, each.attend))
        return [order for replica, attend in idlers for order in self.attend(replica, attend)]

    def _recall(self, attend: messages.Attend, outcome: messages.Adjourned) -> None:
        minutes = self._minutes[min(attend.name.turn, 1)]
        known = minutes.meetings.get(attend.name)
        # If there were two of one name, the state that the first was held on has been lost.
        if known and not (known.version and attend.version and known.version < attend.version):
            return
        if known:
            minutes.drop(attend.name)
        meeting = _Meeting(attend.name.turn, attend.version, deque(), set(), outcome=outcome)
        minutes.meetings[attend.name] = meeting
        for place, result in enumerate(outcome.results):
            self._keep(minutes, meeting, place, result)

    def _recall_work(self, replica: int, attendance: _Attendance) -> None:
        attend = attendance.attend
        is_working = attendance.part is not None and not attendance.has_left
        if not (attendance.results or is_working):
            return
        minutes = self._minutes[min(attend.name.turn, 1)]
        meeting = minutes.meetings.get(attend.name)
        if meeting and meeting.outcome and is_working:  # That was an earlier one, which has been forgotten.
            minutes.drop(attend.name)
            meeting = None
        meeting = meeting or self._open(minutes, attend)
        for part, result in attendance.results.items():
            self._keep(minutes, meeting, part, result)
        if attendance.part is not None and is_working:
            meeting.workers[replica] = attendance.part
            self._places[replica] = minutes, meeting
        dealt = meeting.results.keys() | set(meeting.workers.values())
        meeting.undealt = deque(part for part in meeting.undealt if part not in dealt)

    def _find(self, minutes: _Minutes, message: messages.Attend) -> _Meeting | None:
        meeting = minutes.meetings.get(message.name)
        if meeting or not message.is_behind:
            return meeting
        # Its state is still that of an earlier turn, so the last meeting of this kind stands for this one.
        latest = reversed(minutes.meetings.items())
        return next((each for name, each in latest if name[1:] == message.name[1:] and each.outcome), None)

    def _open(self, minutes: _Minutes, message: messages.Attend) -> _Meeting:
        while minutes.meetings and (len(minutes.meetings) >= _KEPT_MEETINGS or minutes.bytes > _KEPT_BYTES):
            minutes.drop(next(iter(minutes.meetings)))
        meeting = minutes.meetings[message.name] = _Meeting(
            message.name.turn, message.version, deque(range(message.parts)), set()
        )
        if not message.parts:
            # One that is at work on a part will come when that is done, if it comes at all.
            elsewhere = {
                replica for replica, (_, other) in self._places.items() if replica not in other.workers
            }
            meeting.awaited = self._on_their_way(message.name.turn) - elsewhere
            self._awaiting.append(meeting)
        return meeting

    def _keep(self, minutes: _Minutes, meeting: _Meeting, place: int, result: bytes) -> None:
        minutes.bytes += len(result) - len(meeting.results.get(place, b""))
        meeting.results[place] = result

    def part_done(self, replica: int, result: bytes | None) -> list[TellRanks]:
        if result is None:
            return self._leave(replica)
        minutes, meeting = self._places[replica]
        self._keep(minutes, meeting, meeting.workers.pop(replica), result)
        meeting.idlers.append(replica)
        return self._go_on(meeting)

    def attempt_over(self, replica: int) -> list[TellRanks]:
        return self._leave(replica) + self.excuse(replica)

    def _leave(self, replica: int) -> list[TellRanks]:
        if replica not in self._places:
            return []
        _, meeting = self._places.pop(replica)
        if replica in meeting.workers:
            meeting.undealt.appendleft(meeting.workers.pop(replica))
            meeting.failed.add(replica)
        else:
            meeting.idlers.remove(replica)
        return self._go_on(meeting)

    def excuse(self, replica: int, syncs_from: Version | None = None) -> list[TellRanks]:
        """Wait no longer for that replica. From a sync, it may still come to the meetings that follow."""
        orders = []
        for meeting in list(self._awaiting):
            if not (syncs_from and meeting.version and syncs_from < meeting.version):
                meeting.awaited.discard(replica)
                orders += self._go_on(meeting)
        return orders

    def forget_after(self, version: Version | None) -> None:
        """Training goes on from this version, or with None from a checkpoint."""
        minutes = self._minutes[1]
        for name, meeting in list(minutes.meetings.items()):
            if version is None or meeting.version is None or meeting.version > version:
                minutes.drop(name)

    def _go_on(self, meeting: _Meeting) -> list[TellRanks]:
        orders = []
        while meeting.undealt and meeting.idlers:
            replica = meeting.idlers.popleft()
            meeting.workers[replica] = part = meeting.undealt.popleft()
            saves_first = bool(meeting.failed) and self._is_last_holder(replica, meeting.failed)
            orders.append(TellRanks([replica], messages.DoPart(part, saves_first)))
        if meeting.outcome or meeting.undealt or meeting.workers or meeting.awaited:
            return orders
        results = tuple(result for _, result in sorted(meeting.results.items()))
        meeting.outcome = messages.Adjourned(results, meeting.turn)
        if meeting in self._awaiting:
            self._awaiting.remove(meeting)
        for replica in meeting.idlers:
            del self._places[replica]
        return [TellRanks(sorted(meeting.idlers), meeting.outcome)]
