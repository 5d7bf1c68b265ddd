"""`otptorch tree`: each child with its state, place, attempt and budget."""

import math
import re
from collections.abc import Iterator
from itertools import islice

from otptorch.journal.nodes import NodeState
from otptorch.journal.state import RunState
from otptorch.views.display.lines import StyledLine, Tone
from otptorch.views.display.tables import TreeRow, tree_table
from otptorch.views.formatting import cut, duration, some

_HEADINGS = ("child", "state", "for", "host", "pid", "attempt", "restarts", "")
# The word for a child that has ended, by the reason of its exit.
_STATE_NAMES = {"normal": "finished", "shutdown": "stopped", "crash": "crashed", "gave_up": "gave up"}
_TONES: dict[str, Tone] = {
    **dict.fromkeys(("crashed", "gave up"), "error"),
    **dict.fromkeys(("restarting", "queued", "joining", "healing", "starting"), "warning"),
    **dict.fromkeys(("finished", "stopped"), "faint"),
}
# The rows are made by recursion, and a journal from elsewhere may have paths of any depth.
_DEPTH_LIMIT = 100


def tree(run: RunState, *, siblings: int | None, height: int | None = None) -> list[StyledLine]:
    """Of more than `siblings` children, the troubled are shown first, and the rest are counted.

    With a `height`, the lines after that many are left out.
    """
    rows = _TreeRows(run, siblings, processes=True).rows("", 0)
    return tree_table(_HEADINGS, list(islice(rows, height)))[:height]


def fitted_tree(run: RunState, height: int) -> list[StyledLine]:
    """The tree in as much detail as fits in so many lines."""
    # From the most detail to the least. The last is used even if it does not fit.
    for siblings, processes in ((16, True), (16, False), (8, False), (4, False), (2, False)):
        rows = list(islice(_TreeRows(run, siblings, processes).rows("", 0), height))
        if len(rows) < height:  # The headings take one line.
            break
    return tree_table(_HEADINGS, rows)[:height]


def _natural_order(node: NodeState) -> list[str | int]:
    """A key by which replica-2 comes before replica-10."""
    key: list[str | int] = []
    # The split gives text and digits in turn.
    for position, part in enumerate(re.split(r"(\d{1,9})", node.path)):
        if position % 2:
            key.append(int(part))
        else:
            key.append(part)
    return key


def _parent_of(path: str) -> str:
    return path.rpartition("/")[0]


class _TreeRows:
    """Arranges a run's nodes under their parents, and makes a row of the table for each.

    `siblings` is as for `tree`. Without `processes`, ranks are left out, and only their groups have rows.
    """

    def __init__(self, run: RunState, siblings: int | None, processes: bool) -> None:
        self._run = run
        self._siblings = siblings
        # By the parent's path, and then by the child's. The roots are under "".
        self._children: dict[str, dict[str, NodeState]] = {}
        for node in run.nodes.values():
            if processes or node.rank is None:
                self._add(node.path)

    def _add(self, path: str) -> None:
        """Adds its ancestors too, since a supervisor is in the journal only once its children run."""
        while path:
            parent = _parent_of(path)
            self._children.setdefault(parent, {})[path] = self._run.nodes.get(path) or NodeState(path)
            if parent in self._children.get(_parent_of(parent), ()):
                return
            path = parent

    def rows(self, parent: str, depth: int) -> Iterator[TreeRow]:
        """All that is below `parent`, whose children are at `depth`."""
        if depth >= _DEPTH_LIMIT:
            return
        shown, hidden = self._choose_children(parent)
        for node in shown:
            yield self._row(node, depth)
            yield from self.rows(node.path, depth + 1)
        if hidden:
            states = sorted({self._state(node)[0] for node in hidden})
            blanks = [""] * (len(_HEADINGS) - 2)
            yield TreeRow(depth, [f"{len(hidden)} more", some(states, 2), *blanks], "faint")

    def _choose_children(self, parent: str) -> tuple[list[NodeState], list[NodeState]]:
        """Those to show, in order, and those only to count. Counting a single one would save no row."""
        nodes = list(self._children.get(parent, {}).values())
        if any(node.replica is not None or node.rank is not None for node in nodes):
            nodes.sort(key=_natural_order)
        if not self._siblings or len(nodes) <= self._siblings + 1:
            return nodes, []
        hidden = sorted(nodes, key=self._troubled_first)[self._siblings :]
        hidden_paths = {node.path for node in hidden}
        return [node for node in nodes if node.path not in hidden_paths], hidden

    def _troubled_first(self, node: NodeState) -> tuple[bool, int]:
        """A key that puts failed, recovering and slow children first, and then those most restarted."""
        state, _ = self._state(node)
        is_troubled = _TONES.get(state) in ("error", "warning") or node.path in self._run.slow
        return not is_troubled, -node.restarts_used(self._run.end)

    def _state(self, node: NodeState) -> tuple[str, float]:
        """Its state and when that began. For a replica that runs, the state is what it is doing."""
        if node.state == "running" and node.replica is not None and node.max_restarts is not None:
            job = self._run.jobs.get(_parent_of(node.path))
            if job and node.replica in job.replicas:
                timeline = job.replicas[node.replica]
                if timeline.activity != "stopped":
                    return timeline.activity, timeline.since
        return _STATE_NAMES.get(node.state, node.state), node.since

    def _budget(self, node: NodeState) -> str:
        """For a supervisor, its restarts, as in "1 of 3 in 60 s"."""
        if node.max_restarts is None:
            return ""
        text = f"{node.restarts_used(self._run.end)} of {node.max_restarts}"
        if node.within != math.inf:
            text += f" in {node.within:g} s"
        return text

    def _note(self, node: NodeState) -> str:
        """The last column: what it waits for, or what is wrong with it."""
        if node.waiting_for:
            return node.waiting_for
        if node.cause:
            return str(node.cause)
        if node.path in self._run.slow:
            return "slow"
        return ""

    def _row(self, node: NodeState, depth: int) -> TreeRow:
        state, since = self._state(node)
        age = ""
        if since and self._run.status is None:
            age = duration(self._run.end - since)
        cells = [
            node.path.rpartition("/")[2],
            state,
            age,
            node.host or some(node.hosts, 2),
            str(node.pid or ""),
            str(node.attempt or ""),
            self._budget(node),
            cut(self._note(node), 80),
        ]
        return TreeRow(depth, cells, _TONES.get(state, "plain"))
