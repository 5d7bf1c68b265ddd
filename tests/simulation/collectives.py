"""A stand-in for the collectives between replicas, with NCCL's worst habits.

A collective ends on each rank by itself, so it can succeed on some and fail on others. A peer's death may
go unnoticed. And when one rank is aborted, the others may finish without an error, holding stale data.
"""

FAILED, STALE = "failed", "stale"


class Collective:
    """One collective among the ranks of one number. `waiting` has those that are blocked in it."""

    def __init__(self, world, replicas):
        self._world = world
        self._replicas = replicas
        self._inputs = {}
        self._is_spoilt = False
        self.waiting = {}

    def enter(self, rank, value, finish):
        """`finish` gets everyone's values by replica, or FAILED, or STALE."""
        self._inputs[rank.replica] = value
        self.waiting[rank] = finish
        rank.collective = self
        if len(self._inputs) == len(self._replicas) and not self._world.is_cut(self._replicas):
            for each in list(self.waiting):
                self._world.soon(self._complete, each)

    def _complete(self, rank):
        if not self._is_spoilt:
            self._end(rank, self._inputs)
        elif self._world.chance.random() < 0.7:  # Otherwise it stays blocked, until it is aborted too.
            self._end(rank, self._world.chance.choice([FAILED, STALE, self._inputs]))

    def abort(self, rank):
        self._is_spoilt = True
        self._end(rank, FAILED)

    def _end(self, rank, result):
        if rank in self.waiting:
            rank.collective = None
            self.waiting.pop(rank)(result)
