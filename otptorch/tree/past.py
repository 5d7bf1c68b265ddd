"""A tree as its earlier controllers have left it, folded from the journal, for the one that takes over.

The new controller boots the same spec. The first time that it starts a child, one of these applies:

    resumed    The attempt was running, and is a supervisor or has processes that live on. It keeps its
               number, and a supervisor its budget.
    ended      The attempt has ended, and no restart has followed. Its exit is handed to its supervisor again,
               which leaves it down, restarts it or gives up by the usual rules.
    new        Any other child starts its next attempt, and that spends no budget.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TypeVar, cast

from otptorch.journal import events

E = TypeVar("E", bound=events.Event)


@dataclass
class NodePast:
    """One child, in its latest attempt."""

    attempt: int = 0
    is_running: bool = False
    # Whether the journal has that attempt's start.
    is_announced: bool = False
    # Whether a new controller can go on with it: it is a supervisor, or has something to adopt.
    can_resume: bool = False
    # The exit that no restart has followed, and the number of the last exit's event.
    exit: events.ChildExited | None = None
    exited_at: int = 0
    # For a supervisor: that it has given up in this attempt, and the restarts that count against it.
    gave_up: events.SupervisorGaveUp | None = None
    restarts: deque[tuple[events.RestartDecided, events.ChildExited | None]] = field(default_factory=deque)

    def begin(self, attempt: int) -> None:
        """Go on to the running attempt with this number, unless that is the present one."""
        if not (self.is_running and attempt == self.attempt):
            self.attempt = attempt
            self.is_running = True
            self.is_announced = False
            self.can_resume = False
            self.exit = None
            self.gave_up = None
            self.restarts.clear()


class Past:
    """What the journal says of each child, and its latest events. It is empty for a first controller."""

    def __init__(self) -> None:
        self.counts: Counter[type[events.Event]] = Counter()
        # How many faults have been injected at each path.
        self.faults: Counter[str] = Counter()
        self.last_event: events.Event | None = None
        self._nodes: dict[str, NodePast] = {}
        # The highest number in the receipts of each process's events, by the process's name in them.
        self._receipts: dict[str, int] = {}
        self._latest: dict[type[events.Event], dict[str, events.Event]] = {}

    def apply(self, event: events.Event) -> None:
        """Takes the run's next event."""
        self.last_event = event
        self.counts[type(event)] += 1
        self._latest.setdefault(type(event), {})[event.path] = event
        if event.receipt:
            process, number = event.receipt
            self._receipts[process] = max(number, self._receipts.get(process, 0))
        match event:
            case events.ChildStarted():
                node = self._node(event.path)
                node.begin(event.attempt or 1)
                node.is_announced = True
                # Only a supervisor's start has a budget.
                node.can_resume |= event.max_restarts is not None
            case events.ChildExited():
                node = self._node(event.path)
                node.attempt = event.attempt or node.attempt
                node.is_running = False
                node.exit = event
                node.exited_at = event.seq
            case events.FaultInjected():
                self.faults[event.path] += 1
            case events.SupervisorGaveUp():
                self._node(event.path).gave_up = event
            case events.RestartDecided():
                self._restart_decided(event)

    def _node(self, path: str) -> NodePast:
        if path not in self._nodes:
            self._nodes[path] = NodePast()
        return self._nodes[path]

    def _restart_decided(self, event: events.RestartDecided) -> None:
        supervisor = self._node(event.path)
        failure = self._node(f"{event.path}/{event.child}").exit
        if event.counts:
            supervisor.restarts.append((event, failure))
        # The event says how many restarts still count, which leaves out those that were refunded.
        while len(supervisor.restarts) > max(event.restarts, 0):
            supervisor.restarts.popleft()
        for name in event.group:
            child = self._node(f"{event.path}/{name}")
            child.exit = None

    def latest(self, kind: type[E], path: str) -> E | None:
        """The last such event of that child."""
        return cast(E | None, self._latest.get(kind, {}).get(path))

    def latest_beneath(self, kind: type[E], path: str) -> list[E]:
        """The last such event of each child beneath `path`."""
        by_path = self._latest.get(kind, {})
        return [cast(E, event) for each, event in by_path.items() if each.startswith(f"{path}/")]

    def has_event(self, kind: type[events.Event], path: str, attempt: int) -> bool:
        """Whether the child's last such event is of that attempt."""
        event = self.latest(kind, path)
        if event is None or event.attempt != attempt:
            return False
        # A child that was removed and added again counts its attempts from 1 again.
        start = self.latest(events.ChildStarted, path)
        return start is None or start.attempt != attempt or start.seq < event.seq

    def has_handled(self, receipt: tuple[str, int]) -> bool:
        """Whether the journal has the event with this receipt, or a later one from the same process.

        A process's events are handled in order. So one that is missing before a later one was left out by
        the controller that heard it, as when log records are thinned.
        """
        process, number = receipt
        return number <= self._receipts.get(process, 0)

    def has_ended(self, path: str, attempt: int) -> bool:
        """Whether that attempt of the child is over, as far as the journal knows."""
        node = self._node(path)
        return attempt < node.attempt or (attempt == node.attempt and not node.is_running)

    def lives_on(self, path: str, attempt: int) -> None:
        """Note that an attempt has processes or hosts to adopt, so that it and its supervisors are resumed.

        The attempt may be newer than the journal's last line.
        """
        node = self._node(path)
        node.begin(attempt)
        node.can_resume = True
        above = path.rpartition("/")[0]
        if above:
            supervisor = self._node(above)
            its_attempt = supervisor.attempt
            if not supervisor.is_running:
                # A supervisor's start is journalled after its children's, so its attempt has no event yet.
                its_attempt += 1
            self.lives_on(above, its_attempt)

    def take(self, path: str) -> NodePast | None:
        """Remove and return a child's past, since only its first start under this controller has one."""
        return self._nodes.pop(path, None)
