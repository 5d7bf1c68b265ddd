"""What must hold of a simulated job. Each check looks at the ranks' own states, and not at the roster's."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Violation(AssertionError):
    """An invariant of the protocol does not hold."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Model(NamedTuple):
    """A stand-in for one rank's synced weights: a hash of their history, and the data in them."""

    weights: int
    # Positions in the sequence of samples, or else pairs of a shard and the number of a batch in it.
    trained: frozenset = frozenset()
    # How many averages it has taken, and the calls that have been made to it since it was founded.
    updates: int = 0
    calls: tuple = ()
    # A number for a bit that has flipped in it, or 0.
    flaw: int = 0

    @property
    def training(self):
        """What training alone has made of it, without its calls and its flaw."""
        return self.weights, self.trained, self.updates

    def including(self, work):
        """`work` lists what each replica has computed."""
        items = [item for each in work for item in each]
        trained = self.trained.union(items)
        require(len(trained) == len(self.trained) + len(items), "a sample was trained on twice")
        return Model(hash((self.weights, trained)), trained, self.updates + 1, self.calls, self.flaw)


def trained_in(place):
    """What a place says has been trained on."""
    gaps = {position for start, stop in place.gaps for position in range(start, stop)}
    batches = {(number, batch) for number, shard in place.shards.items() for batch in range(shard.batches)}
    return set(range(place.frontier)) - gaps | batches


@dataclass
class MeetingOutcome:
    """The results that a meeting's first replica was told, the roster that told it, and all who have them."""

    results: tuple
    roster: object
    witnesses: list = field(default_factory=list)


class Checks:
    """The world calls a method at each event that an invariant bears on. Each raises Violation."""

    def __init__(self, world):
        self._world = world
        # The first model seen for each version and rank, and the first dealing for each quorum and version.
        self._models = {}
        self._dealings = {}
        # By a meeting's name and version: its outcome, and who was last given each of its parts.
        self._outcomes = {}
        self._workers = {}
        # Steps whose every copy died, and which nobody has done again since.
        self._destroyed_steps = set()

    def forget_versions(self):
        """A new controller numbers its quorums from 1."""
        self._models.clear()
        self._dealings.clear()
        self._outcomes.clear()
        self._workers.clear()

    def _live_holders(self):
        return [
            attempt
            for attempt in self._world.attempts.values()
            if attempt.is_alive and not attempt.is_released and attempt.version is not None
        ]

    def holds(self, rank, progress):
        """A rank has taken this progress as its own."""
        self._destroyed_steps.discard(progress.synced_step)
        key = progress.version, rank.number
        if key not in self._models:
            self._models[key] = rank.model
            require(rank.model.trained == trained_in(progress.place), "the place in the data is wrong")
            self._check_step_is_fixed(rank.model, progress)
        # The calls that are due with a version are made a little later.
        if self._models[key].training != rank.model.training:
            raise Violation(f"two replicas hold different states as {progress.version}")

    def has_called(self, rank):
        """A rank has made the calls to the trainer that were due."""
        expected = tuple(call.number for call in self._world._calls if call.number <= rank.progress.calls)
        # A takeover forgets the calls that no live rank knows of, but a snapshot may still have their effect.
        known = {call.number for call in self._world._calls}
        made = tuple(number for number in rank.model.calls if number in known)
        is_once_each = len(set(rank.model.calls)) == len(rank.model.calls)
        require(made == expected and is_once_each, "a call was made twice, or not at all")

    def works_on(self, rank, attend, part):
        """A rank has been dealt that part of a meeting."""
        before = self._workers.get((attend.name, attend.version, part), rank.attempt)
        require(before is rank.attempt or not before.is_alive, "two replicas did the same part of a meeting")
        self._workers[attend.name, attend.version, part] = rank.attempt

    def has_met(self, rank, attend, results):
        """A rank has been told a meeting's results. All must get the same, unless they are behind."""
        if attend.parts:
            require([each[:1] for each in results] == [b"0", b"1"], "a meeting lacks a part")
        key = attend.name, attend.version
        roster = self._world.roster
        first = self._outcomes.setdefault(key, MeetingOutcome(results, roster))
        # An outcome is lost if its controller dies, and so does every replica that it has told.
        is_lost = first.roster is not roster and not any(each.is_alive for each in first.witnesses)
        if results != first.results and is_lost and not attend.is_behind:
            first = self._outcomes[key] = MeetingOutcome(results, roster)
        require(results == first.results or attend.is_behind, "replicas have different results of a meeting")
        if results == first.results:
            first.witnesses.append(rank.attempt)

    def _check_step_is_fixed(self, model, progress):
        """Under EveryStep, a step's microbatches are the same whatever has happened."""
        shape = self._world.shape
        plan = shape.plan
        if shape.steps_per_round or not plan.per_step:
            return
        step = progress.step + bool(progress.updates)
        if shape.steps_in_turn and plan.end is None and shape.breaks is None:
            updates = 2 * progress.step + len(progress.updates)
            require(model.updates == updates, "an update was made twice, or not at all")
        expected = set(range(step * plan.per_step * plan.batch_size * plan.parts))
        if plan.kind == "stream":
            expected = {
                (n, each) for n in range(plan.shards) for each in range(min(step, shape.shard_size(n)))
            }
        require(model.trained == expected, f"step {step} is not of its own microbatches")

    def syncs(self, quorum, progress):
        """A rank is about to share its header."""
        dealing = progress.place.present, progress.place.absent
        first = self._dealings.setdefault((quorum, progress.version), dealing)
        require(dealing == first, f"the members of quorum {quorum} deal the data differently")

    def builds_on(self, before, after):
        """A sync, or with no `before` a founding, is about to make the version `after`."""
        for attempt in self._world.attempts.values():
            version = attempt.version
            is_passed_over = version is not None and version < after and (before is None or version > before)
            if is_passed_over and attempt.is_alive and not attempt.is_released:
                raise Violation(f"replica {attempt.replica}'s {version} was lost while it lives")

    def compares(self, drift, flaws, agreement):
        """The ranks of one number have compared their states. `flaws` are by replica."""
        sound = [replica for replica, flaw in flaws.items() if not flaw]
        if sound and not drift.is_guess:
            require(list(drift.kept) == sound, "copies of a flaw have outvoted a replica that is right")
        if 2 * len(sound) > len(flaws) and all(agreement.origin(each) == each for each in flaws):
            require(list(drift.kept) == sound and not drift.is_guess, "the majority was not believed")
        require(len({flaws[each] for each in drift.kept}) == 1, "replicas that differ are both kept")

    def is_ended(self, attempt):
        """The roster has ordered this attempt to go.

        It cannot know of deaths that are yet to be reported, nor of a step that nobody has announced.
        """
        if attempt.version is None or attempt.has_tried_to_save or not attempt.is_alive:
            return
        if any(rank.model.flaw for rank in attempt.ranks if rank.model):
            return
        if attempt.is_released:  # It was judged then, and has only been slow to exit.
            return
        world = self._world
        step = min(attempt.synced_step, world.announced_step)
        others = [each for each in world.attempts.values() if each is not attempt]
        # A rank commits a sync, or adopts a heal, only after a vote that binds the others of its replica.
        steps = [rank.machine.progress.synced_step for each in others for rank in each.ranks]
        is_safe = step <= max([*steps, *world.disk, world.step_of_last_try_at_saving])
        require(is_safe, f"replica {attempt.replica} was ended as the last holder of step {step}, unsaved")

    def has_died(self, attempt):
        """An attempt that held a state has died, perhaps with the only copy of its step."""
        step = max(rank.machine.progress.synced_step for rank in attempt.ranks)
        if all(holder.synced_step < step for holder in self._live_holders()):
            self._destroyed_steps.add(step)

    def succeeded(self):
        """The job has ended with status 0."""
        world = self._world
        newest = max(world.disk, default=0)
        if world.shape.save_every:
            # The ranks' own word counts too, so that a roster cannot pass by lowering its step.
            step = max(world.roster.step, world.step_at_ending)
            require(newest >= step, f"status 0, but step {step} is not saved")
        if world.roster.is_stopping and world.roster.ending != "finished":
            return
        require(0 in world.epilogues, "status 0, but replica 0 did not run the code after the loop")
        has_all_data = world.shape.plan.end and world.epilogues[0][0].trained == world.shape.all_data()
        require(
            has_all_data or world.roster.step >= world.shape.steps - 2 * (world.shape.breaks is not None),
            f"status 0 at step {world.roster.step}, with data left",
        )
        require(len(set(world.epilogues.values())) == 1, "the replicas ended with different models")
        if world.shape.save_every:
            saved, final = (
                [each.training for each in models]
                for models in (world.disk[newest].models, world.epilogues[0])
            )
            require(saved == final, "the last save is not the final model")

    def failed(self, why):
        """A job may fail only if its disk did, or if every holder of the state died.

        Or it was stopped before it could bring replica 0 back for the code after the loop. Or every copy of
        its newest step died, and before that step could be done again, the job was stopped, or the replicas
        left with nothing to save.
        """
        world, roster = self._world, self._world.roster
        is_cut_short = roster.is_stopping and "after the training loop" in why
        if roster.step in self._destroyed_steps:
            is_cut_short |= roster.is_stopping and "was not saved" in why
            is_cut_short |= not max(world.disk, default=0) and "state is lost" in why
        require(world.has_excuse or is_cut_short, f"the job failed needlessly: {why}")
