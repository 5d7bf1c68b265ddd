"""TorchTitan's own trainer, with a Replica at the few places where replicas meet.

What differs between TorchTitan's releases is in `compat/titan_0_3.py` and `compat/titan_0_4.py`.
"""

import importlib
import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from otptorch.training.compat import grain_warning, titan_cpu, titan_releases
from otptorch.training.loop.data.feeds import StreamFeed, StreamSource
from otptorch.training.loop.data.parts import DataPart
from otptorch.training.loop.driver import Driver
from otptorch.training.loop.replica import Replica
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import Checkpoints
from otptorch.training.state.tensors import local, named_tensors

grain_warning.apply()
# A host may have other versions than the controller, so this checks the pair again.
release = importlib.import_module(f"otptorch.training.compat.titan_{titan_releases.installed().suffix}")


def configure(source: Any, device_type: str) -> Any:
    """The config that a rank trains with, from what `Titan` was given. It touches no device.

    `device_type` is "cuda" or "cpu". A GPU has no branch of its own: the CPU only adds to what both get.
    """
    if device_type == "cpu":
        titan_cpu.use_cpu()
    config = source
    if isinstance(config, str):
        config = pkgutil.resolve_name(config)
    if callable(config):
        config = config()
    config = release.adapt_config(config)
    if device_type == "cpu":
        release.adapt_config_to_cpu(config)
    return config


def build(config: Any) -> Any:
    """Shard the model and make the optimizers. Returns the release's adapter around the trainer."""
    adapter = release.adapt_trainer(config.build())
    if adapter.device.type == "cpu":
        for part in adapter.model_parts:
            titan_cpu.adapt_model(part)
    return adapter


def train(source: Any, replica: Replica) -> None:
    """Run one rank of a `Titan` workload, until the job's training is over."""
    release.start_logging()
    config = configure(source, replica.device.type)
    if release.only_creates_seed_checkpoint(config):
        raise ValueError("create_seed_checkpoint trains nothing. Run that config with TorchTitan itself.")
    _share_folders(config, replica)
    loaders = _ShardLoaders(config.dataloader, replica)
    with loaders.watching_the_build():
        adapter = build(config)
    try:
        driver = replica._manage(
            adapter.model_parts, [SimpleNamespace(step=adapter.update)], adapter.stateful
        )
        _join_loop(adapter, driver)
        stream = StreamSource(loaders.open, 1, lambda: loaders.part, group=adapter.batches_per_step)
        _join_step(adapter, driver, partial(replica._turns.microbatches, StreamFeed(stream, 1), None, None))
        adapter.trainer.train()
    finally:
        adapter.trainer.close()


def _share_folders(config: Any, replica: Replica) -> None:
    """Give all replicas one place for checkpoints, and each its own for logs, traces and TensorBoard files.

    If the config asks for periodic checkpoints and the job has none, ours take their place, in a folder
    beside.
    """
    dump = Path(config.dump_folder).absolute()
    config.dump_folder = str(dump / f"replica-{replica.index}")
    checkpoint = release.checkpoint_config(config)
    if checkpoint is None:
        return
    if "://" not in checkpoint.folder:
        checkpoint.folder = str(dump / checkpoint.folder)
    checkpoint.exclude_from_loading = [*{*checkpoint.exclude_from_loading, "dataloader"}]
    if not checkpoint.load_only and not replica._settings.checkpoints:
        if "://" in checkpoint.folder:
            raise ValueError(f"Periodic saves cannot go to {checkpoint.folder}. Give the job `checkpoints=`.")
        folder = f"{checkpoint.folder}-otptorch"
        ours = Checkpoints(folder, every=checkpoint.interval, keep=checkpoint.keep_latest_k or None)
        replica._settings = replace(replica._settings, checkpoints=ours)


class _ShardLoaders:
    """Opens the config's data loader for any shard of the whole job's data.

    The trainer shards its data over its own ranks, and we shard it over those of all replicas. That is the
    number at the job's first start, so a step has the batch of that many, however many there are now.
    """

    def __init__(self, loader_config: Any, replica: Replica) -> None:
        # This rank's place among its replica's data-parallel ranks, once the trainer has been built.
        self.part = DataPart(0, 1)
        self._config = loader_config
        self._build = type(loader_config).build
        self._options: dict[str, Any] = {}
        replicas = replica._settings.first_replicas
        self._likely = DataPart(replica.index % replicas, replicas)
        # The trainer's own loader is for the shard that we will likely be dealt, so nobody waits for that.
        self._unused: dict[tuple[int, int], Any] = {}

    def open(self, shard: int, shards: int) -> Any:
        if (shard, shards) in self._unused:
            return self._unused.pop((shard, shards))
        return self._build(self._config, **self._options | {"dp_rank": shard, "dp_world_size": shards})

    @contextmanager
    def watching_the_build(self) -> Iterator[None]:
        """Build the trainer in here. We learn the options with which it makes its loader, and change the
        shard.
        """

        def build_share(config: Any, **options: Any) -> Any:
            if config is not self._config:  # It is the validator's.
                return self._build(config, **options)
            if "snapshot_every_n_steps" in options:  # Any sync may ask for the loader's state.
                options["snapshot_every_n_steps"] = 1
            self._options = options
            part = DataPart(options["dp_rank"], options["dp_world_size"])
            self.part = part
            shard = self._likely.number * part.total + part.number, self._likely.total * part.total
            self._unused[shard] = self.open(*shard)
            return self._unused[shard]

        type(self._config).build = build_share
        try:
            yield
        finally:
            type(self._config).build = self._build
        if not self._options:
            raise ValueError(
                "The trainer did not build config.dataloader, so every replica would read the same data. "
                "Set the loader in the config itself, and not by an override."
            )


def _join_loop(adapter: Any, driver: Driver) -> None:
    """Have the trainer's loop ask the driver whether to go on, so that heals and saves come between its
    steps.
    """
    trainer = adapter.trainer
    total = trainer.config.training.steps

    def initialise() -> int:
        # Its state_dict takes a step to create Adam's state, which would shrink the first real updates.
        adapter.optimizers.state_dict()
        for _, tensor in named_tensors([[*each.state.values()] for each in adapter.optimizers.optimizers]):
            tensor.zero_()
        adapter.load_checkpoint()
        if adapter.steps_done:
            logging.getLogger(__name__).warning(
                "TorchTitan's checkpoint of step %d has no place in the data for each shard, "
                "so the data starts again from its beginning.",
                adapter.steps_done,
            )
        return int(adapter.steps_done)

    def export() -> None:
        adapter.export(driver.state.progress.step)

    def boundary() -> bool:
        adapter.steps_done = driver.state.progress.step  # A step that was not committed does not count.
        goes_on = driver.boundary(total)
        adapter.steps_done = driver.state.progress.step
        return goes_on

    # TorchTitan's checkpointer still loads the initial weights and exports the final ones.
    driver.initialise = initialise
    driver.export = export
    adapter.replace_checkpoints(load=boundary)
    trainer.should_continue_training = boundary
    if hasattr(trainer, "validator"):
        trainer.validator.validate = vitals.slow(None)(trainer.validator.validate)


class _GradientsReady(BaseException):
    """Ends a `train_step` where it would clip. No handler of the trainer's catches it."""


def _join_step(adapter: Any, driver: Driver, microbatches: Callable[[], Iterator[list[Any]]]) -> None:
    """To us, a microbatch is all that the trainer computes in one `train_step`, from one shard.

    The first that we are dealt runs as a whole `train_step`. When that is about to clip, any others run as
    further calls, which are cut short at the same place. So the trainer clips, updates and logs once.
    """
    dims = adapter.parallel_dims
    train_step = adapter.trainer.train_step
    dealt: Iterator[list[Any]] = iter(())
    is_nested = False

    def gradients_ready(share: torch.Tensor) -> None:
        nonlocal is_nested
        if adapter.has_loss:
            # Each rank has its share of the replica's mean loss, and the Replica averages over ranks.
            loss = local(share) * int(dims.dp_replicate * dims.dp_shard * dims.cp)
            driver.numbers.add(driver.state.progress.step + 1, {"loss": loss})
        if is_nested:
            raise _GradientsReady
        is_nested = True
        for batches in dealt:
            with suppress(_GradientsReady):
                train_step(adapter.metered(batches))
        is_nested = False

    def dealt_train_step(_: object) -> None:
        nonlocal dealt
        dealt = microbatches()
        first = next(dealt, None)
        if first is None:
            adapter.step_without_batch()
        else:
            adapter.tolerating_bad_loss(lambda: train_step(adapter.metered(first)))

    adapter.replace_update(before_clipping=gradients_ready, step=lambda: driver.step(None))
    adapter.trainer.train_step = dealt_train_step
