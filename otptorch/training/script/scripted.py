"""Giving an unchanged TorchFT script our Manager, and reporting its progress."""

from typing import Any

import torch
import torchft
from torch.optim.optimizer import register_optimizer_step_post_hook

from otptorch.journal.events import StepCommitted, StepSkipped
from otptorch.training.compat import torchft_bind, torchft_ddp, torchft_rounds
from otptorch.training.loop.averaging.finite import Streak
from otptorch.training.protocol import messages
from otptorch.training.rank.servers import job_servers
from otptorch.training.rank.standby import park
from otptorch.training.rank.vitals import vitals
from otptorch.training.script import joining
from otptorch.training.script.manager import Manager, PeerError
from otptorch.training.settings import RankSettings


class ScriptManager(Manager):
    """What a script gets as `torchft.Manager`. It reports each step, and refuses one that is not finite."""

    _has_begun = False  # Whether this process has begun to train, with any Manager.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        joining.note_joined()
        super().__init__(*args, **kwargs)
        vitals.watch_stack(is_on=False)  # An earlier Manager of this script may have been shut down.
        # Set by TorchFT's DiLoCo and LocalSGD: see compat/torchft_rounds.py.
        self.will_retry = False
        # For each allreduce of this step: the sum of what we put in, and the tensor that gets the result.
        self._reduced: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._streak = Streak()

    def _begin(self, *, has_rounds: bool) -> bool:
        """At the script's first step, a standby waits to be promoted. True if a peer's state must replace
        ours.
        """
        if ScriptManager._has_begun:
            return False
        ScriptManager._has_begun = True
        if self.settings.standby_for:
            park()
        # A standby's checkpoint is old by now, and a round cut short leaves a scheduler behind.
        if self.settings.standby_for or (has_rounds and self.settings.has_peers):
            self.invalidate()
        return self.is_invalid

    def count_local_step(self, steps_per_round: int) -> bool:
        """Count a step within a round. True if the round should end now, because a heal will discard its
        work.
        """
        must_heal = self._begin(has_rounds=True)
        self.steps_per_round = steps_per_round
        vitals.step(unsynced=True)
        return must_heal

    def start_quorum(self, *args: Any, **kwargs: Any) -> None:
        self._begin(has_rounds=False)
        self._reduced.clear()
        super().start_quorum(*args, **kwargs)
        if self._group_world_size > 1:
            self.wait_quorum()  # Exporting state on TorchFT's thread would race FSDP's forward pass.

    def allreduce(self, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_floating_point():
            self._reduced.append((tensor.detach().sum(dtype=torch.float32), tensor))
        return super().allreduce(tensor, *args, **kwargs)

    def should_commit(self, timeout: object = None) -> bool:
        self._refuse_non_finite()
        committed = super().should_commit()
        if committed:
            vitals.unsynced_steps = 0
        if self._group_rank == 0 and committed:
            self.link.send(StepCommitted(self._step * self.steps_per_round, self._step))
        elif self._group_rank == 0 and not self.will_retry:
            self.link.send(messages.Discarded(self.steps_per_round))
        vitals.stepped |= committed
        return committed

    def _refuse_non_finite(self) -> None:
        """Fail this step if an average is not finite. It counts against us only if our own part was bad."""
        reduced = self._reduced
        self._reduced = []
        if not reduced or self.errored():
            return
        with vitals.waiting():  # On a GPU, this is where the host meets the allreduce.
            if all(result.detach().sum(dtype=torch.float32).isfinite() for _, result in reduced):
                self._streak.count(is_bad=False)
                return
        if all(ours.isfinite() for ours, _ in reduced) or not self.is_participating():
            self.report_error(PeerError("a peer's gradients are not finite"))
            return
        self._streak.count(is_bad=True)
        self.link.send(StepSkipped((self._step + 1) * self.steps_per_round, "the gradients are not finite"))
        self.report_error(PeerError("our gradients are not finite"))

    def shutdown(self, wait: bool = True) -> None:
        self.link.send(messages.Left())
        vitals.watch_stack()
        super().shutdown(wait)


def _count_step(*_: object) -> None:
    vitals.progress += 1


def take_over(settings: RankSettings) -> None:
    """Put our Manager and our work-arounds into TorchFT. Call it as soon as the script imports TorchFT."""
    Manager.settings = settings
    torchft.Manager = torchft.manager.Manager = ScriptManager
    torchft_bind.confine_http_transports(job_servers.new_tunnels)
    torchft_ddp.apply()
    torchft_rounds.apply()
    # Between syncs, optimizer steps are the only sign of life.
    register_optimizer_step_post_hook(_count_step)
