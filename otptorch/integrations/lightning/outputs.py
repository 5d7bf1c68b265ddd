"""Lightning's progress bar and loggers, which follow the writer from replica to replica."""

import csv
import fcntl
import os
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning.pytorch.utilities import rank_zero_only

from otptorch.integrations.common.writer import leave_wandb_run
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.rank.vitals import vitals
from otptorch.training.script.integrated import launch


class Outputs:
    """Opens and closes a Trainer's loggers and bar. `are_ours` says whether this replica has them now."""

    def __init__(self, replica: FrameworkReplica) -> None:
        self._replica = replica
        # While others train, one of them has the loggers, and a replica 0 that sets up must leave them alone.
        self.are_ours = replica.index == 0 and not replica.has_peers
        self._trainer: Any = None

    def tell_rank(self) -> None:
        """Sets the rank that Lightning's loggers go by, so that it is 0 only in the replica that has them."""
        rank_zero_only.rank = self._replica.rank or int(not self.are_ours)

    def attach(self, trainer: Any) -> None:
        """Readies the Trainer's loggers for being handed on, before any of them has been opened."""
        self._trainer = trainer
        # The rich bar draws only on a terminal, which no rank has. It would just leave one last picture.
        if isinstance(trainer.progress_bar_callback, RichProgressBar):
            trainer.progress_bar_callback.disable()
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger) and logger.version is None:
                logger._id = os.environ.get("WANDB_RUN_ID", self._replica.run_name)
                logger._wandb_init["id"] = logger._id
            elif isinstance(logger, CSVLogger):  # Rows that wait in memory would die with their replica.
                logger._flush_logs_every_n_steps = 1

    @property
    def _bar(self) -> Any:
        """The progress bar that is to follow the writer, if there is one."""
        bar = self._trainer.progress_bar_callback
        return None if isinstance(bar, RichProgressBar) else bar

    def _numbered_loggers(self) -> list[Any]:
        return [each for each in self._trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]

    @property
    def versions(self) -> list[int | str]:
        """The numbers of the loggers' folders, which are a part of the job's state.

        Each logger takes the next free number, so a replica that starts later would otherwise begin another.
        """
        return [logger.version for logger in self._numbered_loggers()]

    @versions.setter
    def versions(self, versions: list[int | str]) -> None:
        if versions != self.versions and self.are_ours:
            self._hand_over()
        for logger, version in zip(self._numbered_loggers(), versions, strict=False):
            logger._version = version

    def follow(self) -> None:
        """Takes the outputs over, or hands them over, if the writer has changed."""
        if self._replica.is_writer == self.are_ours:
            return
        with vitals.slow(None):
            if self.are_ours:
                self._hand_over()
            else:
                self._take_over()

    def _take_over(self) -> None:
        """Does what Lightning did for the main process at the start of `fit`."""
        trainer = self._trainer
        self.are_ours = True
        self.tell_rank()
        if self._replica.rank:
            return
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger):
                _open_keeping_rows(logger)
        if trainer.enable_autolog_hparams:
            _log_hyperparams(trainer)
        bar = self._bar
        if bar:
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
            bar.on_train_epoch_start(trainer, trainer.lightning_module)

    def _hand_over(self) -> None:
        """Flushes and closes the loggers, so that the next writer can go on in their files."""
        trainer = self._trainer
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger | TensorBoardLogger | WandbLogger) and not self._replica.rank:
                logger.finalize("running")
                logger._experiment = None
            if isinstance(logger, WandbLogger):
                leave_wandb_run()
        bar = self._bar
        if bar:
            bar.on_train_end(trainer, trainer.lightning_module)
            bar.teardown(trainer, trainer.lightning_module, "fit")
            bar.disable()
            bar.on_train_start(trainer, trainer.lightning_module)
        self.are_ours = False
        self.tell_rank()


def _open_keeping_rows(logger: Any) -> None:
    """Opens a CSVLogger, which by itself would delete the file that another replica has written."""
    files = logger._fs
    path = f"{logger.log_dir}/metrics.csv"
    if not files.isfile(path):
        return
    files.mv(path, f"{path}.kept")
    with warnings.catch_warnings(action="ignore"):  # It warns that the folder is not empty.
        writer = logger.experiment
    files.mv(f"{path}.kept", path)
    with files.open(path, "r", newline="") as file:
        writer.metrics_keys = next(csv.reader(file), [])


def preparing_data_in_turn(connector: Any, rank: int) -> None:
    """Runs `prepare_data` under a lock on the working folder.

    Every replica runs it, and two must not download into one folder at once.
    """
    with ExitStack() as stack, vitals.slow(None):
        if rank == 0:
            folder = os.open(Path.cwd(), os.O_RDONLY)
            stack.callback(os.close, folder)
            with suppress(OSError):  # Not every file system can lock a folder.
                fcntl.flock(folder, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)
        type(connector).prepare_data(connector)


def _read_rank() -> None:
    """Lightning looks for its rank as it is imported, which may have been in the warm parent."""
    Outputs(launch.replica).tell_rank()


launch.when_begun(_read_rank)
