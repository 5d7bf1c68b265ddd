"""The methods of a Lightning strategy that act otherwise in a job with replicas."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import strategies
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from otptorch.integrations.common.batches import InRows
from otptorch.integrations.common.run import job_replica, lanes_of
from otptorch.integrations.common.writer import MainProcess
from otptorch.integrations.lightning.fit import Fit
from otptorch.integrations.lightning.outputs import Outputs, preparing_data_in_turn
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals


def _is_asked_by_lightning() -> bool:
    """Whether the code that reads `is_global_zero`, through any number of such properties, is Lightning's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "is_global_zero":
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").startswith("lightning."))


class _Replicated(strategies.ParallelStrategy):
    """What both strategies add to the one that they have within a replica."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._replica = job_replica()
        self._fit: Fit | None = None
        if self._replica:
            self._main_process = MainProcess(self._replica)
            self._outputs = Outputs(self._replica)
        super().__init__(*args, **kwargs)

    @property
    def is_global_zero(self) -> bool:
        if self._replica is None or self.global_rank or (self._fit and self._fit.is_in_once):
            return bool(self.global_rank == 0)
        if _is_asked_by_lightning():
            return self._outputs.are_ours
        return bool(self._main_process)

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        if self._replica:
            self._outputs.tell_rank()

    def _configure_launcher(self) -> None:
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
        assert self._replica is not None
        ranks = self.num_nodes * self.num_processes
        if ranks != self._replica.size:
            raise UnfitLoop(
                f"its Trainer's devices and num_nodes make {ranks} ranks, and a replica has "
                f"{self._replica.size}. Match them to --nproc-per-node and --nnodes"
            )
        if trainer.state.fn != "fit":
            return
        if not self.lightning_module.automatic_optimization:
            raise UnfitLoop(
                "with manual optimization, no replica could take over another's share of a step. Leave "
                "automatic_optimization on, or write the loop with replica.step(optimizer=)"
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
            return InRows(dataloader, lanes_of(self._replica))
        return dataloader

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._replica:
            self._fit = Fit(self._replica, self.lightning_module.trainer, self._outputs)

    # A step.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._fit and self._fit.is_idle:
            return torch.zeros((), device=self.root_device)
        return super().training_step(*args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        if self._fit:  # Only the Replica knows which of its microbatches is the last.
            yield
            return
        with super().block_backward_sync():
            yield

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._fit is None:
            return super().backward(closure_loss, *args, **kwargs)
        if self._fit.is_idle:
            return closure_loss
        return super().backward(self._fit.weigh(closure_loss), *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if self._fit is None:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        loss = closure()
        self._fit.end_step(optimizer)
        return loss

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        vitals.progress += 1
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
    """

    @property
    def _is_single(self) -> bool:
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
    """In place of Lightning's own of that name, for FSDP2 and tensor parallelism within a replica."""
