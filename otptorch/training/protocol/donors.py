"""The roster's choice of a donor for each joiner. It changes no entry, and the roster gives the orders."""

from collections import Counter
from collections.abc import Iterable, Sequence

from otptorch.training.protocol import messages
from otptorch.training.protocol.replica_entry import ReplicaEntry

# A donor that trains holds a copy of its optimizer for each joiner. Further ones heal at a sync.
_JOINERS_AT_ONCE = 2


class DonorChoice:
    """Hands out donors for some new heals, and counts each choice toward that donor's load.

    The heals that `entries` are in the middle of count too. `replicas` is the size of the job.
    """

    def __init__(self, entries: Iterable[ReplicaEntry], replicas: int) -> None:
        tasks = (entry.task for entry in entries)
        self._load = Counter(task.donor for task in tasks if isinstance(task, messages.Heal))
        self._replicas = replicas

    def among_training(self, joiner: ReplicaEntry, holders: Sequence[ReplicaEntry]) -> ReplicaEntry | None:
        """One of these holders, which train on meanwhile. None if all have their fill of joiners."""
        return self._choose(joiner, holders, most_joiners=_JOINERS_AT_ONCE)

    def among_waiting(self, joiner: ReplicaEntry, holders: Sequence[ReplicaEntry]) -> ReplicaEntry | None:
        """One of these holders, which wait for the roster. None if all are serving.

        Each serves one joiner, who then serves too. So the holders double with every copy.
        """
        return self._choose(joiner, holders, most_joiners=1)

    def _choose(
        self, joiner: ReplicaEntry, holders: Sequence[ReplicaEntry], most_joiners: int
    ) -> ReplicaEntry | None:
        def cost(donor: ReplicaEntry) -> tuple[bool, int, int]:
            # The last donor may be one that this joiner cannot reach.
            has_failed_before = donor.replica == joiner.last_donor
            distance = (donor.replica - joiner.replica) % self._replicas
            return has_failed_before, self._load[donor.replica], distance

        free = (holder for holder in holders if self._load[holder.replica] < most_joiners)
        donor = min(free, key=cost, default=None)
        if donor:
            self._load[donor.replica] += 1
        return donor
