"""One attempt of one replica, as the parts of the controller see it."""

from collections.abc import Callable
from dataclasses import dataclass

from otptorch.journal.events import Event
from otptorch.runtime.group import Group
from otptorch.runtime.member import tell_all


@dataclass(eq=False)
class ReplicaAttempt:
    """What the job's parts share about one attempt. Its `group`, in trainers.py, owns the processes."""

    replica: int
    group: Group
    # Journals an event as this replica's.
    record: Callable[[Event], None]
    # Whether the roster has ended it, for being of no more use.
    is_dismissed: bool = False
    # When it was dealt a fatal fault, which may not have taken effect yet.
    doomed_at: float | None = None

    @property
    def is_doomed(self) -> bool:
        return self.doomed_at is not None

    def tell(self, message: object) -> None:
        """Send a message to all of its ranks."""
        tell_all(self.group.members, message)
