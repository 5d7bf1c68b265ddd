"""Lightning's progress bar and loggers, which follow the first replica."""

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
    def __init__(self, replica: FrameworkReplica) -> None:
        self._replica = replica
        # While others train, one of them has the loggers, and a replica 0 that sets up must leave them alone.
        self.are_ours = replica.index == 0 and not replica.has_peers
        self._trainer: Any = None

    def tell_rank(self) -> None:
        """Lightning's loggers, and all else that is for rank 0 only, go by this."""
        rank_zero_only.rank = self._replica.rank or int(not self.are_ours)

    def attach(self, trainer: Any) -> None:
        self._trainer = trainer
        # It draws only on a terminal, which no rank has, and would leave one last picture beside our own bar.
        if isinstance(trainer.progress_bar_callback, RichProgressBar):
            trainer.progress_bar_callback.disable()
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger) and logger.version is None:
                logger._id = logger._wandb_init["id"] = os.environ.get("WANDB_RUN_ID", self._replica.run_name)
            elif isinstance(logger, CSVLogger):  # Rows that wait in memory would die with their replica.
                logger._flush_logs_every_n_steps = 1

    @property
    def _bar(self) -> Any:
        bar = self._trainer.progress_bar_callback
        return None if isinstance(bar, RichProgressBar) else bar

    def _numbered_loggers(self) -> list[Any]:
        return [each for each in self._trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]

    @property
    def versions(self) -> list[int | str]:
        """Each of these loggers takes the next free number, which a replica that starts later would too."""
        return [logger.version for logger in self._numbered_loggers()]

    @versions.setter
    def versions(self, versions: list[int | str]) -> None:
        if versions != self.versions and self.are_ours:
            self._hand_over()
        for logger, version in zip(self._numbered_loggers(), versions, strict=False):
            logger._version = version

    def follow(self) -> None:
        """Take the outputs over, or hand them over, if the first replica has changed."""
        if self._replica.is_writer == self.are_ours:
            return
        with vitals.slow(None):
            if self.are_ours:
                self._hand_over()
            else:
                self._take_over()

    def _take_over(self) -> None:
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
    """As it opens, the logger would delete the file that another replica has written."""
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
    """Every replica runs `prepare_data`, and two must not download into one folder at once."""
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
