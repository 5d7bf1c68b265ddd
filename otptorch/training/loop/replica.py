"""What a hand-written training loop sees of its job."""

import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset

from otptorch.journal.causes import BadData, BadLoop
from otptorch.runtime.link import current_link
from otptorch.training.loop.averaging.accumulation import Wrappers
from otptorch.training.loop.data.feeds import Feed, OwnFeed, SampleFeed, StreamFeed, StreamSource
from otptorch.training.loop.data.loader import SampleLoader
from otptorch.training.loop.data.parts import DataPart, DefaultPart, part_in
from otptorch.training.loop.driver import Driver
from otptorch.training.loop.numbers import as_floats
from otptorch.training.loop.shared import evaluation
from otptorch.training.loop.shared.meetings import Attendee
from otptorch.training.loop.turns import DataTurns
from otptorch.training.protocol import messages
from otptorch.training.protocol.place import UnfitData
from otptorch.training.protocol.progress import Optimizers
from otptorch.training.protocol.sync import NO_STEP, UnfitLoop
from otptorch.training.rank.devices import choose_device, require_gpus
from otptorch.training.rank.roster_client import report_warnings
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings
from otptorch.training.state.optimizers import OptimizerList
from otptorch.training.state.state import State
from otptorch.tree.exits import Shutdown

T = TypeVar("T")

# After so many turns in a row without a step, the loop is taken to lack its call of `replica.step`.
_IDLE_TURNS = 1000
# A rescue begins well within this time, if it does at all.
_RESCUE_SECONDS = 30.0


class Replica:
    """One rank's view of its replica. A `TrainingJob` passes it to your function, at each start.

    Attributes:
        index: Which replica this is, counted from 0.
        count: How many replicas the job had when this attempt began.
        rank: Which rank of the replica this is, counted from 0.
        size: How many ranks the replica has.
        attempt: Which start of the replica this is, counted from 1.
    """

    def __init__(self, settings: RankSettings) -> None:
        identity = current_link().identity
        self.index = settings.replica
        self.count = settings.replicas or 1
        self.rank = identity.rank
        self.size = identity.size
        self.attempt = identity.attempt
        self._settings = settings
        self._managed: Driver | None = None
        # Until a model shows that some ranks split its layers between them, each reads data of its own.
        self._default_part = DefaultPart(self.rank, self.size)
        # The source that `microbatches` was last given, and its feed.
        self._dealt: tuple[object, Feed] | None = None

    @property
    def device(self) -> torch.device:
        """This rank's GPU, made current, or the CPU in a job that is not meant for GPUs."""
        return choose_device(self._settings.gpus)

    @property
    def steps_done(self) -> int:
        """The job's optimizer steps so far, including those from before this attempt."""
        return self._driver.state.progress.step + self._driver.has_updated

    @property
    def is_first(self) -> bool:
        """Whether this is the lowest of the replicas that train now. It changes when that one dies."""
        return self.index == min(self._driver.state.progress.place.present, default=0)

    @property
    def _driver(self) -> Driver:
        if self._managed is None:
            raise RuntimeError("Call replica.manage(model, optimizer) before the training loop.")
        return self._managed

    @cached_property
    def _turns(self) -> DataTurns:
        return DataTurns(self._driver)

    @cached_property
    def _wrappers(self) -> Wrappers:
        return Wrappers(self._driver.state, self.size)

    @cached_property
    def _attendee(self) -> Attendee:
        return Attendee(self._driver, self._settings.timeouts.for_quorum)

    def manage(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        **stateful: Any,
    ) -> None:
        """Name the state to sync, heal and save. Call it once, before the loop.

        With several ranks in a replica, first call `init_process_group` and wrap the model in DDP or FSDP.

        Args:
            model: It must hold everything that an optimizer trains. Put several models in a `ModuleDict`.
            optimizer: One optimizer, or a list. Parameters that you will unfreeze later must be in one from
                the start.
            **stateful: Anything else that has `state_dict` and `load_state_dict`, such as a scheduler. If one
                is a `GradScaler`, `step` unscales, steps and updates it.

        Raises:
            TypeError: An argument is not of those kinds.
            ValueError: No parameter requires a gradient.
            RuntimeError: It was called before, or a replica of several ranks has no process group.

        Example:
            ```python
            replica.manage(model, [muon, adamw], scheduler=scheduler, scaler=scaler)
            ```
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError("manage() takes one model first. Put several in a torch.nn.ModuleDict.")
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
            raise TypeError("manage() takes an optimizer, or a list of them, after the model.")
        as_one = optimizers[0] if len(optimizers) == 1 else OptimizerList(optimizers)
        driver = self._manage([model], optimizers, {"optimizer": as_one, **stateful})
        driver.forbid_other_steps()
        if self.size > 1:
            self._default_part.learn(model, driver.state.name_of, driver.ranks)

    def _manage(
        self, parts: Sequence[torch.nn.Module], steppers: Sequence[Any], stateful: dict[str, Any]
    ) -> Driver:
        """As `manage`, for a model in several `parts`, whose optimizers are stepped through `steppers`."""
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
        self._managed = Driver(self._settings, state, steppers)
        return self._managed

    def loader(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        data_mesh: DeviceMesh | None = None,
        **options: Any,
    ) -> SampleLoader:
        """Make a source for `microbatches`, `batches` or `evaluate`, from a dataset with indices.

        Any replica can read any of its samples. `len(loader)` is the number of turns that `batches` makes in
        an epoch while all replicas are there.

        Args:
            dataset: The whole dataset, the same on every replica. Do not shard it.
            batch_size: How many samples each rank gets at a time.
            shuffle: Whether each epoch has a new order.
            seed: The seed of that order.
            data_mesh: The mesh of the ranks that get different samples. By default all do, except that
                tensor-parallel ranks get the same ones. It is required where ranks hold different layers, as
                in a pipeline, and to take a tensor-parallel model's `len(loader)` before `manage`.
            **options: Arguments for torch's `DataLoader`, such as `num_workers` and `collate_fn`.

        Raises:
            TypeError: The dataset has no length, or is an `IterableDataset`.
            ValueError: The dataset is empty, `batch_size` is not a whole number, 1 or more, or `in_order` is
                False.

        Example:
            ```python
            loader = replica.loader(dataset, batch_size=16, num_workers=2)
            ```
        """
        replicas = DataPart(self.index, self._settings.first_replicas)
        order_seed = operator.index(seed) if shuffle else None
        return SampleLoader(dataset, batch_size, order_seed, self._part_for(data_mesh), replicas, options)

    def stream(
        self,
        open_shard: Callable[[int, int], Iterable[Any]],
        *,
        epochs: int | None = None,
        data_mesh: DeviceMesh | None = None,
    ) -> StreamSource:
        """Make a source for `microbatches` or `batches`, from data that can be read only in order.

        Args:
            open_shard: `open_shard(shard, shards)` returns the batches of one shard. They must be the same
                each time, on any replica.
            epochs: How often each shard is read. By default a shard that ends begins again.
            data_mesh: As for `loader`.

        Raises:
            TypeError: `open_shard` is not a function.

        Example:
            ```python
            stream = replica.stream(lambda shard, shards: DataLoader(dataset.shard(shards, shard), 16))
            ```
        """
        if not callable(open_shard):
            raise TypeError("stream() takes a function: replica.stream(lambda shard, shards: batches).")
        return StreamSource(open_shard, epochs, self._part_for(data_mesh))

    def _part_for(self, data_mesh: DeviceMesh | None) -> Callable[[], DataPart]:
        """A function for this rank's part of the data, which by default is not known until `manage`."""
        if data_mesh is None:
            return self._default_part
        part = part_in(data_mesh)
        return lambda: part

    def steps(self, total: int) -> Iterator[int]:
        """Like `range(total)`, but it starts at the step that the job has reached.

        Syncs, heals and saves happen between its turns. Use one such loop for all of training, and call
        `step` in each turn.

        Args:
            total: The job's number of steps in all, including those from before this attempt.

        Raises:
            RuntimeError: `manage` has not been called, or training is over.

        Example:
            ```python
            for step in replica.steps(1000):
                optimizer.zero_grad()
                loss = F.mse_loss(model(x), y)
                loss.backward()
                replica.step(loss)
            ```
        """
        driver = self._fresh_loop()
        idle_turns = 0
        while driver.boundary(total):
            self._turns.seed_turn()
            yield self.steps_done
            has_stepped = driver.has_updated or not driver.is_mid_step
            idle_turns = 0 if has_stepped else idle_turns + 1
            if idle_turns > _IDLE_TURNS:
                raise UnfitLoop(
                    "replica.steps() moves on only when replica.step() is called. To accumulate gradients, "
                    "put a loop over microbatches inside each turn"
                )

    def microbatches(
        self, source: SampleLoader | StreamSource, *, per_step: int | None = None
    ) -> Iterator[Any]:
        """Inside a turn of `steps`, yield this replica's share of the step's microbatches.

        If a replica dies, the others are given its share. After the inner loop, `.grad` is the mean over all
        microbatches, so do not divide the loss. Under `LocalSGD` and `DiLoCo` it is the mean over this
        replica's own.

        Args:
            source: What `loader` or `stream` returned.
            per_step: How many microbatches a step has, over all replicas. The default is what the job last
                used, and at first its number of replicas.

        Raises:
            TypeError: The source is of another kind, which other replicas could not read.
            ValueError: `per_step` is not a whole number, 1 or more.

        Example:
            ```python
            for step in replica.steps(1000):
                optimizer.zero_grad()
                for x, y in replica.microbatches(loader, per_step=12):
                    F.mse_loss(model(x), y).backward()
                replica.step()
            ```
        """
        if per_step is not None and (not isinstance(per_step, int) or per_step < 1):
            raise ValueError(f"microbatches(): per_step is {per_step!r}. Use a whole number, 1 or more.")
        if self._dealt is None or self._dealt[0] is not source:
            self._dealt = source, _dealt_feed(source)
        return self._turns.microbatches(self._dealt[1], per_step, self._wrappers)

    def batches(
        self, source: Iterable[Any] | StreamSource, *, steps: int | None = None, epochs: int | None = None
    ) -> Iterator[Any]:
        """Yield one batch at each turn, in place of both `steps` and `microbatches`.

        Each sample is still trained on once, but a step is smaller while a replica is away. With neither
        limit, the loop ends after one epoch.

        Args:
            source: What `loader` or `stream` returned, or a loader that you have sharded by `index`.
            steps: End after this many steps.
            epochs: End when the job has trained on this many epochs.

        Raises:
            RuntimeError: `manage` has not been called, or training is over.

        Example:
            ```python
            for x, y in replica.batches(loader, epochs=3):
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                replica.step()
            ```
        """
        driver = self._fresh_loop()
        if epochs is None and isinstance(source, StreamSource):
            epochs = source.epochs
        if steps is None and epochs is None:
            epochs = 1
        feed: Feed
        if isinstance(source, SampleLoader):
            feed = SampleFeed(source, epochs)
            driver.last_sample = None if epochs is None else epochs * source.size
        elif isinstance(source, StreamSource):
            feed = StreamFeed(source, epochs)
        else:
            feed = OwnFeed(source, epochs, self.count, DataPart(self.rank, self.size))
            driver.read_ahead = feed.read_ahead
        return self._turns.batches(feed, steps, lambda: self._wrappers)

    def weigh(self, loss: torch.Tensor, count: int | torch.Tensor) -> torch.Tensor:
        """Weight a microbatch whose loss is a mean over `count` things, such as tokens.

        Call `backward` on the result. The step's gradient, and what the microbatch logs, are then means over
        all of those things in the step.

        Args:
            loss: The microbatch's mean loss.
            count: How many things that is a mean over.

        Raises:
            RuntimeError: It was called outside the loop over `microbatches`, or twice in one turn.
            ValueError: `count` is not a whole number, 0 or more.

        Example:
            ```python
            replica.weigh(loss, (labels != -100).sum()).backward()
            ```
        """
        microbatch = self._turns.microbatch
        if microbatch is None or microbatch.weight is not None:
            raise RuntimeError(
                "Call replica.weigh() once in each turn of `for ... in replica.microbatches()`."
            )
        weight = int(count)
        if weight != count or weight < 0:
            raise ValueError(f"weigh(): the count is {count}. Use a whole number, 0 or more.")
        microbatch.weight = weight
        return loss * weight

    def log(self, **numbers: torch.Tensor | float) -> None:
        """Record numbers for this step, as means over its microbatches, ranks and replicas.

        They go to the journal, the report and TensorBoard. It works anywhere in any loop, for up to 256
        names, and does not wait for a GPU.

        Args:
            **numbers: Each is a number, or a tensor that has one.

        Raises:
            TypeError: A value is not one number.
            ValueError: There are too many names, or one has more than 200 characters.

        Example:
            ```python
            replica.log(loss=loss, lr=scheduler.get_last_lr()[0])
            ```
        """
        driver = self._driver
        checked = driver.numbers.check(numbers)
        if self._turns.microbatch:
            self._turns.microbatch.logged.append(checked)
            return
        driver.numbers.add(driver.state.progress.step + driver.is_mid_step, checked)
        if driver.is_over:
            driver.report_numbers()

    def _fresh_loop(self) -> Driver:
        if self._driver.is_over:
            raise RuntimeError(
                "Training is over. Use one loop for all of it: replica.batches(loader, epochs=N)."
            )
        return self._driver

    def average_gradients(
        self, loss: torch.Tensor | float | None = None, *, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Average the gradients now, so that clipping sees what it would under DDP.

        Only a loop without `microbatches` needs it, and only under `EveryStep`. If you leave it out, `step`
        does the averaging. The arguments and the errors are as for `step`.

        Example:
            ```python
            loss.backward()
            replica.average_gradients(loss)
            clip_grad_norm_(model.parameters(), 1.0)
            replica.step(loss)
            ```
        """
        self._in_loop().check(loss, self._bit_of(optimizer))

    def step(
        self, loss: torch.Tensor | float | None = None, *, optimizer: torch.optim.Optimizer | None = None
    ) -> bool:
        """Step the managed optimizers. It takes the place of `optimizer.step()`.

        Args:
            loss: The loss, for the journal. If it is not finite, this replica's work is left out.
            optimizer: Step only this one. Others may follow in the same turn, as in a GAN, and the whole turn
                counts as one step.

        Returns:
            False if nothing was stepped, because the loss or the gradients are not finite or this replica has
            to heal first. Step a scheduler either way, or this replica's learning rate would fall behind.

        Raises:
            RuntimeError: It was called outside a turn of `steps` or `batches`.
            ValueError: `optimizer` was not given to `manage`.

        Example:
            ```python
            loss.backward()
            replica.step(loss)
            scheduler.step()
            ```
        """
        return self._in_loop().step(loss, self._bit_of(optimizer))

    def _bit_of(self, optimizer: torch.optim.Optimizer | None) -> Optimizers | None:
        """That managed optimizer as the protocol names it. None stands for all of them."""
        if optimizer is None:
            return None
        for bit, managed in enumerate(self._driver.state.optimizers):
            if managed is optimizer:
                return 1 << bit
        raise ValueError("That optimizer is not managed. Call replica.manage(model, [optimizer, other]).")

    def mean(self, value: torch.Tensor | float | None) -> float:
        """The mean of one number over all ranks of the live replicas. All get the same result.

        Use it for decisions that must be the same everywhere, such as early stopping. Every replica must call
        it at the same place, in the loop or after it.

        Args:
            value: This rank's number. `None` is left out of the mean, for a replica that has computed
                nothing.

        Raises:
            TypeError: The value is a tensor of several numbers.
            RuntimeError: The training loop has not begun.

        Example:
            ```python
            scheduler.step(replica.mean(loss))
            ```
        """
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise TypeError("mean() takes one number. Give it the tensor's own mean.")
        if self._driver.state.progress.version is None:
            raise RuntimeError(
                "Replicas meet only once the training loop has begun. Call mean() in or after it."
            )
        numbers = as_floats([] if value is None else [value])
        tallies = self._attendee.gather("mean", self._driver.ranks.tally(sum(numbers), len(numbers)))
        count = sum(count for _, count in tallies)
        return float(sum(total for total, _ in tallies) / count) if count else math.nan

    def once(self, function: Callable[[], T]) -> T:
        """Run a function on one replica while the others wait, and give all of them its result.

        Every replica must call this at the same place. If the chosen replica dies, another runs the function,
        so let it replace what it writes. If it raises, the exception goes on in that replica and the next one
        tries. The last replica that holds the state saves before it tries.

        Args:
            function: It runs on all ranks of its replica, so it can gather a sharded model. The result is
                rank 0's, and may have 16 MiB.

        Example:
            ```python
            replica.once(lambda: torch.save(model.state_dict(), "model.pt"))
            ```
        """
        result: T = self._attendee.share("once", 1, lambda _: function())[0]
        return result

    def evaluate(self, loader: SampleLoader, function: Callable[[Any], Any]) -> Any:
        """The mean of `function(batch)` over all of a loader's samples.

        Every replica must call this at the same place. They share the batches, each sample counts once
        whoever dies, and all get the same result.

        Args:
            loader: What `loader` returned.
            function: It returns its batch's mean, or a dict of means. If they are not means over the batch's
                samples, it returns them with their count, as in `loss, tokens`. It runs in eval mode, without
                gradients.

        Raises:
            TypeError: The loader is of another kind, which other replicas could not read.

        Example:
            ```python
            held_out = replica.loader(dataset, batch_size=64)
            loss = replica.evaluate(held_out, lambda batch: F.mse_loss(model(batch[0]), batch[1]))
            ```
        """
        if not isinstance(loader, SampleLoader):
            raise TypeError(
                f"evaluate() needs data that any replica can read, and a {type(loader).__name__} is this "
                "one's own. Give it replica.loader(dataset, batch_size)."
            )
        return evaluation.evaluate(
            self._driver, self._attendee, loader, function, self._settings.first_replicas
        )

    def serve(self, server: object) -> None:
        """Let `tree["job"].trainer` call this object's `@otp.endpoint` methods.

        Each call runs in every rank of every replica, between the same two steps.

        Args:
            server: An object with at least one such method.

        Raises:
            TypeError: It has none.
            RuntimeError: `manage` has not been called.

        Example:
            ```python
            class Knobs:
                @otp.endpoint
                def set_lr(self, lr):
                    optimizer.param_groups[0]["lr"] = lr


            replica.serve(Knobs())
            ```
        """
        self._driver.endpoints.serve(server)

    def finish(self) -> None:
        """End the whole job's training, with a last sync and save. Call it after a `break`.

        If the loop ran to its end, this does nothing.

        Example:
            ```python
            for step in replica.steps(1000):
                ...
                if replica.mean(loss) < 0.01:
                    break
            replica.finish()
            ```
        """
        self._driver.finish()

    def _in_loop(self) -> Driver:
        if not self._driver.is_mid_step:
            raise RuntimeError(
                "Take one step in each turn of `for ... in replica.steps()` or `replica.batches()`."
            )
        return self._driver


def _dealt_feed(source: object) -> Feed:
    """A feed for `microbatches`, which takes only sources that every replica can read."""
    if isinstance(source, SampleLoader):
        return SampleFeed(source, None)
    if isinstance(source, StreamSource):
        return StreamFeed(source, source.epochs)
    raise TypeError(
        f"microbatches() needs data that any replica can read, and a {type(source).__name__} is this one's "
        "own. Give it replica.loader(dataset, batch_size) or replica.stream(open_shard)."
    )


def run(
    function: Callable[[Replica], object], settings: RankSettings, replica_class: type[Replica] = Replica
) -> None:
    """Run one rank of a job whose workload is a function."""
    report_warnings()
    replica = replica_class(settings)
    try:
        function(replica)
        if not replica._managed:
            raise UnfitLoop(NO_STEP)
        replica._managed.finish(is_late=True)
    except (UnfitData, UnfitLoop) as error:
        kind = BadData if isinstance(error, UnfitData) else BadLoop
        # The controller ends us, after a rescue if no other replica holds the state.
        current_link().send(messages.CannotTrain(kind(str(error))))
        with vitals.slow(None):
            time.sleep(2 * settings.shutdown + _RESCUE_SECONDS)
        raise
    except (SystemExit, Shutdown) as exit:
        # This is no failure, so nothing restarts us. We may be the last to hold the state.
        if replica._managed and not getattr(exit, "code", None):
            replica._managed.leave()
        raise
    finally:
        if replica._managed:
            replica._managed.stop_averaging()
    if dist.is_initialized():
        dist.destroy_process_group()
