"""The methods of a Lightning strategy that act otherwise in a job with replicas.

Outside a job, `_replica` is None, and each method does what Lightning's would. In a job, `_fit` is set from
`on_train_start` on, and the methods of a step pass their work to it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import strategies
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from otptorch.integrations.common.batches import InRows
from otptorch.integrations.common.counting import Count, CountedMean
from otptorch.integrations.common.patching import replaced
from otptorch.integrations.common.run import job_replica
from otptorch.integrations.common.writer import MainProcess
from otptorch.integrations.lightning.fit import Fit
from otptorch.integrations.lightning.outputs import Outputs, preparing_data_in_turn
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import EveryStep


def _is_asked_by_lightning() -> bool:
    """Whether the code that reads `is_global_zero`, through any number of such properties, is Lightning's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "is_global_zero":
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").startswith("lightning."))


class _Replicated(strategies.ParallelStrategy):
    """What both strategies add to the one that they have within a replica."""

    def __init__(self, *args: Any, share_validation: bool = False, **kwargs: Any) -> None:
        self._shares_validation = share_validation
        self._counted = CountedMean()
        self._replica = job_replica()
        self._fit: Fit | None = None
        if self._replica:
            self._main_process = MainProcess(self._replica, is_replayed=False)
            self._outputs = Outputs(self._replica)
        super().__init__(*args, **kwargs)

    @property
    def is_global_zero(self) -> bool:
        if self._replica is None or self.global_rank or (self._fit and self._fit.is_in_once):
            return bool(self.global_rank == 0)
        # Lightning's own uses follow the writer. The script's may guard set-up, and pin the answer.
        if _is_asked_by_lightning():
            return self._outputs.are_ours
        is_set_up = not (self._replica.has_joined or self._is_in_recurring_hook)
        return self._main_process.answer(is_set_up=is_set_up)

    @property
    def _is_in_recurring_hook(self) -> bool:
        """Some hooks that run before the first step run again in each epoch, so they do no set-up."""
        module = self.lightning_module
        if module is None or module._trainer is None:
            return False
        return bool(module.trainer.sanity_checking or module._current_fx_name == "on_train_epoch_start")

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        if self._replica:
            self._outputs.tell_rank()

    def _configure_launcher(self) -> None:
        """In a job, otptorch has started the ranks, and Lightning must start none of its own."""
        if self._replica is None:
            super()._configure_launcher()

    def setup_environment(self) -> None:
        if self._replica:
            trainer = self.lightning_module.trainer
            self._require_fit(trainer)
            self._outputs.attach(trainer)
            connector = trainer._data_connector
            connector.prepare_data = partial(preparing_data_in_turn, connector, self.global_rank)
        super().setup_environment()

    def _require_fit(self, trainer: Any) -> None:
        """Raises UnfitLoop if replicas cannot train with this Trainer's settings."""
        assert self._replica is not None
        ranks = self.num_nodes * self.num_processes
        if ranks != self._replica.size:
            raise UnfitLoop(
                f"its Trainer's devices and num_nodes make {ranks} ranks, and a replica has "
                f"{self._replica.size}. Match them to --nproc-per-node and --nnodes"
            )
        if trainer.state.fn != "fit":
            return
        if not (self.lightning_module.automatic_optimization or self._replica.sync == EveryStep()):
            raise UnfitLoop(
                "with manual optimization, no replica can take over another's batches, as this sync mode "
                "needs. Use --sync every-step, or automatic optimization"
            )
        if is_param_in_hook_signature(self.lightning_module.training_step, "dataloader_iter", explicit=True):
            raise UnfitLoop("training_step takes a dataloader_iter, and replicas deal batches. Take a batch")
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            raise UnfitLoop(
                "a val_check_interval in time would end at another step on each replica. Use batches"
            )

    def process_dataloader(self, dataloader: object) -> object:
        dataloader = super().process_dataloader(dataloader)
        if self._replica and self.lightning_module.trainer.training:
            return InRows(dataloader, self._replica.lanes)
        return dataloader

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._replica:
            self._fit = Fit(
                self._replica,
                self.lightning_module.trainer,
                self._outputs,
                shares_validation=self._shares_validation,
            )

    # A step.

    def weigh(self, loss: torch.Tensor, count: Count) -> torch.Tensor:
        """Make a step's gradient the mean over all of its tokens, and not over its batches.

        Call it in every `training_step`. It works under plain Python too.

        Args:
            loss: The mean over this batch's tokens. It is returned as it is.
            count: How many tokens that is.

        Raises:
            ValueError: If `count` is not a whole number, 0 or more, or the optimization is manual.

        Example:
            ```python
            return self.trainer.strategy.weigh(loss, (labels != -100).sum())
            ```
        """
        if not self.lightning_module.automatic_optimization:
            raise ValueError("weigh() needs automatic optimization. Divide the sum by a constant instead.")
        self._counted.note(count)
        return loss

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        fit = self._fit
        # Lightning's loop has a turn here, and we have no microbatch for it.
        if fit and fit.is_idle:
            return torch.zeros((), device=self.root_device)
        if fit is None or fit.manual_step is None:
            return super().training_step(*args, **kwargs)
        step = fit.manual_step
        clip = self.precision_plugin.clip_gradients

        # Clipping each replica's own gradients would give another result than clipping their mean.
        def clip_the_mean(*arguments: Any, **options: Any) -> None:
            step.average(None)
            clip(*arguments, **options)

        output = None
        # Lightning lets a module leave its step by this exception.
        with replaced(self.precision_plugin, "clip_gradients", clip_the_mean), suppress(StopIteration):
            output = super().training_step(*args, **kwargs)
        fit.end_manual_step()
        return output

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        # Only the Replica knows which of its microbatches is the last.
        if self._fit and self._fit.manual_step is None:
            yield
            return
        with super().block_backward_sync():
            yield

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        fit = self._fit
        if fit and fit.manual_step:
            loss = super().backward(fit.manual_step.before_backward(closure_loss), *args, **kwargs)
            fit.manual_step.after_backward()
            return loss
        if fit is None or not self.lightning_module.automatic_optimization:
            return super().backward(self._counted.weigh(closure_loss), *args, **kwargs)
        if fit.is_idle:
            return closure_loss
        return super().backward(fit.weigh(closure_loss, self._counted.take_count()), *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module

        def closure_of_counted_mean() -> Any:
            loss = closure()
            self._counted.end_step(module.parameters(), module.trainer.accumulate_grad_batches)
            return loss

        if self._fit is None:
            return super().optimizer_step(optimizer, closure_of_counted_mean, *args, **kwargs)
        loss = closure()
        if module.automatic_optimization:
            self._fit.end_step(optimizer)
        else:
            self._fit.update_manually(optimizer)
        return loss

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        vitals.progress += 1
        if self._fit and self._fit.validation:
            return self._fit.validation.step(super().validation_step, args)
        return super().validation_step(*args, **kwargs)

    # Decisions and files, which must be the same for all replicas.

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Lightning broadcasts whether it is time to save or to stop."""
        obj = super().broadcast(obj, src)
        if self._fit and isinstance(obj, bool):
            return self._fit.decide(obj)
        return obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decision = super().reduce_boolean_decision(decision, all)
        return self._fit.decide(decision) if self._fit else decision

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        save = partial(super().save_checkpoint, checkpoint, filepath, storage_options)
        if self._fit and self._fit.run:
            self._fit.run.write(f"checkpoint {filepath}", save, on_all_ranks=True)
        elif self._replica is None or self._outputs.are_ours:
            save()


class Strategy(_Replicated, strategies.DDPStrategy):
    """For `lightning.Trainer(strategy=Strategy())`. It takes the arguments of `DDPStrategy`.

    With several devices it uses DDP among them. With one, it leaves the model and the sampler as they are,
    as Lightning's default does. That holds under plain Python too.

    Args:
        share_validation: Whether each replica computes only a share of the validation batches in `fit`. For
            that, `validation_step` must act only by `self.log`, by calling or updating the module's
            torchmetrics, and by what it returns.

    Example:
        ```python
        from otptorch.integrations.lightning import Strategy

        lightning.Trainer(strategy=Strategy(), max_epochs=3).fit(module, loader)
        ```
    """

    @property
    def _is_single(self) -> bool:
        """Whether a replica has one device, and so needs neither a process group nor DDP."""
        return bool(self.num_nodes * self.num_processes == 1)

    def _configure_launcher(self) -> None:
        if not self._is_single:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self._is_single:
            self.set_world_ranks()
            self.lightning_module.trainer._accelerator_connector.use_distributed_sampler = False
        else:
            super().setup_distributed()

    def setup(self, trainer: Any) -> None:
        if self._is_single:
            strategies.Strategy.setup(self, trainer)
        else:
            super().setup(trainer)

    def _setup_model(self, model: torch.nn.Module) -> Any:
        return model if self._is_single else super()._setup_model(model)


class ModelParallelStrategy(_Replicated, strategies.ModelParallelStrategy):
    """In place of Lightning's own of that name, for FSDP2 and tensor parallelism within a replica.

    It has `share_validation` and `weigh`, as `Strategy` does.
    """
