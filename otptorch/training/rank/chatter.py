"""Keeping TorchFT's own log off the console. It has lines for each step, and for each failure survived."""

import logging

from otptorch.runtime.link import Aside, current_link


class _ToOutputFile(logging.Handler):
    """Sends each record to the controller, which writes it to the rank's output file alone."""

    def emit(self, record: logging.LogRecord) -> None:
        current_link().send(Aside(f"{self.format(record)}\n"))


def send_torchft_log_aside() -> None:
    """From now on, TorchFT's log goes to this rank's output file alone. A second call changes nothing."""
    logger = logging.getLogger("torchft")
    if logger.propagate:
        logger.propagate = False
        logger.addHandler(_ToOutputFile())
