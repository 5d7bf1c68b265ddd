"""torch 2.11 to 2.16, torchtitan 0.3 and 0.4: their timeouts end the rank that waits, and not the culprit.

A rank that waits in one of its replica's own groups is ended after 10 minutes on NCCL, 30 on Gloo, or 100 s
under TorchTitan. That takes the replica's state with it, even if the rank that it waits for is only healing
or in a slow section. In a job with replicas the controller judges hangs, so these timeouts are put beyond
its verdict. The watchdog still ends a rank whose own group has an error.

This module imports no torch itself, since a cold script must be the first to.
"""

import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

from otptorch.training.rank.vitals import Vitals
from otptorch.training.settings import Timeouts

_MODULES = ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh")
# Every way to give a group a timeout. The private helper also catches a caller that imported
# `init_process_group` or `new_group` by name before we came. `set_timeout` is public from torch 2.14.
_FUNCTIONS = (
    "init_process_group",
    "_new_process_group_helper",
    "split_group",
    "set_timeout",
    "_set_pg_timeout",
)


def set_variables() -> None:
    """Call this before any NCCL group is made.

    An error in any group, such as the one between replicas, sets a flag for the whole process. The monitor
    thread of the process's first group sees it, and aborts the process 8 minutes later, recovered or not.
    """
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"


def lengthen_timeouts(timeouts: Timeouts, vitals: Vitals) -> None:
    """Call this once torch has been imported. A timeout that it replaces is told to the controller."""
    # A rank may wait for another of its replica for as long as that one may wait for other replicas.
    least = timedelta(seconds=max(timeouts.for_quorum, 2 * timeouts.startup))
    vitals.default_timeouts.add(least.total_seconds())

    def lengthen(asked: timedelta | None) -> timedelta:
        if asked is None:
            return least
        if not isinstance(asked, timedelta):
            return asked  # torch will refuse it.
        if asked.total_seconds() not in vitals.default_timeouts:
            vitals.replaced_timeout = max(vitals.replaced_timeout, asked.total_seconds())
        return max(asked, least)

    for module_name in _MODULES:
        namespace = vars(sys.modules[module_name])
        for name in _FUNCTIONS:
            if name in namespace:
                namespace[name] = _with_timeout(namespace[name], lengthen)


def _with_timeout(
    function: Callable[..., Any], lengthen: Callable[[timedelta | None], timedelta]
) -> Callable[..., Any]:
    """Wrap a function of torch's, so that its `timeout` argument, given or not, goes through `lengthen`."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments["timeout"] = lengthen(bound.arguments.get("timeout"))
        return function(*bound.args, **bound.kwargs)

    return call
