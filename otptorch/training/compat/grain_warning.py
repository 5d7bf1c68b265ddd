"""grain 0.2.18, which torchtitan 0.4.0 reads its data with: importing it warns that JAX is not installed.

Nothing here uses JAX, and the warm parent's output goes to the console, where that would look like a fault.
"""

import logging

from otptorch.runtime.imports import when_imported


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Failed to load jax profiler")


def apply() -> None:
    # absl must make its logger itself, because it needs a class of its own for it.
    when_imported("absl.logging", lambda: logging.getLogger("absl").addFilter(_is_worth_showing))
