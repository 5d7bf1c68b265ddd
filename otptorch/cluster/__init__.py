"""Allocators: where a supervisor's `on=` gets hosts from."""

from otptorch.cluster.allocator import AllocationError, Allocator
from otptorch.cluster.booking import Order
from otptorch.cluster.kubernetes import Kubernetes
from otptorch.cluster.local import Local
from otptorch.cluster.remote import Cluster
from otptorch.cluster.skypilot import SkyPilot
from otptorch.cluster.slurm import Slurm
from otptorch.runtime.mirror import shipped

__all__ = [
    "AllocationError",
    "Allocator",
    "Cluster",
    "Kubernetes",
    "Local",
    "Order",
    "SkyPilot",
    "Slurm",
    "shipped",
]
