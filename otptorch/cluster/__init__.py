"""Allocators: where a supervisor's `on=` gets hosts from."""

from otptorch.cluster.allocator import AllocationError, Allocator, Request
from otptorch.cluster.local import Local

__all__ = ["AllocationError", "Allocator", "Local", "Request"]
