"""torchft 0.2.0: a failed NCCL call between replicas can end a healthy process or group later on.

Its groups keep torch's watchdog, which ends the process after a peer's error or 10 minutes' wait. And the
timer round each call stays armed if the call raises, and then aborts whichever group is current.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torchft import futures, process_group

_ON_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


@contextmanager
def _timer(callback: Callable[[], None], timeout: timedelta) -> Iterator[None]:
    (armed := ExitStack()).enter_context(futures.context_timeout(callback, timeout))
    try:
        yield
    finally:
        armed.close()  # As if nothing had been raised.


def _without_watchdog(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_quietly(group: Any, *args: Any) -> Any:
        # Each group reads it once, as it is made. A replica's own groups keep their watchdog.
        usual, os.environ[_ON_ERROR] = os.environ.get(_ON_ERROR), "0"
        try:
            formed = create(group, *args)
        finally:
            os.environ[_ON_ERROR] = usual or "3"  # torch's default.
        formed._get_backend(torch.device("cuda"))._set_default_timeout(2 * group._timeout)
        return formed

    return create_quietly


@cache
def apply() -> None:
    process_group.context_timeout = _timer
    process_group.ProcessGroupNCCL._create_pg = _without_watchdog(process_group.ProcessGroupNCCL._create_pg)
