"""Which replica shows the progress bar, feeds the loggers and writes the output folder."""

import hashlib
import os
import sys

from otptorch.training.loop.replica import Replica


def is_writer(replica: Replica) -> bool:
    """In training, the first replica that had a share of the last step. Before and after, replica 0.

    That is the one which is sure to run the code after the loop, since it is started again if it dies there.
    """
    driver = replica._managed
    if driver is None or driver.is_over or not driver.states_taken:
        return replica.index == 0
    if driver.agreement is None:  # If others were training as we began, one of them is the writer.
        return replica.is_first and not replica._settings.has_peers
    # A joiner may sit its first step out, and would have no loss of its own to log.
    contributors = driver.agreement.contributors
    return replica.index == contributors[0] if contributors else replica.is_first


class MainProcess:
    """Answers a script that asks whether it is the main process.

    One that asks before training may do set-up on its main process alone, such as opening a file, which no
    other replica would then have. So its main process stays in replica 0.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._was_asked_in_set_up = False

    def __bool__(self) -> bool:
        driver = self._replica._managed
        self._was_asked_in_set_up |= driver is None or not driver.states_taken
        return self._replica.index == 0 if self._was_asked_in_set_up else is_writer(self._replica)


def run_name(replica: Replica) -> str:
    """It is the same in all replicas and attempts of one run of the job."""
    return hashlib.sha256(b"run name" + replica._settings.secret).hexdigest()[:12]


def share_wandb_run(replica: Replica) -> None:
    """Call it before a logger starts. Weights & Biases then goes on with the run that another has begun."""
    os.environ.setdefault("WANDB_RUN_ID", run_name(replica))
    os.environ.setdefault("WANDB_RESUME", "allow")


def leave_wandb_run() -> None:
    """A run must have one process at a time."""
    wandb = sys.modules.get("wandb")
    if wandb and wandb.run:
        wandb.finish()
