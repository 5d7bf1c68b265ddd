"""Accelerate's Accelerator, for `otptorch launch --replicas`. See docs/accelerate.md."""

from otptorch.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
