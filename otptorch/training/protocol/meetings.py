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
    """One meeting, from when its first replica comes. `version` is the state that it is held on."""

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
class _MeetingLog:
    """Some meetings by name, the oldest first, and the size of all their results."""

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
    """Each meeting that a replica's transcript shows it at, in order."""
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
    """The meetings under way, and the outcomes of past ones. Its methods return the messages to send.

    `on_their_way` gives the replicas that may come to a meeting in that turn, and `is_last_holder` whether a
    replica's death would lose a step, if some others die too.
    """

    def __init__(
        self, on_their_way: Callable[[int], set[int]], is_last_holder: Callable[[int, set[int]], bool]
    ) -> None:
        self._on_their_way = on_their_way
        self._is_last_holder = is_last_holder
        # A log each for the meetings before the loop, in it and after it. Turn 1 stands for all in the loop.
        self._logs = {turn: _MeetingLog() for turn in (messages.BEFORE_THE_LOOP, 1, messages.AFTER_THE_LOOP)}
        # Where each replica is, and the meetings that wait for values.
        self._attending: dict[int, tuple[_MeetingLog, _Meeting]] = {}
        self._awaiting: list[_Meeting] = []

    def _log_of(self, name: messages.MeetingName) -> _MeetingLog:
        return self._logs[min(name.turn, 1)]

    def attend(self, replica: int, message: messages.Attend) -> list[TellRanks]:
        """A replica has come to a meeting. If that is over already, it is told the outcome at once."""
        log = self._log_of(message.name)
        meeting = self._find(log, message) or self._open(log, message)
        if meeting.outcome:
            return [TellRanks([replica], meeting.outcome)]
        self._attending[replica] = log, meeting
        meeting.idlers.append(replica)
        if not message.parts:
            self._keep(log, meeting, replica, message.value)
        return self.excuse(replica) + self._go_on(meeting)

    def take_over(self, transcripts: Mapping[int, RankTranscript]) -> list[TellRanks]:
        """Rebuild the logs from what each replica has been told, and go on with the meetings under way."""
        attendances = [
            (replica, each) for replica in transcripts for each in _attendances(transcripts[replica])
        ]
        attendances.sort(key=lambda pair: pair[1].attend.name.turn)
        for _, each in attendances:
            # One that was behind may have been told another meeting's outcome, unless it had worked at it.
            if each.outcome and (each.results or not each.attend.is_behind):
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
        """Put an outcome that some replica has been told back into its log."""
        log = self._log_of(attend.name)
        known = log.meetings.get(attend.name)
        # If there were two of one name, the state that the first was held on has been lost.
        if known and not (known.version and attend.version and known.version < attend.version):
            return
        if known:
            log.drop(attend.name)
        meeting = _Meeting(attend.name.turn, attend.version, deque(), set(), outcome=outcome)
        log.meetings[attend.name] = meeting
        for place, result in enumerate(outcome.results):
            self._keep(log, meeting, place, result)

    def _recall_work(self, replica: int, attendance: _Attendance) -> None:
        """Put back what a replica has given to an unfinished meeting, and the part that it works on."""
        attend = attendance.attend
        is_working = attendance.part is not None and not attendance.has_left
        if not (attendance.results or is_working):
            return
        log = self._log_of(attend.name)
        meeting = log.meetings.get(attend.name)
        if meeting and meeting.outcome and is_working:  # That was an earlier one, which has been forgotten.
            log.drop(attend.name)
            meeting = None
        meeting = meeting or self._open(log, attend)
        for part, result in attendance.results.items():
            self._keep(log, meeting, part, result)
        if attendance.part is not None and is_working:
            meeting.workers[replica] = attendance.part
            self._attending[replica] = log, meeting
        dealt = meeting.results.keys() | set(meeting.workers.values())
        meeting.undealt = deque(part for part in meeting.undealt if part not in dealt)

    def _find(self, log: _MeetingLog, message: messages.Attend) -> _Meeting | None:
        meeting = log.meetings.get(message.name)
        if meeting or not message.is_behind:
            return meeting
        # Its state is still that of an earlier turn, so the last meeting of this kind stands for this one.
        latest = reversed(log.meetings.items())
        return next((each for name, each in latest if name[1:] == message.name[1:] and each.outcome), None)

    def _open(self, log: _MeetingLog, message: messages.Attend) -> _Meeting:
        """Begin a meeting, after dropping the oldest ones that the log has no more room for."""
        while log.meetings and (len(log.meetings) >= _KEPT_MEETINGS or log.bytes > _KEPT_BYTES):
            log.drop(next(iter(log.meetings)))
        meeting = _Meeting(message.name.turn, message.version, deque(range(message.parts)), set())
        log.meetings[message.name] = meeting
        if not message.parts:
            # One that is at work on a part will come when that is done, if it comes at all.
            elsewhere = {
                replica for replica, (_, other) in self._attending.items() if replica not in other.workers
            }
            meeting.awaited = self._on_their_way(message.name.turn) - elsewhere
            self._awaiting.append(meeting)
        return meeting

    def _keep(self, log: _MeetingLog, meeting: _Meeting, place: int, result: bytes) -> None:
        log.bytes += len(result) - len(meeting.results.get(place, b""))
        meeting.results[place] = result

    def part_done(self, replica: int, result: bytes | None) -> list[TellRanks]:
        """Take a replica's result, and deal it the next part. With None, its part goes to another."""
        if result is None:
            return self._leave(replica)
        log, meeting = self._attending[replica]
        self._keep(log, meeting, meeting.workers.pop(replica), result)
        meeting.idlers.append(replica)
        return self._go_on(meeting)

    def attempt_over(self, replica: int) -> list[TellRanks]:
        return self._leave(replica) + self.excuse(replica)

    def _leave(self, replica: int) -> list[TellRanks]:
        """Take a replica out of the meeting that it is at, if any, and deal its part again."""
        if replica not in self._attending:
            return []
        _, meeting = self._attending.pop(replica)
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
        """Forget what was found on a newer state than this one, or with None, on any state in the loop."""
        log = self._logs[1]
        for name, meeting in list(log.meetings.items()):
            if version is None or meeting.version is None or meeting.version > version:
                log.drop(name)

    def _go_on(self, meeting: _Meeting) -> list[TellRanks]:
        """Deal parts to the replicas that have none, and adjourn if nothing is left to wait for."""
        orders = []
        while meeting.undealt and meeting.idlers:
            replica = meeting.idlers.popleft()
            part = meeting.undealt.popleft()
            meeting.workers[replica] = part
            saves_first = bool(meeting.failed) and self._is_last_holder(replica, meeting.failed)
            orders.append(TellRanks([replica], messages.DoPart(part, saves_first)))
        if meeting.outcome or meeting.undealt or meeting.workers or meeting.awaited:
            return orders
        results = tuple(result for _, result in sorted(meeting.results.items()))
        meeting.outcome = messages.Adjourned(results, meeting.turn)
        if meeting in self._awaiting:
            self._awaiting.remove(meeting)
        for replica in meeting.idlers:
            del self._attending[replica]
        return [TellRanks(sorted(meeting.idlers), meeting.outcome)]
