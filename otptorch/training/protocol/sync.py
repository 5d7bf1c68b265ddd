"""What replicas tell each other at a sync, and the conclusions that each of them draws alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from otptorch.training.protocol.progress import Ending, Position, Progress, Version


class Header(NamedTuple):
    """One replica's part of a sync's first collective. It travels as integers."""

    step: int
    # Whether it has work of its own to put into the average.
    contributes: bool = False
    # Whether it has reached the end of its loop or of its data.
    finishes: bool = False
    # What the roster has asked of it. One replica that has heard is enough for all to act.
    leaves: bool = False
    stops: bool = False
    regroups: bool = False
    saves: bool = False
    # How many batches it has read, or -1 if it has read none in this attempt.
    batches: int = -1
    # The size of the snapshot of its loader that it shares in this sync, if any.
    snapshot_bytes: int = 0


@dataclass(frozen=True)
class Agreement:
    """The headers of a whole quorum, by replica, and all that follows from them."""

    headers: Mapping[int, Header]
    is_every_step: bool

    @property
    def is_postponed(self) -> bool:
        """A joiner has the state of this round, which the sync would make stale. So it gets in first.

        Under EveryStep a joiner has nothing yet, and gets in after the sync.
        """
        return not self.is_every_step and any(header.regroups for header in self.headers.values())

    @property
    def is_void(self) -> bool:
        """Under EveryStep, a replica that has finished cannot take this step, so nobody may."""
        return self.is_every_step and self.ending == "finished"

    @property
    def contributors(self) -> list[int]:
        if self.is_void:
            return []
        return sorted(replica for replica, header in self.headers.items() if header.contributes)

    @property
    def ending(self) -> Ending | None:
        if any(header.finishes for header in self.headers.values()):
            return "finished"
        if any(header.stops for header in self.headers.values()):
            return "stopped"
        return None

    @property
    def ends_quorum(self) -> bool:
        return bool(self.ending) or any(header.regroups or header.leaves for header in self.headers.values())

    def is_aligned(self, replica: int) -> bool:
        """Whether that replica's loop has taken one turn for each step, so that its schedule is right."""
        header = self.headers[replica]
        if self.is_void:
            return header.finishes
        return header.step == max(other.step for other in self.headers.values())

    @property
    def writer(self) -> int:
        """The replica that saves, if a checkpoint is due."""
        headers = self.headers
        return min(headers, key=lambda each: (-headers[each].step, headers[each].leaves, each))

    def advance(
        self, before: Progress, version: Version, snapshots: Mapping[int, bytes], save_every: int | None
    ) -> Progress:
        """The progress once this sync has committed. `snapshots` are those of the replicas' loaders."""
        step = max(header.step for header in self.headers.values())
        if self.is_every_step and not self.is_void:
            step += 1
        return replace(
            before,
            version=version,
            step=step,
            synced_step=step,
            round=before.round + bool(self.contributors),
            saved_step=step if self._is_save_due(step, before.saved_step, save_every) else before.saved_step,
            ending=self.ending,
            positions=self._positions(before.positions, snapshots),
        )

    def _is_save_due(self, step: int, saved_step: int, every: int | None) -> bool:
        if every is None or self.ending:  # The roster sees to the last save.
            return False
        is_asked_for = any(header.leaves or header.saves for header in self.headers.values())
        return is_asked_for or step // every > saved_step // every

    def _positions(
        self, before: Mapping[int, Position], snapshots: Mapping[int, bytes]
    ) -> Mapping[int, Position]:
        positions = dict(before)
        for replica, header in self.headers.items():
            if header.batches >= 0 and not self.is_void:
                earlier = before.get(replica, Position()).snapshot
                positions[replica] = Position(header.batches, snapshots.get(replica, earlier))
        return positions
