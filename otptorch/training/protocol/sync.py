"""What replicas tell each other at a sync, and the conclusions that each of them draws alike.

Every member of a quorum sends the others a `Header`. An `Agreement` is a pure function of those, so the
members need no further message to agree on who counts in the average, which step it makes, who saves, and
whether the quorum or the job ends with it. committing.py has the order of a sync's collectives.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import Struct

from otptorch.training.protocol.drift import camps_of
from otptorch.training.protocol.pacing import LANES_FOR_EACH, SharedWork
from otptorch.training.protocol.place import Place, Plan, Position, Reading
from otptorch.training.protocol.progress import Ending, Optimizers, Progress, Version
from otptorch.training.protocol.sums import WeightedSums, means_by_step

# A step, a name, the weighted sum of what was logged under it, and the sum of the weights.
LoggedSum = tuple[int, str, float, float]

NO_STEP = (
    "the job has ended without one step. Call replica.manage(model, optimizer), and then replica.step(loss) "
    "in each turn of `for step in replica.steps(N)` or `for batch in replica.batches(loader)`"
)


class UnfitLoop(Exception):
    """The loop is written so that replicas would come to differ. The message has the corrected call."""


class Header(Struct, frozen=True, array_like=True):
    """What one replica tells the others at a sync."""

    step: int
    # How much work of its own it puts into the average. 0 if it has none.
    weight: int = 0
    # Whether it has reached the end of its loop.
    finishes: bool = False
    # Whether its loop has missed turns, because there was no data for it.
    idles: bool = False
    # What the roster has asked of it. One replica that has heard is enough for all to act.
    leaves: bool = False
    stops: bool = False
    regroups: bool = False
    saves: bool = False
    reading: Reading = Reading()
    # Under EveryStep: whether it has the first microbatch, and whether nobody may take this step because
    # its gradients were not finite.
    leads: bool = False
    spoils: bool = False
    # Where optimizers are stepped in turn: the updates of this step so far, and the optimizers that this
    # sync is for, if not all. For none, the sync only ends the step.
    updates: tuple[Optimizers, ...] = ()
    optimizers: Optimizers | None = None
    # Under Streaming DiLoCo: whether it wants all fragments averaged, because it may take no further step.
    is_whole: bool = False
    # The number of the last call to the trainer that it has heard of.
    calls: int = 0
    # Whether its loop has ever called `replica.step`.
    has_stepped: bool = False
    # Its microseconds for a microbatch, or 0 if that is not known. See pacing.py.
    pace: int = 0
    # The machine leaves the rest, apart from `origin`, to the rank.
    # What the replica has logged, and the scales of an exact sum.
    logged: tuple[LoggedSum, ...] = ()
    scales: bytes = b""
    # A bit for each parameter, which is set if it has a gradient here, or has changed in this round.
    used: bytes = b""
    # The same for those whose gradient is sparse.
    sparse: bytes = b""
    # A checksum of its optimizers' settings.
    settings: int = 0
    # Whether its loop may change those by its own loss, so that settings which differ are no accident.
    has_own_schedule: bool = False
    # A checksum of a slice of its state, if that must equal the others'. See drift.py.
    checksum: int | None = None
    # Whose state it has a copy of, if it has healed since its last sync. See `Progress.origin`.
    origin: int | None = None
    # Under EveryStep: a checksum of the settings that its last update was made with, if it made that one.
    last_settings: int | None = None
    # Whether a gradient that it sent during the backward pass has changed since, so that the sum is wrong.
    misses: bool = False
    # Whether it could send gradients during the next backward pass, and if none were sent during this one,
    # the order in which they were ready.
    overlaps: bool = False
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Agreement:
    """The headers of a whole quorum, by replica, and all that follows from them."""

    headers: Mapping[int, Header]
    is_every_step: bool

    @cached_property
    def plan(self) -> Plan | None:
        """How the data is being read, as the first replica that reads any has it."""
        return next((header.reading.plan for header in self.headers.values() if header.reading.plan), None)

    @property
    def is_dealt(self) -> bool:
        """Whether the replicas offer sums over microbatches, and not means of their own."""
        return self.is_every_step and self.plan is not None and self.plan.per_step > 0

    @property
    def _has_miss(self) -> bool:
        return any(header.misses for header in self.headers.values())

    @property
    def is_postponed(self) -> bool:
        """Whether the sync must be done again in a new quorum, although nothing has failed.

        In a round, a joiner has the state that the sync would make stale, so it gets in first. With
        microbatches, a wrong sum has overwritten the gradients, so they must be computed again.
        """
        if self.is_every_step:
            return self.is_dealt and self._has_miss
        return any(header.regroups for header in self.headers.values())

    @cached_property
    def comparable(self) -> list[list[int]]:
        """Groups of replicas whose states must be equal now.

        Under EveryStep the loop's own code may change the weights, so they must be at the same place in it.
        """
        groups: dict[object, list[int]] = defaultdict(list)
        for replica, header in sorted(self.headers.items()):
            if header.checksum is None:
                continue
            if not self.is_every_step:
                groups[None].append(replica)
            elif not header.idles:
                groups[header.step, header.finishes, header.updates, header.optimizers].append(replica)
        return [peers for peers in groups.values() if len(peers) > 1]

    def compares_all(self, saved_step: int, save_every: int | None) -> bool:
        """Whether the replicas must compare their whole states before they average."""
        if not self.comparable or self._has_unequal_updates:
            return False
        # A flaw in a copy would outlast its discovery. And once it is forgotten that a joiner's state is a
        # copy, the joiner and its donor could outvote a replica that is right.
        is_copied = self.ends_quorum or self._is_save_due(self.step, saved_step, save_every)
        has_new_copy = any(header.origin is not None for header in self.headers.values())
        has_difference = any(
            self.headers[each].checksum != self.headers[peers[0]].checksum
            for peers in self.comparable
            for each in peers
        )
        return has_difference or is_copied or has_new_copy or self.is_spoilt

    def origin(self, replica: int) -> int:
        """The replica that this one's state comes from: itself, unless it has just healed."""
        origin = self.headers[replica].origin
        return replica if origin is None else origin

    @property
    def _has_unequal_updates(self) -> bool:
        """Whether the replicas have made their last update with different settings, so now differ."""
        return len({header.last_settings for header in self.headers.values()} - {None}) > 1

    @cached_property
    def _settings(self) -> dict[int, int]:
        """The checksum of the optimizers' settings, for each replica whose loop has missed no turn."""
        settings = {}
        for replica, header in self.headers.items():
            if self.is_aligned(replica) and not header.idles:
                settings[replica] = header.settings
        return settings

    @cached_property
    def _outvoted(self) -> set[int]:
        """Replicas whose optimizers' settings have come to differ from the majority's by accident."""
        majority = max(camps_of(self._settings), key=len, default=[])
        is_by_design = any(header.has_own_schedule for header in self.headers.values())
        if is_by_design or 2 * len(majority) <= len(self._settings):
            return set()
        return self._settings.keys() - majority

    @property
    def dissenters(self) -> list[int]:
        """Replicas that should have had the leader's settings, and must take them."""
        leaders = self.headers[self.leader].settings
        return [replica for replica, settings in self._settings.items() if settings != leaders]

    @property
    def keeps_early_sums(self) -> bool:
        """Whether what was summed before the headers is right. Every replica counted once in it."""
        has_equal_weights = len({header.weight for header in self.headers.values()}) == 1
        return not self._has_miss and (self.is_dealt or has_equal_weights)

    @property
    def is_void(self) -> bool:
        """Under EveryStep, a replica that has finished cannot take this step, so nobody may."""
        return self.is_every_step and self.ending == "finished"

    @property
    def is_spoilt(self) -> bool:
        """Whether all skip this step. Leaving out one bad microbatch would make it depend on the dealing."""
        return not self.is_void and any(header.spoils for header in self.headers.values())

    @property
    def is_whole(self) -> bool:
        """Under Streaming DiLoCo: whether this sync averages all fragments."""
        return any(header.is_whole for header in self.headers.values())

    @cached_property
    def contributors(self) -> list[int]:
        """The replicas whose work goes into the average. If there are none, nothing is averaged."""
        if self.is_void or self.is_spoilt:
            return []
        return sorted(replica for replica, header in self.headers.items() if header.weight)

    @property
    def weights(self) -> dict[int, int]:
        return {replica: self.headers[replica].weight for replica in self.contributors}

    @property
    def buffer_source(self) -> int:
        """The replica whose buffers all take."""
        return next((each for each, header in self.headers.items() if header.leads), self.contributors[0])

    @cached_property
    def ending(self) -> Ending | None:
        if any(header.finishes for header in self.headers.values()):
            return "finished"
        if any(header.stops for header in self.headers.values()):
            return "stopped"
        return None

    @cached_property
    def _last_step(self) -> int:
        return max(header.step for header in self.headers.values())

    @cached_property
    def step(self) -> int:
        """The step that this sync commits."""
        if self.has_updates:
            return self._last_step + 1
        if not self.is_every_step or self.is_void:  # A round's steps have been counted as they were taken.
            return self._last_step
        has_no_data = self.plan is not None and not any(each.reading.drawn for each in self.headers.values())
        if has_no_data:
            return self._last_step
        return self._last_step + 1

    @property
    def has_updates(self) -> bool:
        """Whether some optimizer has been stepped in this step already."""
        return any(header.updates for header in self.headers.values())

    @cached_property
    def left_behind(self) -> set[int]:
        """Replicas whose loops have missed a turn, and with it their clipping, their schedule and the like.

        Their work counts, but they do not take the result. They heal from one that has not missed it.
        """
        idle = {replica for replica, header in self.headers.items() if header.idles}
        if self.ending == "finished":
            return set()
        if len(idle) < len(self.headers):
            return idle
        return {replica for replica in idle if self.headers[replica].step < self._last_step}

    @property
    def ends_quorum(self) -> bool:
        """Whether the members must ask the roster for a new quorum before their next sync."""
        has_change = any(header.regroups or header.leaves for header in self.headers.values())
        return has_change or bool(self.ending or self.left_behind)

    @property
    def trains_on_without_quorum(self) -> bool:
        """Whether the quorum ends only to let a joiner in, for whom the next step need not wait."""
        has_leaver = any(header.leaves for header in self.headers.values())
        return self.ends_quorum and self.is_dealt and not (has_leaver or self.ending or self.left_behind)

    def is_aligned(self, replica: int) -> bool:
        """Whether that replica's loop has taken one turn for each step, so that its schedule is right."""
        header = self.headers[replica]
        if self.is_void:
            return header.finishes
        return header.step == self._last_step

    @property
    def writer(self) -> int:
        """The replica that saves, if a checkpoint is due."""
        headers = self.headers
        takers = headers.keys() - self.left_behind
        return min(takers, key=lambda each: (-headers[each].step, headers[each].leaves, each))

    @cached_property
    def leader(self) -> int:
        """The replica whose settings all take, and at the end its objects. Its loop has missed no turn."""

        def rank(replica: int) -> tuple[bool, int, bool, bool, int]:
            header = self.headers[replica]
            return (
                not self.is_aligned(replica),
                -header.step,
                header.idles,
                replica in self._outvoted,
                replica,
            )

        return min(self.headers, key=rank)

    def check_loops(self, replica: int, place: Place) -> None:
        """Raise UnfitLoop if that replica's loop must not go on. `place` is as of the sync before."""
        headers = self.headers.values()
        has_run_through = all(header.idles and not header.has_stepped for header in headers)
        if has_run_through and self.contributors and not place.step:
            raise UnfitLoop(NO_STEP)
        if self._has_unequal_updates:
            raise UnfitLoop(
                "it changes the learning rate by a replica's own loss just before replica.step(), so the "
                "replicas differ. Call scheduler.step(replica.mean(loss)), or step the scheduler afterwards"
            )
        ours, theirs = self.headers[replica], self.headers[self.leader]
        is_comparable = not (self.is_void or ours.idles or theirs.idles)
        if ours.updates != theirs.updates or (is_comparable and ours.optimizers != theirs.optimizers):
            raise UnfitLoop(
                f"it steps other optimizers than replica-{self.leader} does. Decide that from the step's "
                "number, or from replica.mean(loss), and not from a replica's own loss"
            )

    def objection(self, replica: int, place: Place) -> str | None:
        """Why that replica's data must not be trained on, with the cure. `place` is the last sync's."""
        # A replica that was here before is believed, since it may be the only one to hold the state.
        veteran = min(self.headers, key=lambda each: (each not in place.present, each))
        ours, theirs = self.headers[replica], self.headers[veteran]
        if self._reads_otherwise(ours, theirs):
            return (
                f"it reads its data in another way than replica-{veteran}. Give all replicas the same "
                "dataset, batch size and per_step, and do not derive them from replica.count"
            )
        if (replica != veteran or not place.step) and self._has_same_batches(replica, place):
            return (
                "its source gives every replica the same batches. Use replica.loader(dataset, batch_size), "
                "or give each replica and each shard a share of its own"
            )
        return None

    def _reads_otherwise(self, ours: Header, theirs: Header) -> bool:
        """Whether two replicas cut or deal the data differently, and would lose or repeat samples."""
        first, second = ours.reading.plan, theirs.reading.plan
        if first and second:
            return first.cut != second.cut or (self.is_every_step and first.per_step != second.per_step)
        return self.is_dealt and not self.is_void and first != second

    def _has_same_batches(self, replica: int, place: Place) -> bool:
        """Whether all shards begin with the same batch. It is judged as that replica begins a new one."""

        def openings(positions: Mapping[int, Position]) -> dict[int, int]:
            return {shard: each.opening for shard, each in positions.items() if each.opening}

        known = openings(place.positions)
        if openings(self.headers[replica].reading.positions).keys() <= known.keys():
            return False
        for header in self.headers.values():
            known |= openings(header.reading.positions)
        return len(known) > 1 and len(set(known.values())) == 1

    def logged(self) -> dict[int, dict[str, float]]:
        """The mean of what the replicas have logged, by step and name."""
        sums: WeightedSums[tuple[int, str]] = WeightedSums()
        for header in self.headers.values():
            for step, name, total, weight in header.logged:
                if step <= self.step:
                    sums.add((step, name), total, weight)
        return means_by_step(sums)

    def advance(
        self, before: Progress, version: Version, absent: Sequence[int], save_every: int | None
    ) -> Progress:
        """The progress once this sync has committed. `absent` are the job's replicas outside the quorum."""
        step = self.step
        saved_step = before.saved_step
        if self._is_save_due(step, saved_step, save_every):
            saved_step = step
        calls = before.calls
        if not self.ending:
            heard_by_all = min(header.calls for header in self.headers.values())
            calls = max(calls, heard_by_all)
        return replace(
            before,
            version=version,
            step=step,
            synced_step=step,
            round=before.round + bool(self.contributors),
            saved_step=saved_step,
            ending=self.ending,
            place=self._place_after(before.place, absent),
            updates=(),
            calls=calls,
            origin=None,
        )

    def _is_save_due(self, step: int, saved_step: int, every: int | None) -> bool:
        if every is None or self.ending:  # The roster sees to the last save.
            return False
        is_asked_for = any(header.leaves or header.saves for header in self.headers.values())
        return is_asked_for or step // every > saved_step // every

    def _place_after(self, before: Place, absent: Sequence[int]) -> Place:
        """The place with this sync's data trained on, and dealt among the replicas that stay."""
        if self.is_void:
            return before
        readings = {replica: header.reading for replica, header in self.headers.items()}
        place = before.after(readings, self.step, is_every_step=self.is_every_step)
        present = sorted(replica for replica, header in self.headers.items() if not header.leaves)
        leaving = sorted(replica for replica, header in self.headers.items() if header.leaves)
        paces = {each: self.headers[each].pace / 1e6 for each in present if self.headers[each].pace}
        slowness = self.work_of(place.plan, present).slowness_after(before.slowness, paces)
        return replace(place, present=tuple(present), absent=(*absent, *leaving), slowness=slowness)

    def work_of(self, plan: Plan | None, members: Sequence[int]) -> SharedWork:
        """What is dealt among those replicas: a step's microbatches, a stream's shards or a round's lanes."""
        count = plan.per_step if plan else 0
        if count and plan and plan.kind == "samples" and not self.is_every_step:
            count = LANES_FOR_EACH * len(members)
        return SharedWork(count, members, gives_each_one=not self.is_every_step)
