"""What must hold of a simulated job. Each check looks at the ranks' own states, and not at the roster's."""

from typing import NamedTuple


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


class Model(NamedTuple):
    """A stand-in for one rank's synced weights: a hash of their history, and the batches in them."""

    weights: int
    # For each replica, how many of its batches have been trained on.
    trained: tuple[int, ...]

    def including(self, work):
        """`work` maps replicas to ranges of their batches."""
        trained = list(self.trained)
        for replica, batches in work.items():
            require(batches.start == trained[replica], f"replica {replica} lost or repeated a batch")
            trained[replica] = batches.stop
        return Model(hash((self.weights, *trained)), tuple(trained))


class Checks:
    def __init__(self, world):
        self._world = world
        self._models = {}

    def forget_versions(self):
        """A new controller numbers its quorums from 1."""
        self._models.clear()

    def _live_holders(self):
        return [
            attempt
            for attempt in self._world.attempts.values()
            if attempt.is_alive and not attempt.is_released and attempt.version is not None
        ]

    def holds(self, rank, progress):
        """A rank has taken this progress as its own."""
        known = self._models.setdefault((progress.version, rank.number), rank.model)
        require(known == rank.model, f"two replicas hold different states as {progress.version}")
        for replica, trained in enumerate(rank.model.trained):
            position = progress.positions.get(replica)
            require(trained == (position.batches if position else 0), "the place in the data is wrong")

    def builds_on(self, before, after):
        """A sync, or with no `before` a founding, is about to make the version `after`."""
        for attempt in self._live_holders():
            is_passed_over = attempt.version < after and (before is None or attempt.version > before)
            require(
                not is_passed_over, f"replica {attempt.replica}'s {attempt.version} was lost while it lives"
            )

    def is_ended(self, attempt):
        """The roster has ordered this attempt to go. It cannot know of deaths that are yet to be reported."""
        if attempt.version is None or attempt.has_tried_to_save or not attempt.is_alive:
            return
        world, step = self._world, attempt.synced_step
        others = [
            each for each in world.attempts.values() if each is not attempt and each.version is not None
        ]
        # A sync that one rank has committed is bound to commit on the others of its replica.
        steps = [rank.machine.progress.synced_step for each in others for rank in each.ranks]
        is_safe = step <= max([*steps, *world.disk, world.step_of_last_try_at_saving])
        require(is_safe, f"replica {attempt.replica} was ended as the last holder of step {step}, unsaved")

    def succeeded(self):
        """The job has ended with status 0."""
        world = self._world
        newest = max(world.disk, default=0)
        if world.shape.save_every:
            require(newest >= world.roster.step, f"status 0, but step {world.roster.step} is not saved")
        if world.roster.is_stopping and world.roster.ending != "finished":
            return
        require(
            world.roster.step >= world.shape.steps - 2 * (world.shape.breaks is not None),
            f"status 0 at step {world.roster.step}",
        )
        require(0 in world.epilogues, "status 0, but replica 0 did not run the code after the loop")
        require(len(set(world.epilogues.values())) == 1, "the replicas ended with different models")
        if world.shape.save_every:
            require(world.disk[newest].models == world.epilogues[0], "the last save is not the final model")

    def failed(self, why):
        """A job may fail only if its disk did, or if every copy of some step was destroyed.

        Or it was stopped just as it finished, and so could not bring replica 0 back.
        """
        is_cut_short = self._world.roster.is_stopping and "after the training loop" in why
        require(self._world.has_excuse or is_cut_short, f"the job failed needlessly: {why}")
