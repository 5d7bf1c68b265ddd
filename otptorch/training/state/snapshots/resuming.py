"""Founding the job's state from the newest whole snapshot. No rank loads its share until all have theirs."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from otptorch.runtime.keeper.client import connected
from otptorch.runtime.keeper.requests import LABEL_BYTES
from otptorch.runtime.link import current_link
from otptorch.runtime.wire import KeeperAddress
from otptorch.training.protocol.progress import Progress
from otptorch.training.protocol.snapshots import FindSnapshot, NewestSnapshot, SlotLabel, SnapshotName
from otptorch.training.rank.ranks import Ranks
from otptorch.training.settings import RankSettings
from otptorch.training.state.snapshots.packing import UnpackedShare
from otptorch.training.state.state import State

# A host may be given back while we fetch from it, and its shares are then elsewhere.
_TRIES = 3
# A controller that has taken over may not have heard the question.
_REPEAT_SECONDS = 5.0


class Resumed(NamedTuple):
    """The snapshot that the state has been loaded from."""

    name: SnapshotName
    progress: Progress
    # The job has got no further since it last resumed, and may be about to give up. So it saves at once.
    saves_first: bool


def resume(settings: RankSettings, state: State, ranks: Ranks) -> Resumed | None:
    """All ranks call this, and get one answer. With None there is no snapshot, and the state is as it was."""
    for _ in range(_TRIES):
        newest = NewestSnapshot(None)
        if ranks.is_leader:
            newest = _ask(settings)
        newest = ranks.from_leader(newest)
        if newest.snapshot is None:
            return None
        label, keepers = newest.snapshot.shares[ranks.rank]
        memory = _fetch(label, keepers, settings.secret)
        if not ranks.all(memory is not None):
            continue
        assert memory is not None
        share = UnpackedShare(state, memory)
        share.load()
        if memory[:LABEL_BYTES] != label.encode():
            raise ConnectionError("a snapshot was overwritten while it was being loaded")
        # A checkpoint that was being written at the crash is due again.
        saved_step = min(share.progress.saved_step, newest.saved_step)
        progress = replace(share.progress, version=None, saved_step=saved_step)
        return Resumed(label.snapshot, progress, newest.saves_first)
    return None


def _ask(settings: RankSettings) -> NewestSnapshot:
    """Ask the controller for the newest whole snapshot, until it answers."""
    link = current_link()
    deadline = time.monotonic() + settings.timeouts.startup
    while time.monotonic() < deadline:
        link.send(FindSnapshot())
        with suppress(TimeoutError):
            return link.expect(NewestSnapshot, timeout=_REPEAT_SECONDS)
    raise TimeoutError("The controller has not said within Timeouts.startup whether there is a snapshot.")


def _fetch(label: SlotLabel, keepers: Sequence[KeeperAddress], key: bytes) -> memoryview | None:
    """The share with that label, from the first of the keepers that still has it."""
    for address in keepers:
        with suppress(OSError), connected(address, key) as keeper:
            memory = keeper.get(label.snapshot.block(label.rank), label.size)
            if memory[:LABEL_BYTES] == label.encode():
                return memory
    return None
