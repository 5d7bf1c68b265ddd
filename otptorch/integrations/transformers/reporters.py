"""The progress bar and the loggers of a Trainer, which follow the writer from replica to replica.

A callback sets itself up in `on_train_begin`, and only on the main process. A replica that becomes the writer
later must run that again, but only for the callbacks that had left it out.
"""

import copy
from pathlib import Path
from typing import Any

from transformers.integrations import TensorBoardCallback, WandbCallback
from transformers.trainer_callback import ProgressCallback

from otptorch.integrations.common.writer import leave_wandb_run, share_wandb_run
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.rank.vitals import vitals


class _Asked:
    """Stands in for `is_world_process_zero`. It is false, and notes that a callback has looked at it."""

    was_asked = False

    def __bool__(self) -> bool:
        self.was_asked = True
        return False


class Reporters:
    """Starts and stops the callbacks that act only on the main process, as that moves between replicas."""

    def __init__(self, trainer: Any, replica: FrameworkReplica) -> None:
        self._trainer = trainer
        self._replica = replica
        # Whether this replica is the writer. It is None until training begins.
        self._is_ours: bool | None = None
        # Those that have left out their set-up because this was not the main process.
        self._waiting: list[Any] = []
        trainer.callback_handler.on_train_begin = self._begin

    def _begin(self, args: Any, state: Any, control: Any) -> Any:
        """In place of the handler's `on_train_begin`, once. It finds the callbacks that must wait."""
        handler = self._trainer.callback_handler
        del handler.on_train_begin
        for callback in handler.callbacks:
            # Its own choice of a folder goes by the time and the host, so each writer would have another.
            if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
                callback.logging_dir = str(Path(args.output_dir, "runs", self._replica.run_name))
        self._is_ours = self._tell_state()
        if self._is_ours:
            share_wandb_run(self._replica)
            return handler.on_train_begin(args, state, control)
        for callback in handler.callbacks:
            answer = _Asked()
            state.is_world_process_zero = answer
            state.is_local_process_zero = answer
            self._begin_one(callback)
            if answer.was_asked:
                self._waiting.append(callback)
        self._tell_state()
        return self._trainer.control

    def _begin_one(self, callback: Any) -> None:
        """Calls `on_train_begin` of that callback alone, with the arguments that the handler would give."""
        trainer = self._trainer
        alone = copy.copy(trainer.callback_handler)
        alone.callbacks = [callback]
        trainer.control = alone.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)

    def _tell_state(self) -> bool:
        """Brings the state's flags for the main process up to date. Returns whether we are the writer."""
        trainer = self._trainer
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        return self._replica.is_writer

    def follow(self) -> None:
        """Takes the callbacks over, or hands them over, if the writer has changed."""
        was_ours = self._is_ours
        self._is_ours = self._tell_state()
        if self._is_ours and not was_ours:
            share_wandb_run(self._replica)
            while self._waiting:
                callback = self._waiting.pop(0)
                if hasattr(callback, "_initialized"):  # A tracker's set-up runs only while this is false.
                    callback._initialized = False
                with vitals.slow(None):
                    self._begin_one(callback)
        elif was_ours and not self._is_ours:
            self._hand_over()

    def _hand_over(self) -> None:
        """Closes the bar and leaves the W&B run, which are begun again if we become the writer once more."""
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.close()
                self._waiting.append(callback)
            elif isinstance(callback, WandbCallback):
                with vitals.slow(None):
                    leave_wandb_run()
                self._waiting.append(callback)
