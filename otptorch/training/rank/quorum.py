"""One ratified quorum, as a rank sees it: everything that waits on a peer is tied to it."""

import threading
from collections.abc import Callable, Sequence


class Dissolved(ConnectionError):
    """A wait for a peer was cut short, because its quorum has ended."""

    def __init__(self) -> None:
        super().__init__("the quorum was dissolved")


class Quorum:
    """Its methods may be called from any thread."""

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
        with self._lock:
            self.is_dissolved = True
            while self._actions:
                action = self._actions.pop()
                action()
