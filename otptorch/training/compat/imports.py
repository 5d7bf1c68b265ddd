"""Work-arounds are applied when their subject is imported."""

from otptorch.runtime.imports import when_imported

__all__ = ["when_imported"]
