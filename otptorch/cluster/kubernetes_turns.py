"""Keeping allocations of several pods from waiting for each other's nodes for ever.

Kubernetes places pods one by one, so two allocations can each get half of their nodes. Within a run they
take turns. Runs cannot see each other, so an allocation that holds only some of its nodes gives them back
after a while, and the run then pauses to let others' pods take them. That while is random, so that two runs
do not give way together. It doubles each time, so that a large allocation can still collect its nodes one
by one on a busy cluster.
"""

import random

import trio

# kube-scheduler tries a waiting pod again within 10 s of a node's becoming free.
_PAUSE_SECONDS = 15.0


class Turns:
    """The turns of one run in one namespace. Hold `lock` while an allocation's pods are made and placed."""

    def __init__(self) -> None:
        self.lock = trio.Lock()
        # How long the next allocation lets pass, once the pods that gave way are gone.
        self.pause = 0.0
        self._times_given_way = 0
        self._random = random.Random()  # Not the module's, which two runs may have seeded alike.

    @property
    def is_wanted(self) -> bool:
        """Whether another allocation is waiting for its turn."""
        return self.lock.statistics().tasks_waiting > 0

    def patience(self, timeout: float) -> float:
        """Seconds for which an allocation may hold some of its nodes, and gain no other."""
        return timeout * 2.0**self._times_given_way * self._random.uniform(1, 1.5)

    def gave_way(self, timeout: float) -> None:
        """An allocation has given its nodes back, so the next one pauses first, and is more patient."""
        self._times_given_way += 1
        self.pause = min(timeout, _PAUSE_SECONDS)

    def placed(self) -> None:
        """An allocation has got all its nodes, so the patience starts from the beginning."""
        self._times_given_way = 0
        self.pause = 0.0
