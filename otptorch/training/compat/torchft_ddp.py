"""torchft 0.2.0: its DDP hook asserts that the allreduce succeeded, so a peer's death crashes survivors."""

from typing import Any

import torch
import torch.distributed as dist
import torchft


def _comm_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket through the Manager, which is `state`, and return it whether or not that worked."""
    # After a failure the buffer is garbage, but the Manager knows, and will not commit the step.
    buffer = bucket.buffer()
    state.allreduce(buffer).wait()
    devices: list[Any] = [buffer.device] if buffer.is_cuda else []
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
    future.set_result(buffer)
    return future


def apply() -> None:
    torchft.DistributedDataParallel._comm_hook = staticmethod(_comm_hook)
