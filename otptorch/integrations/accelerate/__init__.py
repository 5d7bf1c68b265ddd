"""Accelerate's Accelerator, for `otptorch launch --replicas`. See docs/guides/accelerate.md."""

from otptorch.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
