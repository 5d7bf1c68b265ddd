"""TorchTitan's own trainer, with a Replica at the few places where replicas meet."""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torchtitan.distributed import utils as dist_utils
from torchtitan.tools.logging import init_logger

from otptorch.training.compat import (
    titan_bf16_states,
    titan_cpu,
    titan_experiment,
    titan_pipeline,
    titan_spmd,
    titan_tensorboard,
    titan_timeout,
)
from otptorch.training.loop.replica import Replica
from otptorch.training.loop.rounds import Rounds
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import Checkpoints
from otptorch.training.state.tensors import local, named_tensors


def configure(source: Any, device_type: str) -> Any:
    """The config that a rank trains with, from what `Titan` was given. It touches no device.

    `device_type` is "cuda" or "cpu". A GPU has no branch of its own: the CPU only adds to what both get.
    """
    if device_type == "cpu":
        titan_cpu.use_cpu()
    titan_timeout.apply()
    titan_tensorboard.apply()
    config = source
    if isinstance(config, str):
        config = pkgutil.resolve_name(config)
    if callable(config):
        config = config()
    config = titan_experiment.ordinary(config)
    titan_spmd.adapt_config(config)
    if device_type == "cpu":
        titan_cpu.adapt_config(config)
    return config


def build(config: Any) -> Any:
    """TorchTitan's trainer for a config from `configure`, with its model sharded and its optimizers made."""
    trainer = config.build()
    if trainer.device.type == "cpu":
        for part in trainer.model_parts:
            titan_cpu.adapt_model(part)
    if trainer.parallel_dims.pp_enabled:
        titan_pipeline.adapt(trainer.pp_schedule)
    titan_bf16_states.adapt(config.optimizer, trainer.optimizers)
    return trainer


def train(source: Any, replica: Replica) -> None:
    """Run one rank of a `Titan` workload, until the job's training is over."""
    init_logger()
    config = configure(source, replica.device.type)
    _share_folders(config, replica)
    with _sharded_data(config.dataloader, replica):
        trainer = build(config)
    try:
        stateful = {"optimizer": trainer.optimizers, "scheduler": trainer.lr_schedulers, "trainer": trainer}
        rounds = replica._manage(trainer.model_parts, SimpleNamespace(step=trainer.optimizers.step), stateful)
        _join_loop(trainer, replica, rounds)
        _join_step(trainer, rounds)
        trainer.train()
        replica.finish()  # If it ran out of data, it has only left its loop.
    finally:
        trainer.close()


def _share_folders(config: Any, replica: Replica) -> None:
    """One place for checkpoints, and one for each replica's logs, traces and TensorBoard files."""
    dump, checkpoint = Path(config.dump_folder).absolute(), config.checkpoint
    if checkpoint.create_seed_checkpoint:
        raise ValueError("create_seed_checkpoint trains nothing. Run that config with TorchTitan itself.")
    if "://" not in checkpoint.folder:
        checkpoint.folder = str(dump / checkpoint.folder)
    checkpoint.exclude_from_loading = [*{*checkpoint.exclude_from_loading, "dataloader"}]
    config.dump_folder = str(dump / f"replica-{replica.index}")
    if checkpoint.enable and not checkpoint.load_only and not replica._settings.checkpoints:
        if "://" in checkpoint.folder:
            raise ValueError(f"Periodic saves cannot go to {checkpoint.folder}. Give the job `checkpoints=`.")
        folder = f"{checkpoint.folder}-otptorch"
        ours = Checkpoints(folder, every=checkpoint.interval, keep=checkpoint.keep_latest_k or None)
        replica._settings = replace(replica._settings, checkpoints=ours)


@contextmanager
def _sharded_data(loader_config: Any, replica: Replica) -> Iterator[None]:
    """The trainer shards its data over its own ranks. Widen that to all replicas' ranks."""
    kind = type(loader_config)
    build, built = kind.build, []

    def build_share(self: Any, **options: Any) -> Any:
        if self is loader_config:  # And not the validator's.
            options["dp_rank"] += replica.index * options["dp_world_size"]
            options["dp_world_size"] *= replica.count
            options["snapshot_every_n_steps"] = 1
            built.append(self)
        return build(self, **options)

    kind.build = build_share
    try:
        yield
    finally:
        kind.build = build
    if not built:
        raise ValueError(
            "The trainer did not build config.dataloader, so every replica would read the same data. "
            "Set the loader in the config itself, and not by an override."
        )


def _join_loop(trainer: Any, replica: Replica, rounds: Rounds) -> None:
    checkpointer, total = trainer.checkpointer, trainer.config.training.steps
    load, save, batch_generator = checkpointer.load, checkpointer.save, trainer.batch_generator

    def initialise() -> None:
        # Its state_dict takes a step to create Adam's state, which would shrink the first real updates.
        trainer.optimizers.state_dict()
        for _, tensor in named_tensors([[*each.state.values()] for each in trainer.optimizers.optimizers]):
            tensor.zero_()
        load(step=trainer.config.checkpoint.load_step)
        rounds.state.progress.step = trainer.step
        if trainer.step:
            logging.getLogger(__name__).warning(
                "TorchTitan's checkpoint of step %d has no place in the data for each replica, "
                "so the data starts again from its beginning.",
                trainer.step,
            )

    def export() -> None:
        save(rounds.state.progress.step, last_step=True)
        checkpointer.maybe_wait_for_saving()

    def boundary(**_: object) -> bool:
        trainer.step = rounds.state.progress.step  # A step that was not committed does not count.
        goes_on = rounds.boundary(total)
        trainer.step = rounds.state.progress.step
        return goes_on

    # TorchTitan's checkpointer still loads the initial weights and exports the final ones.
    rounds.initialise, rounds.export = initialise, export
    checkpointer.load, checkpointer.save = boundary, lambda *args, **kwargs: False
    trainer.should_continue_training = boundary
    trainer.batch_generator = lambda loader: batch_generator(replica._read(loader, 1))
    if validator := getattr(trainer, "validator", None):
        validator.validate = vitals.slow(None)(validator.validate)


def _join_step(trainer: Any, rounds: Rounds) -> None:
    forward_backward, clip, train_step = (
        trainer.forward_backward_step,
        dist_utils.clip_grad_norm_,
        trainer.train_step,
    )
    dims = trainer.parallel_dims
    has_loss = not dims.pp_enabled or trainer.pp_has_last_stage
    losses: list[torch.Tensor] = []

    def loss() -> float | None:
        # Each rank has its share of the replica's mean loss, and the Replica averages over ranks.
        return sum(map(float, losses)) * dims.dp_replicate * dims.dp_shard * dims.cp if has_loss else None

    def keep_loss(**inputs: Any) -> torch.Tensor:
        result: torch.Tensor = forward_backward(**inputs)
        losses.append(local(result).clone())
        return result

    def average_and_clip(*args: Any, **kwargs: Any) -> Any:
        rounds.check(loss())
        return clip(*args, **kwargs)

    def tolerant_step(batches: Any) -> None:
        losses.clear()
        try:
            train_step(batches)
        except RuntimeError as error:
            # TorchTitan stops at a loss that is not finite. We have skipped that step, and count such steps.
            if rounds.is_mid_step or not str(error).startswith("Loss is not finite"):
                raise

    trainer.forward_backward_step, trainer.train_step = keep_loss, tolerant_step
    dist_utils.clip_grad_norm_ = average_and_clip
    trainer.optimizers.step = lambda: rounds.step(loss())
