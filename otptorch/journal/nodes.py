"""The fold's picture of the supervision tree."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from otptorch.journal import events
from otptorch.journal.causes import Cause

# Dynamic children come and go for as long as a run lasts, so only so many ended ones are remembered.
_ENDED_KEPT = 50_000


@dataclass(slots=True)
class NodeState:
    """One child of the tree, in its latest attempt."""

    path: str
    # It is "starting", "running", "restarting", or the reason of its last exit.
    state: str = "starting"
    since: float = 0.0
    host: str | None = None
    pid: int | None = None
    attempt: int | None = None
    replica: int | None = None
    rank: int | None = None
    cause: Cause | None = None
    # The first attempt on each host that it has moved to.
    moves: list[tuple[int, str]] = field(default_factory=list)
    # Only supervisors have the rest: their allocation, their restart budget, and when they have spent of it.
    hosts: list[str] = field(default_factory=list)
    waiting_for: str = ""
    max_restarts: int | None = None
    within: float = math.inf
    restarts: deque[float] | None = None

    def host_of(self, attempt: int) -> str | None:
        """Where that attempt ran, which need not be where the child is now."""
        for first_attempt, host in reversed(self.moves):
            if first_attempt <= attempt:
                return host
        return self.host

    def restarts_used(self, now: float) -> int:
        """How many restarts count against this supervisor's budget at the moment `now`."""
        return sum(now - moment <= self.within for moment in self.restarts or ())


class NodeStates(dict[str, NodeState]):
    """Every child by path, in the order of first appearance. Looking up a new path creates its node."""

    def __init__(self) -> None:
        super().__init__()
        self._ended: OrderedDict[str, None] = OrderedDict()

    def __missing__(self, path: str) -> NodeState:
        node = NodeState(path)
        self[path] = node
        return node

    def on_child_started(self, event: events.ChildStarted, now: float) -> None:
        node = self._update(event, now)
        node.state = "running"
        node.cause = None
        self._ended.pop(event.path, None)
        if event.host and (not node.moves or node.moves[-1][1] != event.host):
            node.moves.append((event.attempt or 0, event.host))
        if event.max_restarts is not None:
            node.max_restarts = event.max_restarts
            node.restarts = None
            node.within = math.inf
            if event.within is not None:
                node.within = event.within

    def on_child_exited(self, event: events.ChildExited, now: float) -> None:
        node = self._update(event, now)
        node.state = event.reason
        node.cause = event.cause
        node.waiting_for = ""
        self._ended[event.path] = None
        if len(self._ended) > _ENDED_KEPT:
            oldest, _ = self._ended.popitem(last=False)
            self.pop(oldest, None)

    def on_restart_decided(self, event: events.RestartDecided, now: float) -> None:
        """Notes what the supervisor has spent of its budget, and that its child is on its way back."""
        node = self[event.path]
        node.max_restarts = event.max_restarts
        if event.counts:
            if node.restarts is None:
                node.restarts = deque()
            node.restarts.append(now)
            # The event says how many restarts still count, so the earlier ones can go.
            while len(node.restarts) > max(event.restarts, 0):
                node.restarts.popleft()
        self[f"{event.path}/{event.child}"].state = "restarting"

    def _update(self, event: events.Event, now: float) -> NodeState:
        """Notes where the child is, from the fields that every event has."""
        node = self[event.path]
        node.since = now
        node.host = event.host
        node.pid = event.pid
        node.attempt = event.attempt
        node.replica = event.replica
        node.rank = event.rank
        return node
