"""One ratified quorum, as a rank sees it: everything that waits on a peer is tied to it."""

import threading
from collections.abc import Callable, Sequence


class Dissolved(ConnectionError):
    """A wait for a peer was cut short, because its quorum has ended."""

    def __init__(self) -> None:
        super().__init__("the quorum was dissolved")


class Quorum:
    """It stands until `dissolve`, which runs the actions that abort waits. Any thread may use it."""

    def __init__(self, number: int, replicas: Sequence[int] = ()) -> None:
        self.number = number
        # Replica numbers, in the order of TorchFT's replica ranks.
        self.replicas = replicas
        self.is_dissolved = False
        self._lock = threading.RLock()
        self._actions: list[Callable[[], None]] = []

    def on_dissolve(self, action: Callable[[], None]) -> None:
        """Have `action` called when the quorum is dissolved, or now if it has been."""
        with self._lock:
            if self.is_dissolved:
                action()
            else:
                self._actions.append(action)

    def dissolve(self) -> None:
        """End it, and call each action once, the latest first."""
        with self._lock:
            self.is_dissolved = True
            while self._actions:
                action = self._actions.pop()
                action()


class QuorumNews:
    """Keeps the `quorum` that a rank is in, and dissolves it when the roster says so.

    That news comes on the link's thread, and can overtake another thread's reading of the quorum's beginning.
    So it is remembered, and a quorum that has ended already is dissolved as it is entered.
    """

    def __init__(self) -> None:
        self.quorum = Quorum(0)
        self._changed = threading.Condition()
        self._dissolved_up_to = 0

    def enter(self, number: int, replicas: Sequence[int]) -> None:
        with self._changed:
            self.quorum = Quorum(number, replicas)
            if number <= self._dissolved_up_to:
                self.quorum.dissolve()

    def dissolve(self, number: int) -> None:
        """The roster has ended the quorum of this number, and so all earlier ones."""
        with self._changed:
            self._dissolved_up_to = max(self._dissolved_up_to, number)
            if self.quorum.number <= self._dissolved_up_to:
                self.quorum.dissolve()
            self._changed.notify_all()

    def wait_until_dissolved(self, number: int, seconds: float) -> None:
        """Wait, for at most `seconds`, until the roster has said that this quorum has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._dissolved_up_to >= number, seconds)
