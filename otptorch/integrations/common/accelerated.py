"""What Accelerate's own scripts and Hugging Face's Trainer, which runs on Accelerate, have in common."""

from collections.abc import Callable
from typing import Any

from accelerate.data_loader import DataLoaderShard
from accelerate.utils import DistributedType, send_to_device, synchronize_rng_states

from otptorch.integrations.common.batches import FrameworkLoader
from otptorch.integrations.common.evaluation import share_pass
from otptorch.integrations.common.run import require_no_fsdp1
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.protocol.sync import UnfitLoop

_FOREIGN_ENGINES = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}


def refuse_engine(name: str) -> UnfitLoop:
    """The error to raise for an engine that replicas cannot work with, such as DeepSpeed."""
    return UnfitLoop(
        f"{name} averages and steps by itself, so replicas cannot. Use DDP or FSDP2 within a replica"
    )


def require_fit_accelerator(replica: FrameworkReplica, accelerator: Any, cpu_setting: str) -> None:
    """Raises UnfitLoop if replicas cannot train with this Accelerator's settings.

    `cpu_setting` is how a script says that its ranks are to work together on the CPU, for the message.
    """
    if accelerator.distributed_type in _FOREIGN_ENGINES:
        raise refuse_engine(_FOREIGN_ENGINES[accelerator.distributed_type])
    require_no_fsdp1(accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2)
    if accelerator.split_batches:
        raise UnfitLoop(
            "split_batches keeps the global batch whatever the number of ranks, and replicas multiply it. "
            "Leave it out, and divide the batch size"
        )
    if accelerator.state.num_processes != replica.size:
        raise UnfitLoop(
            f"a replica has {replica.size} ranks, and Accelerate has not joined them. Without GPUs, set "
            f"{cpu_setting}"
        )


def source_of(loader: Any, *, keeps_workers: bool = False) -> FrameworkLoader:
    """A `FrameworkLoader` for a loader that may have been through `prepare`."""
    # Accelerate's wrappers give a false `__class__`, which `isinstance` would go by too.
    if not issubclass(type(loader), DataLoaderShard):
        return FrameworkLoader(loader, keeps_workers=keeps_workers)

    def shuffle_alike_on_all_ranks() -> None:
        if loader.rng_types is not None:
            synchronize_rng_states(loader.rng_types, loader.synchronized_generator)

    return FrameworkLoader(
        loader, loader.base_dataloader, shuffle_alike_on_all_ranks, keeps_workers=keeps_workers
    )


def to_device(batch: Any, loader: Any) -> Any:
    """Moves the batch as that prepared loader would have. We read its batches without iterating over it."""
    device = getattr(loader, "device", None)
    if device is None:
        return batch
    return send_to_device(batch, device, non_blocking=getattr(loader, "_non_blocking", False))


def share_evaluation(
    replica: FrameworkReplica, purpose: str, loader: Any, function: Callable[[Any], Any]
) -> list[Any] | None:
    """`function(batch)` for each batch of a prepared loader, or None if that can be read only in order.

    The function may call `gather_for_metrics`. Its results are those of rank 0, on the CPU.
    """
    source = source_of(loader, keeps_workers=True)
    if source.is_stream or not issubclass(type(loader), DataLoaderShard):
        return None
    iteration = loader.iteration
    batches = source.open(iteration)

    def as_in_a_pass(number: int, batch: Any) -> Any:
        # By these, `gather_for_metrics` drops the samples that fill up the last batch.
        loader.begin()
        loader.end_of_dataloader = number + 1 == len(loader)
        try:
            result = function(to_device(batch, loader))
        finally:
            loader.end()
        return None if replica.rank else result

    results = share_pass(replica, purpose, batches, len(loader), as_in_a_pass)
    loader.set_epoch(iteration + 1)
    return results[0]
