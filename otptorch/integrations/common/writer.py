"""What follows the writer, the one replica that feeds the loggers and writes the output folder."""

import math
import os
import sys

from otptorch.training.loop.framework import FrameworkReplica


class MainProcess:
    """Answers a script that asks whether it is the main process.

    One that asks before training may do set-up on its main process alone, such as opening a file, which no
    other replica would then have. So its main process is then *pinned* to replica 0, and the others wait for
    that one, or else what the question guards would be left out while it is away.

    If the script `is_replayed`, a replacement runs the code after the job's last step again. So only a step
    that follows the question has to wait.
    """

    def __init__(self, replica: FrameworkReplica, *, is_replayed: bool) -> None:
        self._replica = replica
        self._is_replayed = is_replayed
        self._is_pinned = False

    def answer(self, *, is_set_up: bool) -> bool:
        """Whether this replica is the main one. `is_set_up` says that the script asks before training."""
        replica = self._replica
        self._is_pinned |= is_set_up
        if not self._is_pinned:
            return replica.is_writer
        if not self._is_replayed:
            replica.need_first_replica(math.inf)
        elif replica.has_joined:
            replica.need_first_replica(replica.steps_done + 1 + replica.is_mid_step)
        return replica.index == 0


def share_wandb_run(replica: FrameworkReplica) -> None:
    """Call it before a logger starts. Weights & Biases then goes on with the run that another has begun."""
    os.environ.setdefault("WANDB_RUN_ID", replica.run_name)
    os.environ.setdefault("WANDB_RESUME", "allow")


def leave_wandb_run() -> None:
    """Lets go of the Weights & Biases run, which must have one process at a time."""
    wandb = sys.modules.get("wandb")
    if wandb and wandb.run:
        wandb.finish()
