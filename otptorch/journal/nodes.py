"""The fold's picture of the supervision tree."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from otptorch.journal import events
from otptorch.journal.causes import Cause

# Dynamic children come and go for as long as a run lasts.
_ENDED_KEPT = 50_000


@dataclass(slots=True)
class NodeState:
    path: str
    # starting, running, restarting, or the reason of its last exit.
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
    # The rest is for supervisors.
    hosts: list[str] = field(default_factory=list)
    waiting_for: str = ""
    max_restarts: int | None = None
    within: float = math.inf
    restarts: deque[float] | None = None

    def host_of(self, attempt: int) -> str | None:
        return next((host for first, host in reversed(self.moves) if first <= attempt), self.host)

    def restarts_used(self, now: float) -> int:
        return sum(now - moment <= self.within for moment in self.restarts or ())


class Nodes(dict[str, NodeState]):
    """By path, in the order of first appearance."""

    def __init__(self) -> None:
        super().__init__()
        self._ended: OrderedDict[str, None] = OrderedDict()

    def __missing__(self, path: str) -> NodeState:
        node = self[path] = NodeState(path)
        return node

    def started(self, event: events.ChildStarted, now: float) -> None:
        node = self._placed(event, now)
        node.state, node.cause = "running", None
        self._ended.pop(event.path, None)
        if event.host and (not node.moves or node.moves[-1][1] != event.host):
            node.moves.append((event.attempt or 0, event.host))
        if event.max_restarts is not None:
            node.max_restarts, node.restarts = event.max_restarts, None
            node.within = math.inf if event.within is None else event.within

    def exited(self, event: events.ChildExited, now: float) -> None:
        node = self._placed(event, now)
        node.state, node.cause, node.waiting_for = event.reason, event.cause, ""
        self._ended[event.path] = None
        if len(self._ended) > _ENDED_KEPT:
            self.pop(self._ended.popitem(last=False)[0], None)

    def restarting(self, event: events.RestartDecided, now: float) -> None:
        node = self[event.path]
        node.max_restarts = event.max_restarts
        if event.counts:
            node.restarts = restarts = node.restarts or deque()
            restarts.append(now)
            while len(restarts) > max(event.restarts, 0):
                restarts.popleft()
        self[f"{event.path}/{event.child}"].state = "restarting"

    def _placed(self, event: events.Event, now: float) -> NodeState:
        node = self[event.path]
        node.since, node.host, node.pid, node.attempt = now, event.host, event.pid, event.attempt
        node.replica, node.rank = event.replica, event.rank
        return node
