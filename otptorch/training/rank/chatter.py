"""Keeping TorchFT's own log off the console. It has lines for each step, and for each failure survived."""

import logging

from otptorch.runtime.link import Aside, current_link


class _ToOutputFile(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        current_link().send(Aside(f"{self.format(record)}\n"))


def send_torchft_log_aside() -> None:
    """From now on it goes to this rank's output file alone."""
    logger = logging.getLogger("torchft")
    if logger.propagate:
        logger.propagate = False
        logger.addHandler(_ToOutputFile())
