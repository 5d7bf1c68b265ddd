"""What a hand-written training loop sees of its job."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import Dataset

from otptorch.runtime.link import current_link
from otptorch.training.loop.data import Cursor, can_read_ahead
from otptorch.training.loop.driver import Driver
from otptorch.training.loop.loader import ShardedLoader
from otptorch.training.protocol.progress import Position
from otptorch.training.rank.devices import choose_device, require_gpus
from otptorch.training.rank.roster_client import report_warnings
from otptorch.training.settings import RankSettings
from otptorch.training.state.state import State
from otptorch.tree.exits import Shutdown

T = TypeVar("T")

_IDLE_TURNS = 1000


class Replica:
    """One rank's view of its replica. A TrainingJob passes it to your function, in each attempt.

    index, count   which replica this is, and how many the job has
    rank, size     which rank of the replica this is, and how many it has
    attempt        1 for the replica's first start
    """

    def __init__(self, settings: RankSettings) -> None:
        identity = current_link().identity
        self.index, self.count = settings.replica, settings.replicas or 1
        self.rank, self.size, self.attempt = identity.rank, identity.size, identity.attempt
        self._settings = settings
        self._managed: Driver | None = None

    @property
    def device(self) -> torch.device:
        """This rank's GPU, made current, or the CPU in a job that is not meant for GPUs."""
        return choose_device(self._settings.gpus)

    @property
    def steps_done(self) -> int:
        """The job's optimizer steps so far, including those from before this attempt."""
        return self._driver.state.progress.step

    @property
    def _driver(self) -> Driver:
        if self._managed is None:
            raise RuntimeError("Call replica.manage(model, optimizer) before the training loop.")
        return self._managed

    def manage(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, **stateful: Any) -> None:
        """Name the state to sync, heal and save. Keywords need `state_dict` and `load_state_dict`."""
        if not isinstance(model, torch.nn.Module):
            raise TypeError("manage() takes one model first. Put several in a torch.nn.ModuleDict.")
        self._manage([model], optimizer, {"optimizer": optimizer, **stateful})

    def _manage(self, parts: Sequence[torch.nn.Module], optimizer: Any, stateful: dict[str, Any]) -> Driver:
        if self._managed:
            raise RuntimeError("manage() was already called. Pass all the state in one call.")
        require_gpus(self._settings.gpus)
        for name, each in stateful.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise TypeError(
                    f"manage(): {name} has no state_dict() and load_state_dict(). Wrap it in a class."
                )
        state = State(parts, stateful, self._settings.sync)
        if not state.trained:
            raise ValueError("manage(): the model has no parameter that requires a gradient.")
        if self.size > 1 and not dist.is_initialized():
            raise RuntimeError(
                f"This replica has {self.size} ranks. Call torch.distributed.init_process_group(), and wrap "
                "the model in DDP or FSDP, before manage()."
            )
        self._managed = Driver(self._settings, state, optimizer)
        return self._managed

    def loader(
        self, dataset: Dataset[Any], batch_size: int, *, shuffle: bool = True, seed: int = 0, **options: Any
    ) -> ShardedLoader:
        """A DataLoader over this rank's share of the dataset, for `batches`. Options go to DataLoader.

        Every rank of the job gets the same number of whole batches; the remainder of an epoch is left out.
        """
        part, parts = self.index * self.size + self.rank, self.count * self.size
        return ShardedLoader(dataset, batch_size, part, parts, seed if shuffle else None, **options)

    def steps(self, total: int) -> Iterator[int]:
        """Like `range(total)`, but it starts where the job is, and syncs, heals and saves between turns."""
        driver = self._fresh_loop()
        idle_turns = 0
        while driver.boundary(total):
            yield self.steps_done
            idle_turns = idle_turns + 1 if driver.is_mid_step else 0
            if idle_turns > _IDLE_TURNS:
                raise RuntimeError(
                    "replica.steps() moves on only when replica.step() is called. To accumulate gradients, "
                    "put a loop over microbatches inside each turn."
                )

    def batches(
        self, source: Iterable[T], *, steps: int | None = None, epochs: int | None = None
    ) -> Iterator[T]:
        """Like `steps`, but it yields this replica's batches, from where it last committed.

        It ends after `steps` steps, or when any replica has read `epochs` epochs; with neither, one epoch.
        """
        driver = self._fresh_loop()
        batches = self._read(source, 1 if steps is None and epochs is None else epochs)
        while driver.boundary(steps):
            batch = list(itertools.islice(batches, 1))
            if driver.ranks.tally(not batch)[0]:
                driver.finish()
                return
            yield batch[0]

    def _read(self, source: Iterable[T], epochs: int | None) -> Iterator[T]:
        driver = self._driver
        early: list[Cursor] = []
        if can_read_ahead(source):
            driver.read_ahead = lambda batches: early.append(Cursor(source, epochs, Position(batches)))

        def read() -> Iterator[T]:
            """A generator, so that the position is looked up only once we have joined."""
            start = driver.state.progress.positions.get(self.index, Position())
            if early and not early[0].skip_to(start.batches):
                early.clear()
            driver.cursor = early.pop() if early else Cursor(source, epochs, start)
            yield from driver.cursor

        return read()

    def _fresh_loop(self) -> Driver:
        if self._driver.is_over:
            raise RuntimeError(
                "Training is over. Use one loop for all of it: replica.batches(loader, epochs=N)."
            )
        return self._driver

    def average_gradients(self, loss: torch.Tensor | float | None = None) -> None:
        """With EveryStep, average now, so that clipping sees what DDP's would. Otherwise `step` does it."""
        self._in_loop().check(loss)

    def step(self, loss: torch.Tensor | float | None = None) -> bool:
        """Takes the place of `optimizer.step()`. False if the optimizer was not stepped.

        That happens when the loss or the gradients are not finite, or this replica has to heal first.
        Step a scheduler either way, or this replica's learning rate would fall behind the others'.
        """
        return self._in_loop().step(loss)

    def finish(self) -> None:
        """After a `break`: end the whole job's training, with a last sync and save."""
        self._driver.finish()

    def _in_loop(self) -> Driver:
        if not self._driver.is_mid_step:
            raise RuntimeError(
                "Take one step in each turn of `for ... in replica.steps()` or `replica.batches()`."
            )
        return self._driver


def run(function: Callable[[Replica], object], settings: RankSettings) -> None:
    """Run one rank of a job whose workload is a function."""
    report_warnings()
    replica = Replica(settings)
    try:
        function(replica)
    except (SystemExit, Shutdown) as exit:
        # This is no failure, so nothing restarts us. We may be the last to hold the state.
        if replica._managed and not getattr(exit, "code", None):
            replica._managed.leave()
        raise
    if replica._managed:
        replica.finish()
    if dist.is_initialized():
        dist.destroy_process_group()
