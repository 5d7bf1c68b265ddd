"""What the integrations need of a replica, beyond what a hand-written loop does.

A framework owns its loop, so it cannot iterate over `steps`. It begins each step by a call, and has its own
loader's batches dealt.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any, TypeVar

import torch

from otptorch.training.loop.data.feeds import Feed
from otptorch.training.loop.replica import Replica
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.settings import EveryStep, RankSettings, Sync
from otptorch.training.state.state import State

T = TypeVar("T")


class FrameworkReplica(Replica):
    """The Replica of a script that uses an integration. All ranks must call the same methods alike."""

    def __init__(self, settings: RankSettings) -> None:
        super().__init__(settings)
        self._is_in_lockstep = False
        # The last step that needs replica 0, and whether the present one does on any of our ranks.
        self._first_needed_until = 0.0
        self._needs_first = False

    # The job.

    @property
    def lanes(self) -> int:
        """How many replicas the job's spec asks for, which fixes its batch. Scaling does not change it."""
        return self._settings.first_replicas

    @property
    def has_peers(self) -> bool:
        """Whether other replicas were training when this attempt began."""
        return self._settings.has_peers

    @property
    def sync(self) -> Sync:
        return self._settings.sync

    @property
    def is_every_step(self) -> bool:
        return isinstance(self.sync, EveryStep)

    @property
    def run_name(self) -> str:
        """A name that is the same in all replicas and attempts of one run of the job."""
        return hashlib.sha256(b"run name" + self._settings.secret).hexdigest()[:12]

    # Where this replica is.

    @property
    def is_managing(self) -> bool:
        return self._managed is not None

    @property
    def has_joined(self) -> bool:
        """Whether it has been given the job's state, or has founded it."""
        return self.is_managing and self._driver.states_taken > 0

    @property
    def is_mid_step(self) -> bool:
        return self._driver.is_mid_step

    @property
    def is_over(self) -> bool:
        return self._driver.is_over

    @property
    def has_finished(self) -> bool:
        """Whether training has run to its end. False in a replica that has left early, as in a drain."""
        return self.is_over and self.state.progress.ending == "finished"

    @property
    def state(self) -> State:
        return self._driver.state

    @property
    def is_writer(self) -> bool:
        """Whether this is the one replica that feeds the loggers and writes the output folder.

        In training, that is the first which had a share of the last step. Before and after, it is replica 0,
        which is sure to run the code after the loop, since it is started again if it dies there.
        """
        if not self.has_joined or self.is_over:
            return self.index == 0
        agreement = self._driver.agreement
        if agreement is None:  # If others were training as we began, one of them is the writer.
            return self.is_first and not self.has_peers
        # A joiner may sit its first step out, and would have no loss of its own to log.
        if agreement.contributors:
            return self.index == agreement.contributors[0]
        return self.is_first

    # Steps.

    def begin_at(self, step: int) -> None:
        """The step that the script has come to by itself, which counts if it is to found the job's state."""
        self._driver.initialise = lambda: step

    def await_promotion(self) -> None:
        """A standby waits here until it is needed."""
        self._driver.await_promotion()

    def begin_step(self, last_step: int | None) -> bool:
        """Sync, heal and save as is due. False if training is over. `last_step` is only for the console."""
        self._driver.last_step = last_step
        self._needs_first = not self._driver.ranks.all(self.steps_done >= self._first_needed_until)
        self._await_those_needed()
        return self._driver.boundary(None)

    def end_round_by(self, step: int) -> None:
        """Under LocalSGD and DiLoCo, sync after that step at the latest. All replicas must say so alike."""
        self._driver.end_round_by(step)

    def keep_lockstep(self, is_kept: bool) -> None:
        """In lockstep, no replica is given another's share of a step. They wait for one that is away."""
        self._is_in_lockstep = is_kept
        self._await_those_needed()

    def need_first_replica(self, until_step: float) -> None:
        """No step up to that one is to be begun without replica 0. One rank may say so alone."""
        self._first_needed_until = max(self._first_needed_until, until_step)

    def _await_those_needed(self) -> None:
        count = self.lanes if self._is_in_lockstep else int(self._needs_first)
        self._driver.await_replicas(count, keeps_share=self._is_in_lockstep)

    def deal(self, feed: Feed) -> Iterator[Any]:
        """As `microbatches`, for a feed that reads the framework's own loader."""
        return self._turns.microbatches(feed, None, self._wrappers)

    @property
    def has_microbatch_waiting(self) -> bool:
        return bool(self._driver.hand.waiting)

    def record(self, **numbers: float) -> None:
        """As `log`, but each microbatch counts the same, whatever its weight."""
        log = self._driver.numbers
        log.add(self.steps_done + 1, log.check(numbers))

    def step_means(self) -> dict[str, float]:
        """The means of what this step has logged: over all replicas, or in a round over our microbatches."""
        driver = self._driver
        by_step: Mapping[int, Mapping[str, float]]
        if driver.is_every_step and driver.agreement:
            by_step = driver.agreement.logged()  # Only rank 0 has these.
        else:
            by_step = driver.numbers.own_means()
        values = defaultdict(list)
        for means in self.gather_ranks(dict(by_step.get(self.steps_done + 1, {}))):
            for name, value in means.items():
                values[name].append(value)
        return {name: fmean(each) for name, each in values.items()}

    # A step of updates in turn, in which each lane's batch is computed by the replica of that number.

    def average_lanes(self, optimizer: torch.optim.Optimizer | None, *, has_batch: bool) -> None:
        """As `average_gradients`. Without a batch, this replica's gradients do not count."""
        driver = self._driver
        driver.check(None, self._bit_of(optimizer), counts=has_batch)
        agreement = None if driver.is_over else driver.agreement
        if agreement and any(lane not in agreement.headers for lane in range(self.lanes)):
            raise UnfitLoop(
                f"with manual optimization, each of its {self.lanes} replicas computes a batch that no other "
                "can, and one has left for good. Resume with that many"
            )

    def skip_update(self) -> None:
        """Step no optimizer on the gradients that have been averaged, so that more can be added to them."""
        self._driver.step(None, 0)

    def close_step(self) -> None:
        """End a step whose updates have come in turn, without waiting for the next `begin_step`."""
        self._driver.close_step()

    # Acting together.

    def gather_ranks(self, value: T) -> list[T]:
        """The value of each of this replica's ranks."""
        return self._driver.ranks.gather(value)

    def share(self, purpose: str, parts: int, work: Callable[[int], T]) -> list[T]:
        """What `work(part)` gave on rank 0 of some replica, for each part.

        The replicas that make this call in the same step, with the same `purpose`, share the parts.
        """
        return self._attendee.share(purpose, parts, work, in_microbatches=True)

    def finish_late(self) -> None:
        """As `finish`, after code that may have changed the model on this replica alone."""
        self._driver.finish(is_late=True)

    def save_now(self) -> None:
        """Save the last whole step as a rescue would, and wait until that is done."""
        self._driver.save_now()
