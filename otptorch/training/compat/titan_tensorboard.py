"""torchtitan 0.3.0 and 0.4.0: each start writes TensorBoard files to a folder named after the minute, and
flushes them every two minutes. A replica's curve would break into a run for each restart, with holes before
each kill.
"""

import re
from typing import Any

from torch.utils.tensorboard import SummaryWriter

# The minute in a folder's path, which only the folders of replicas and ranks may follow.
_STAMP = re.compile(r"/\d{8}-\d{4}(?=(/(replica|rank)_\d+)*$)")


class _ContinuousLogger:
    """In place of TorchTitan's logger. All attempts write to one folder, and flush each point at once."""

    def __init__(self, log_dir: str, tag: str | None = None) -> None:
        self._folder = _STAMP.sub("", log_dir)
        self._prefix = f"{tag}/" if tag else ""
        self._writer: SummaryWriter | None = None

    def log(self, values: dict[str, Any], step: int) -> None:
        if self._writer is None:
            # Only now is the step known. An earlier attempt's points from there on were never committed.
            self._writer = SummaryWriter(self._folder, purge_step=step, max_queue=1000)
        for name, value in values.items():
            self._writer.add_scalar(self._prefix + name, value, step)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def apply(metrics: Any) -> None:
    """`metrics` is TorchTitan's module of that name, which each release keeps in another package."""
    metrics.TensorBoardLogger = _ContinuousLogger
