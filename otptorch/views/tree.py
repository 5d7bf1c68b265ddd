"""`otptorch tree`: each child with its state, place, attempt and budget."""

import math
import re
from collections.abc import Iterator

from otptorch.journal.nodes import NodeState
from otptorch.journal.state import RunState
from otptorch.views.lines import Line, Tone, table
from otptorch.views.words import cut, duration, some

_HEADS = ("child", "state", "for", "host", "pid", "attempt", "restarts", "")
_WORDS = {"normal": "finished", "shutdown": "stopped", "crash": "crashed", "gave_up": "gave up"}
_TONES: dict[str, Tone] = {
    **dict.fromkeys(("crashed", "gave up"), "error"),
    **dict.fromkeys(("restarting", "queued", "joining", "healing", "starting"), "warning"),
    **dict.fromkeys(("finished", "stopped"), "faint"),
}
_DEPTH_LIMIT = 100


def tree(run: RunState, *, siblings: int | None, processes: bool = True) -> list[Line]:
    """Of more than `siblings` children, the troubled are shown first, and the rest are counted."""
    return table(_HEADS, list(_Drawing(run, siblings, processes).rows("", "", 0)))


def _in_order(node: NodeState) -> list[str | int]:
    return [
        int(part) if number % 2 else part for number, part in enumerate(re.split(r"(\d{1,9})", node.path))
    ]


class _Drawing:
    def __init__(self, run: RunState, siblings: int | None, processes: bool) -> None:
        self._run, self._siblings = run, siblings
        self._children: dict[str, dict[str, NodeState]] = {}
        for node in run.nodes.values():
            if not processes and node.rank is not None:
                continue
            path = node.path
            while path:  # A supervisor is in the journal only once all its children have started.
                parent = path.rpartition("/")[0]
                self._children.setdefault(parent, {})[path] = run.nodes.get(path) or NodeState(path)
                path = "" if parent in self._children.get(parent.rpartition("/")[0], ()) else parent

    def rows(self, parent: str, stem: str, depth: int) -> Iterator[tuple[list[str], Tone]]:
        nodes = list(self._children.get(parent, {}).values()) if depth < _DEPTH_LIMIT else []
        if any(node.replica is not None or node.rank is not None for node in nodes):
            nodes.sort(key=_in_order)
        ranked = sorted(nodes, key=self._calm) if self._siblings else nodes
        hidden = ranked[self._siblings :] if self._siblings and len(nodes) > self._siblings + 1 else []
        left_out = {node.path for node in hidden}
        for node in (shown := [node for node in nodes if node.path not in left_out]):
            is_last = node is shown[-1] and not hidden
            branch, below = ("", "") if not parent else ("└─ ", "   ") if is_last else ("├─ ", "│  ")
            yield self._row(node, stem + branch)
            yield from self.rows(node.path, stem + below, depth + 1)
        if hidden:
            states = sorted({self._state(node)[0] for node in hidden})
            yield [f"{stem}└─ {len(hidden)} more", some(states, 2), *[""] * (len(_HEADS) - 2)], "faint"

    def _calm(self, node: NodeState) -> tuple[bool, int]:
        is_troubled = _TONES.get(self._state(node)[0]) in ("error", "warning") or node.path in self._run.slow
        return not is_troubled, -node.restarts_used(self._run.end)

    def _state(self, node: NodeState) -> tuple[str, float]:
        """A replica that runs says what it is doing."""
        if node.state == "running" and node.replica is not None and node.max_restarts is not None:
            job = self._run.jobs.get(node.path.rpartition("/")[0])
            if job and (lane := job.lanes.get(node.replica)) and lane.activity != "stopped":
                return lane.activity, lane.since
        return _WORDS.get(node.state, node.state), node.since

    def _row(self, node: NodeState, stem: str) -> tuple[list[str], Tone]:
        run = self._run
        state, since = self._state(node)
        budget = ""
        if node.max_restarts is not None:
            window = "" if node.within == math.inf else f" in {node.within:g} s"
            budget = f"{node.restarts_used(run.end)} of {node.max_restarts}{window}"
        note = node.waiting_for or str(node.cause or "") or ("slow" if node.path in run.slow else "")
        cells = [
            stem + node.path.rpartition("/")[2],
            state,
            duration(run.end - since) if since and run.status is None else "",
            node.host or some(node.hosts, 2),
            str(node.pid or ""),
            str(node.attempt or ""),
            budget,
            cut(note, 80),
        ]
        return cells, _TONES.get(state, "plain")
