"""Hugging Face's Trainer, for `otptorch launch --replicas`. See docs/guides/transformers.md."""

from otptorch.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
