"""torchtitan 0.3.0: each start writes TensorBoard files to a folder named after the minute, and flushes them
every two minutes. A replica's curve would break into a run for each restart, with holes before each kill.
"""

import re
from typing import Any

from torchtitan.components import metrics

_STAMP = re.compile(r"/\d{8}-\d{4}(?=(/(replica|rank)_\d+)*$)")


class _Continuous(metrics.TensorBoardLogger):  # type: ignore[misc]
    def __init__(self, log_dir: str, tag: str | None = None) -> None:
        self.tag, self.writer = tag, None
        self._folder = _STAMP.sub("", log_dir)

    def log(self, values: dict[str, Any], step: int) -> None:
        # Only now is the step known. An earlier attempt's points from there on were never committed.
        self.writer = writer = self.writer or metrics.SummaryWriter(
            self._folder, purge_step=step, max_queue=1000
        )
        super().log(values, step)
        writer.flush()

    def close(self) -> None:
        if self.writer:
            super().close()


def apply() -> None:
    metrics.TensorBoardLogger = _Continuous
