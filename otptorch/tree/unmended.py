"""The failures for which a tree raises GaveUp at its end, although its root has not failed.

    mendable   A child gave up and has stayed down. The failure is forgotten if that child starts again, or
               if another exit answers for it.
    final      Nothing can mend it: files were lost with their host, say, or nothing is left running.

A program that leaves its `open_tree` block has had its chance to see the mendable ones, so those are excused.
Whatever is here once the tree has stopped fails it, including a child that gave up during the stop itself.
"""

from otptorch.tree.exits import Exit


class UnmendedFailures:
    """One tree's failures that are still open. `open_root` raises the first of them."""

    def __init__(self) -> None:
        self._mendable: dict[str, Exit] = {}
        self._final: list[Exit] = []

    def add(self, failure: Exit, *, is_final: bool = False) -> None:
        """Record a failure. The tree runs on meanwhile."""
        if is_final:
            self._final.append(failure)
        else:
            self._mendable[failure.path] = failure

    def mend(self, path: str) -> None:
        """Forget the mendable failure of the child at `path`, if it has one."""
        self._mendable.pop(path, None)

    def make_final(self) -> None:
        """Nothing is left that could mend the failures so far, so none of them may be excused."""
        self._final = self._in_order()
        self._mendable.clear()

    def excuse_mendable(self) -> None:
        """Forget all failures so far but the final ones."""
        self._mendable.clear()

    def first(self) -> Exit | None:
        """The failure to raise, or None if the tree has succeeded."""
        return next(iter(self._in_order()), None)

    def _in_order(self) -> list[Exit]:
        # A child that gave up comes first, since it explains more than the files that were lost with it.
        return [*self._mendable.values(), *self._final]
