"""Deciding when a replica that stays slow should get new hosts. It does no I/O, and is told the time.

An eviction costs the job a replica until the new hosts have healed, and gains nothing if the cause is the
replica's own code or data. So it takes all of these:

1. The replica has been slow for `Timeouts.slow` without a break.
2. The job is whole, and can spare it. So only one goes at a time, and the others hold the state.
3. Enough of the job is left to make up for the time that new hosts took before.
4. If this replica was evicted before, that helped: it has since been fast for as long as in the first rule.
5. The job has evictions left.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class JobOutlook(NamedTuple):
    """What an eviction depends on in the job, at the moment of one review."""

    # The replicas that have an attempt running, and those of them that are in the quorum.
    replicas: Collection[int]
    members: Collection[int]
    can_spare_one: bool
    step: int
    # None if the job has not said when it will end.
    steps_left: float | None


class _Sighting(NamedTuple):
    """When something was seen, and the job's step by then. Two of them give the job's pace."""

    time: float
    step: int


@dataclass
class _Conduct:
    """One replica's record, across its attempts."""

    # Since when it has been out of the quorum, slow or fast. Each is None while it is not.
    away_since: float | None = None
    slow_since: _Sighting | None = None
    fast_since: float | None = None
    # It has been evicted, and has yet to show that this helped (rule 4).
    is_on_trial: bool = False


class Evictions:
    """One job's record of slow replicas.

    A replica may be slow for `patience` seconds, and at most `allowed` are evicted in all.
    """

    def __init__(self, patience: float, allowed: int) -> None:
        self._patience = patience
        self._left = allowed
        self._conduct: dict[int, _Conduct] = {}
        # The longest that any replica has been away, which is what new hosts are expected to take.
        self._absence = 0.0

    def review(self, now: float, job: JobOutlook, shares: Mapping[int, float]) -> tuple[int, float] | None:
        """Returns the replica to evict, and for how many seconds it has been slow.

        `shares` has those that were slow since the last review, each with the share of the time that it cost.
        """
        for replica in job.replicas:
            self._observe(replica, _Sighting(now, job.step), replica in job.members, replica in shares)
        if not (self._left and job.can_spare_one):
            return None
        for replica in sorted(shares, key=shares.__getitem__, reverse=True):
            conduct = self._conduct[replica]
            since = conduct.slow_since
            if since is None or conduct.is_on_trial or now - since.time < self._patience:
                continue
            seconds_left = math.inf
            if job.steps_left is not None and job.step > since.step:
                seconds_left = job.steps_left * (now - since.time) / (job.step - since.step)
            # Rule 3 weighs the seconds that a fast replica would save against those that its absence costs.
            gain = shares[replica] * (seconds_left - self._absence)
            if gain > self._absence / len(job.members):
                self._left -= 1
                self._conduct[replica] = _Conduct(away_since=now, is_on_trial=True)
                return replica, now - since.time
        return None

    def _observe(self, replica: int, now: _Sighting, is_member: bool, is_slow: bool) -> None:
        """Bring a replica's record up to date with how it is now."""
        conduct = self._conduct.setdefault(replica, _Conduct())
        if conduct.away_since is not None:
            self._absence = max(self._absence, now.time - conduct.away_since)
        if is_member:
            conduct.away_since = None
        elif conduct.away_since is None:
            conduct.away_since = now.time

        if not (is_member and is_slow):
            conduct.slow_since = None
        elif conduct.slow_since is None:
            conduct.slow_since = now

        if is_slow or not is_member:
            conduct.fast_since = None
        elif conduct.fast_since is None:
            conduct.fast_since = now.time
        elif now.time - conduct.fast_since >= self._patience:
            conduct.is_on_trial = False
