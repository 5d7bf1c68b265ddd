"""Lightning's strategies, for `otptorch launch --replicas`. See docs/guides/lightning.md."""

from otptorch.integrations.lightning.strategy import ModelParallelStrategy, Strategy

__all__ = ["ModelParallelStrategy", "Strategy"]
