"""The Accelerator's methods that act otherwise in a job with replicas.

Outside a job, `_replica` is None, and each method does what Accelerate's would. In a job, `_loop` is set from
the first training pass on. Until then the script is *setting up*.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import DistributedType, concatenate, send_to_device

from otptorch.integrations.accelerate.loop import ScriptLoop
from otptorch.integrations.accelerate.prepared import PreparedLoader, PreparedOptimizer, PreparedScheduler
from otptorch.integrations.accelerate.saving import SaveNote, read_note, save_with_note
from otptorch.integrations.common.accelerated import refuse_engine, require_fit_accelerator
from otptorch.integrations.common.counting import Count, CountedMean
from otptorch.integrations.common.run import job_replica, require_first_training
from otptorch.integrations.common.writer import (
    MainProcess,
    leave_wandb_run,
    share_wandb_run,
)
from otptorch.training.loop.shared.evaluation import evaluating
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals
from otptorch.training.script.integrated import launch

_ENGINES = {"deepspeed": "DeepSpeed", "megatron_lm": "Megatron-LM"}


def _require_no_engine(arguments: dict[str, Any]) -> None:
    """Refuses an engine before Accelerate starts it, by the variable or the argument that asks for it."""
    for key, name in _ENGINES.items():
        is_in_environment = os.environ.get(f"ACCELERATE_USE_{key.upper()}", "").lower() == "true"
        if is_in_environment or arguments.get(f"{key}_plugin") or arguments.get(f"{key}_plugins"):
            raise refuse_engine(name)


class Accelerator(accelerate.Accelerator):
    """Use it in place of `accelerate.Accelerator`. Outside a job with replicas, it is just that.

    It takes the same arguments, and adds `weigh` and `evaluate`.

    Example:
        ```python
        from otptorch.integrations.accelerate import Accelerator

        accelerator = Accelerator()
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
        ```
    """

    trackers: list[Any]
    log_with: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        replica = job_replica()
        self._replica = replica
        self._loop: ScriptLoop | None = None
        # While Accelerate's own code runs, the replica is the whole world to it.
        self._is_inside = False
        # The first loader that is prepared is taken to be the one that trains.
        self._training_loader: Any = None
        # If it did not, the script never sets the mode, and the mode cannot tell an evaluation.
        self._began_in_training_mode = False
        self._is_accumulating = False
        # The step of the checkpoint that `load_state` has read, at which the loop will begin.
        self._loaded_steps = 0
        self._counted = CountedMean()
        # The trackers that are to start when this replica becomes the writer, and what starts them.
        self._waiting_trackers: list[Any] = []
        self._start_trackers: Callable[[], None] = lambda: None
        if replica:
            _require_no_engine(kwargs)
        with self._inside():
            super().__init__(*args, **kwargs)
        if replica:
            require_fit_accelerator(replica, self, "Accelerator(cpu=True)")
            if not self.gradient_state.sync_with_dataloader:
                raise UnfitLoop("a step cannot reach into the next epoch. Leave sync_with_dataloader on")
            if self.use_stateful_dataloader:
                raise UnfitLoop(
                    "with use_stateful_dataloader, a checkpoint would have one replica's place in the data. "
                    "Resume with accelerator.skip_first_batches, or with --checkpoints"
                )
            self._main_process = MainProcess(replica, is_replayed=True)
            self._local_main_process = MainProcess(replica, is_replayed=True)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Meanwhile, this replica's ranks are all that there are, and its rank 0 is the main process."""
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    # Who this process is.

    @property
    def _is_replaying(self) -> bool:
        return bool(self._loop and self._loop.is_replaying)

    @property
    def _writes(self) -> bool:
        """Whether this replica prints, logs and writes files now. A replay would repeat what was done."""
        if self._replica is None or self._is_inside:
            return True
        return self._replica.is_writer and not self._is_replaying

    def _is_main(self, *, is_local: bool) -> bool:
        """Whether this replica counts as the main one. A script's two ways to ask are pinned apart."""
        if self._replica is None or self._is_inside:
            return True
        if self._is_replaying:
            return False
        # Replica 0 may have died in saving the final model. If it has come back at the last step, it must
        # save again.
        if self._loop and self._loop.is_catching_up and self._replica.index == 0:
            return True
        main_process = self._local_main_process if is_local else self._main_process
        return main_process.answer(is_set_up=not self._replica.has_joined)

    @property
    def is_main_process(self) -> bool:
        return super().is_main_process and self._is_main(is_local=False)

    @property
    def is_local_main_process(self) -> bool:
        return super().is_local_main_process and self._is_main(is_local=True)

    @property
    def _is_setting_up(self) -> bool:
        return not (self._loop or self._is_inside)

    @property
    def num_processes(self) -> int:
        """In the set-up, the ranks of all replicas, since scripts work their schedules out from it.

        From the first training pass on, it is those of one replica, which is what `gather` spans.
        """
        count: int = super().num_processes
        if self._replica and self._is_setting_up:
            return count * self._replica.lanes
        return count

    @property
    def process_index(self) -> int:
        index: int = super().process_index
        if self._replica and self._is_setting_up:
            return self._replica.index % self._replica.lanes * self._replica.size + index
        return index

    def on_main_process(self, function: Callable[..., Any] | None = None) -> Any:
        return self._only_if("is_main_process", super().on_main_process(function))

    def on_local_main_process(self, function: Callable[..., Any] | None = None) -> Any:
        return self._only_if("is_local_main_process", super().on_local_main_process(function))

    def _only_if(self, condition: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Accelerate asks once, as it decorates. We ask at each call, since the main process may move."""

        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if getattr(self, condition) else None

        return guarded if self._replica else function

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._writes:
            super().print(*args, **kwargs)

    # Preparing.

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with self._inside():
            return super().prepare(*args, **kwargs)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if type(data_loader) is PreparedLoader:
            return data_loader
        with self._inside():
            loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self._replica is None:
            return loader
        if self._training_loader is None:
            self._training_loader = loader
        lanes = self._replica.lanes if loader is self._training_loader else 1
        return PreparedLoader(self, loader, lanes)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        require_first_training(self._loop is None or prepared is optimizer)
        if self._replica:
            # Accelerate has listed this very object, so we change its class, and do not wrap it.
            prepared.__class__ = PreparedOptimizer
            prepared.accelerator = self
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self._replica:
            prepared.__class__ = PreparedScheduler
            prepared.accelerator = self
            prepared.lanes = self._replica.lanes
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if type(dataloader) is PreparedLoader:
            return dataloader.skipping(num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    # The loop.

    def _is_training_pass(self, loader: Any) -> bool:
        """Whether the pass that begins now will train. A script may evaluate on its training loader too."""
        if loader is not self._training_loader or not (self._optimizers and torch.is_grad_enabled()):
            return False
        is_in_training_mode = any(model.training for model in self._models)
        if self._loop is None:
            self._began_in_training_mode = is_in_training_mode
        return is_in_training_mode or not self._began_in_training_mode

    def _pass_over(self, loader: Any, skipped: int) -> Iterator[Any]:
        """The batches for a `for` over a prepared loader. The first pass that trains makes the loop."""
        assert self._replica is not None
        if self._is_training_pass(loader):
            if self._loop is None:
                self._loop = ScriptLoop(self._replica, self, loader, self._loaded_steps, skipped)
                launch.on_return = self._loop.finish
            return self._loop.training_pass(skipped)
        batches: Iterable[Any] = loader
        if skipped:
            batches = super().skip_first_batches(loader, skipped)
        if self._loop is None:
            return iter(batches)
        number = next((number for number, each in enumerate(self._dataloaders) if each is loader), -1)
        return self._loop.other_pass(number, batches)

    @property
    def sync_gradients(self) -> bool:
        if self._loop:
            self._loop.reads_sync_gradients = True
        return bool(self.gradient_state.sync_gradients)

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self.gradient_state.sync_gradients = value

    @contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        self._is_accumulating = True
        try:
            with nullcontext() if self._loop else super().accumulate(*models):
                yield
        finally:
            self._is_accumulating = False

    def no_sync(self, model: Any) -> Any:
        """Only the Replica knows which of its microbatches is the last."""
        return nullcontext() if self._loop else super().no_sync(model)

    def weigh(self, loss: torch.Tensor, count: Count) -> torch.Tensor:
        """Make a step's gradient the mean over all of its tokens, and not over its batches.

        Call it in every turn of the loop. It works under plain Python too.

        Args:
            loss: The mean over this batch's tokens. It is returned as it is.
            count: How many tokens that is.

        Raises:
            ValueError: If `count` is not a whole number, 0 or more, or the engine keeps its own gradients.

        Example:
            ```python
            accelerator.backward(accelerator.weigh(loss, (labels != -100).sum()))
            ```
        """
        if self.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
            raise ValueError("weigh() cannot reach this engine's gradients. Use DDP or FSDP2.")
        self._counted.note(count)
        return loss

    def evaluate(self, loader: Any, function: Callable[[Any], Any]) -> Any:
        """One pass over a held-out loader, which the replicas share. All must call it at the same place.

        It works under plain Python too.

        Args:
            loader: One that `prepare` has returned.
            function: Takes a batch, and returns a tensor with a row for each sample, or a tuple or dict of
                such tensors. It runs in eval mode, without gradients, and not on every replica.

        Returns:
            The same with a row for each of the loader's samples, as from `gather_for_metrics`.

        Raises:
            ValueError: If the loader has no batch.

        Example:
            ```python
            hits = accelerator.evaluate(held_out, lambda batch: model(batch[0]).argmax(-1) == batch[1])
            accuracy = hits.float().mean()
            ```
        """

        def gathered(batch: Any) -> Any:
            return self.gather_for_metrics(function(batch))

        results = None
        with evaluating(self._models):
            if self._loop and type(loader) is PreparedLoader:
                results = self._loop.evaluate(loader.wrapped, gathered)
            if results is None:
                results = [gathered(batch) for batch in loader]
        if not results:
            raise ValueError(
                "evaluate(): the loader has no batch. Turn drop_last off, or give it more samples."
            )
        return send_to_device(concatenate(results), self.device)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        backward = partial(super().backward, **kwargs)
        if self._replica is None:
            backward(self._counted.weigh(loss))
            if self.sync_gradients:
                parameters = (each for model in self._models for each in model.parameters())
                self._counted.end_step(parameters, self.gradient_accumulation_steps)
            return
        if self._loop is None:
            raise UnfitLoop(
                "it trains outside a loop over a prepared loader, so replicas cannot share its batches. Give "
                "`prepare` the model, the optimizer and the DataLoader, and loop over the loader it returns"
            )
        if self.gradient_accumulation_steps > 1 and not self._is_accumulating:
            raise UnfitLoop("gradient_accumulation_steps needs `with accelerator.accumulate(model)`")
        self._loop.backward(loss, self._counted.take_count(), backward, accumulates=self._is_accumulating)

    @property
    def _has_gradients(self) -> bool:
        """False until a step's gradients are the job's mean. Clipping or unscaling before that is skipped."""
        return self._loop is None or self._loop.has_gradients

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self._has_gradients:
            super().unscale_gradients(optimizer)

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_gradients:
            return super().clip_grad_norm_(*args, **kwargs)
        return torch.zeros((), device=self.device)

    def clip_grad_value_(self, *args: Any, **kwargs: Any) -> None:
        if self._has_gradients:
            super().clip_grad_value_(*args, **kwargs)

    def _step_optimizer(self, optimizer: PreparedOptimizer, closure: Any) -> None:
        if self._loop is None or closure is not None:
            raise UnfitLoop("optimizer.step() must follow accelerator.backward(loss), and take no closure")
        self._loop.step(optimizer)

    @property
    def _is_mid_update(self) -> bool:
        """Whether the script has stepped some of its optimizers, which wait for the rest."""
        return bool(self._loop and self._loop.turns and self._loop.turns.stepped)

    def _require_whole_update(self) -> None:
        if self._is_mid_update:
            raise UnfitLoop("its optimizers are stepped together. Step them all before any scheduler")

    def check_trigger(self) -> bool:
        check = super().check_trigger
        return self._loop.check_trigger(check) if self._loop else bool(check())

    def end_training(self) -> None:
        if self._loop:
            self._loop.finish()
            self._follow_writer()
        super().end_training()

    # Trackers.

    def init_trackers(self, *args: Any, **kwargs: Any) -> None:
        start = partial(super().init_trackers, *args, **kwargs)
        if self._replica is None:
            start()
            return
        self._waiting_trackers = list(self.log_with)
        self._start_trackers = start
        # While others train, one of them has the trackers.
        if self._loop or not self._replica.has_peers:
            self._follow_writer()

    def _follow_writer(self) -> None:
        """Starts the trackers if this replica has become the writer, and leaves W&B's if it is no longer."""
        assert self._replica is not None
        if self._waiting_trackers and self._writes:
            share_wandb_run(self._replica)
            # Accelerate starts all that `log_with` names, so for a moment that has only those that wait.
            running = self.trackers
            wanted = self.log_with
            self.trackers = []
            self.log_with = self._waiting_trackers
            with vitals.slow(None):
                self._start_trackers()
            self.trackers = running + self.trackers
            self.log_with = wanted
            self._waiting_trackers = []
        elif not self._writes and any(tracker.name == "wandb" for tracker in self.trackers):
            with vitals.slow(None):
                leave_wandb_run()
            self.trackers = [tracker for tracker in self.trackers if tracker.name != "wandb"]
            self._waiting_trackers = [each for each in self.log_with if str(each) == "wandb"]

    def log(self, *args: Any, **kwargs: Any) -> None:
        if self._writes:
            super().log(*args, **kwargs)

    # Files.

    def _write(self, purpose: str, write: Callable[[], object], *, on_all_ranks: bool) -> None:
        """Has one replica write some files. A replay writes none, since the job has written them before."""

        def as_the_whole_world() -> None:
            with self._inside():
                write()

        if self._loop and not (self._is_replaying or self._is_inside):
            self._loop.run.write(purpose, as_the_whole_world, on_all_ranks=on_all_ranks)
        elif self._writes:
            as_the_whole_world()

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        self._write(f"file {f}", partial(super().save, obj, f, *args, **kwargs), on_all_ranks=False)

    def save_model(self, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        save = partial(super().save_model, model, save_directory, *args, **kwargs)
        self._write(f"model in {save_directory}", save, on_all_ranks=self.is_fsdp2)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        save = partial(super().save_state, output_dir, *args, **kwargs)
        if self._replica is None:
            return save()
        project = self.project_configuration
        number = self.save_iteration
        note = SaveNote(self._replica.run_name, self._loop.steps if self._loop else self._loaded_steps)
        on_all_ranks = self.is_fsdp2 or project.automatic_checkpoint_naming
        self._write(
            f"state in {output_dir}", partial(save_with_note, self, note, save), on_all_ranks=on_all_ranks
        )
        # A replica that has not written the checkpoint must count it too.
        project.iteration = max(project.iteration, number + 1)
        if project.automatic_checkpoint_naming:
            return Path(self.project_dir, "checkpoints", f"checkpoint_{project.iteration - 1}")
        return Path(output_dir)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        def note_steps(_: object, folder: str) -> None:
            self._loaded_steps = read_note(folder).step

        if self._loop:  # It is after training, as for the best checkpoint. No replica may heal from that.
            self._loop.finish()
        with self._inside(), self.register_load_state_pre_hook(note_steps):
            super().load_state(*args, **kwargs)
