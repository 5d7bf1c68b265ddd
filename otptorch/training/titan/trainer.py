"""TorchTitan's own trainer, with a Replica at the few places where replicas meet.

What differs between TorchTitan's releases is in `compat/titan_0_3.py` and `compat/titan_0_4.py`.
"""

import importlib
import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from otptorch.training.compat import grain_warning, titan_cpu, titan_releases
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
    with _sharded_data(config.dataloader, replica):
        adapter = build(config)
    try:
        driver = replica._manage(adapter.model_parts, SimpleNamespace(step=adapter.update), adapter.stateful)
        _join_loop(adapter, replica, driver)
        _join_step(adapter, driver)
        adapter.trainer.train()
        replica.finish()  # If it ran out of data, it has only left its loop.
    finally:
        adapter.trainer.close()


def _share_folders(config: Any, replica: Replica) -> None:
    """One place for checkpoints, and one for each replica's logs, traces and TensorBoard files."""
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


@contextmanager
def _sharded_data(loader_config: Any, replica: Replica) -> Iterator[None]:
    """The trainer shards its data over its own ranks. Widen that to all replicas' ranks."""
    kind = type(loader_config)
    build_loader = kind.build
    built = []

    def build_share(self: Any, **options: Any) -> Any:
        if self is loader_config:  # And not the validator's.
            options["dp_rank"] += replica.index * options["dp_world_size"]
            options["dp_world_size"] *= replica.count
            if "snapshot_every_n_steps" in options:  # Any sync may ask for the loader's state.
                options["snapshot_every_n_steps"] = 1
            built.append(self)
        return build_loader(self, **options)

    kind.build = build_share
    try:
        yield
    finally:
        kind.build = build_loader
    if not built:
        raise ValueError(
            "The trainer did not build config.dataloader, so every replica would read the same data. "
            "Set the loader in the config itself, and not by an override."
        )


def _join_loop(adapter: Any, replica: Replica, driver: Driver) -> None:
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
                "TorchTitan's checkpoint of step %d has no place in the data for each replica, "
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
    driver.initialise, driver.export = initialise, export
    adapter.replace_checkpoints(load=boundary)
    adapter.replace_reading(lambda loader: replica._read(loader, 1))
    trainer.should_continue_training = boundary
    if hasattr(trainer, "validator"):
        trainer.validator.validate = vitals.slow(None)(trainer.validator.validate)


def _join_step(adapter: Any, driver: Driver) -> None:
    dims = adapter.parallel_dims

    def mean_loss(share: torch.Tensor) -> float | None:
        if not adapter.has_loss:
            return None
        # Each rank has its share of the replica's mean loss, and the Replica averages over ranks.
        return float(local(share)) * int(dims.dp_replicate * dims.dp_shard * dims.cp)

    adapter.replace_update(
        average=lambda share: driver.check(mean_loss(share)),
        step=lambda share: driver.step(mean_loss(share)),
    )
