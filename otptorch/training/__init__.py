"""Fault-tolerant training as a supervision tree. Importing this does not import torch."""

from typing import TYPE_CHECKING

from otptorch.training.compat import titan_triton
from otptorch.training.control.faults import Faults
from otptorch.training.control.job import JobHandle, TrainingJob
from otptorch.training.rank.vitals import slow_section
from otptorch.training.settings import Checkpoints, DiLoCo, EveryStep, LocalSGD, Timeouts
from otptorch.training.workloads import Script, Titan

if TYPE_CHECKING:
    from otptorch.training.loop.replica import Replica

__all__ = [
    "Checkpoints",
    "DiLoCo",
    "EveryStep",
    "Faults",
    "JobHandle",
    "LocalSGD",
    "Replica",
    "Script",
    "Timeouts",
    "Titan",
    "TrainingJob",
    "slow_section",
]

# So that a spec file can import a TorchTitan config on a machine without triton.
titan_triton.install()


def __getattr__(name: str) -> object:
    """`Replica` is imported only when it is asked for, since it imports torch."""
    if name == "Replica":
        from otptorch.training.loop.replica import Replica

        return Replica
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
