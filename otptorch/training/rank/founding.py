"""Getting a first state at a quorum: from a peer that has one, or else the lowest replica founds it."""

import time
from collections.abc import Callable

from otptorch.journal.causes import LostState
from otptorch.journal.events import CheckpointRestored
from otptorch.runtime.link import Failed, current_link
from otptorch.training.rank.vitals import vitals
from otptorch.training.script.manager import Manager
from otptorch.training.state.checkpoints import Checkpointer
from otptorch.training.state.state import State


def heal_or_found(
    manager: Manager, state: State, checkpointer: Checkpointer | None, initialise: Callable[[], None]
) -> bool:
    """True if we healed. That quorum is then still open, and the others are waiting in its sync."""
    asked_at = time.monotonic()
    while not manager.current_step():
        manager.start_quorum()
        if manager.current_step():
            return True
        is_founding = manager.should_commit() and not manager.quorum.max_step
        if is_founder := is_founding and manager.settings.replica == min(manager.epoch.replicas):
            _found(manager.epoch.committed_step, asked_at, state, checkpointer, initialise)
        # To TorchFT, step 0 means no state: the others will now heal from the founder.
        manager.load_state_dict({"step": int(is_founder), "batches_committed": 0})
        manager.is_new = not is_founder
    return False


def _found(
    committed: int,
    asked_at: float,
    state: State,
    checkpointer: Checkpointer | None,
    initialise: Callable[[], None],
) -> None:
    link, began = current_link(), time.monotonic()
    with vitals.slow(None):
        if checkpointer and checkpointer.restore():
            if link.identity.rank == 0:
                step, phases = (
                    state.progress.step,
                    {"quorum": began - asked_at, "transfer": time.monotonic() - began},
                )
                link.send(CheckpointRestored(step, max(0, committed - step), phases))
        elif committed:
            link.send(Failed(LostState(committed)))
            raise SystemExit(1)
        else:
            initialise()
