"""torchft 0.2.0: when a sync fails, DiLoCo rolls every survivor back a round, and LocalSGD skips the sync.

Here they sync again among themselves. Both also tell the Manager of each step between syncs, and a
replacement goes to its heal after one step, where upstream trains a whole round and throws it away.
"""

from typing import Any

import torch
from torchft import local_sgd

# How often a failed sync is tried again, before the round is given up as TorchFT would.
_RETRIES = 10
_perform_sync = local_sgd._StreamingDiLoCoFragment.perform_sync


def _local_sgd_sync(self: Any) -> None:
    """In place of `LocalSGD.sync`: each try has a new quorum."""
    manager = self._manager
    for retries_left in range(_RETRIES, -1, -1):
        manager.will_retry = retries_left > 0
        manager.start_quorum()
        self._perform_sync()
        if manager.has_committed:
            break
    self._local_step = 0


def _diloco_sync(self: Any) -> bool:
    """In place of a fragment's `perform_sync`. Returns whether the sync was committed."""
    manager = self._manager
    parameters = list(self._model_fragment.parameters())
    # Upstream overwrites these with the last synced ones before it knows whether the sync succeeded.
    trained = [parameter.detach().clone() for parameter in parameters]
    for retries_left in range(_RETRIES, -1, -1):
        manager.will_retry = retries_left > 0
        if _perform_sync(self) or not retries_left:
            break
        with torch.no_grad():
            for parameter, saved in zip(parameters, trained, strict=True):
                parameter.copy_(saved)
        round = manager.current_step()
        manager.start_quorum()
        if manager.current_step() != round:  # A peer did commit it, and we have healed from that peer.
            fragment = self.siblings[manager.current_step() % len(self.siblings)]
            fragment.prepare_sync()
            return _diloco_sync(fragment)
        self.prepare_sync()
    return bool(manager.has_committed)


def _before_step(self: Any, *_: object) -> None:
    """In place of either class's hook before a step. If we are about to heal, this step ends the round."""
    self._manager.disallow_state_dict_read()
    if self._manager.count_local_step(self._sync_every):
        self._local_step = self._sync_every - getattr(self, "_fragment_sync_delay", 0) - 1


def apply() -> None:
    enter = local_sgd.DiLoCo.__enter__

    # A fragment that has been healed into a later round must find the fragment whose turn that is.
    def enter_and_introduce(self: Any) -> Any:
        for fragment in self._fragments:
            fragment.siblings = self._fragments
        return enter(self)

    local_sgd.DiLoCo.__enter__ = enter_and_introduce
    local_sgd._StreamingDiLoCoFragment.perform_sync = _diloco_sync
    local_sgd.DiLoCo._step_pre_hook = local_sgd.LocalSGD._step_pre_hook = _before_step
    local_sgd.LocalSGD.sync = _local_sgd_sync
