"""The pace of snapshots on a made-up clock, and what a slot holds, in one process."""

import pytest
import torch

from otptorch.runtime.keeper.requests import LABEL_BYTES
from otptorch.training import EveryStep
from otptorch.training.protocol.progress import Progress
from otptorch.training.protocol.snapshots import (
    SMALL_BYTES,
    SlotLabel,
    SlotTurns,
    SnapshotName,
    SnapshotPace,
    Vote,
    newest_snapshot,
)
from otptorch.training.state.snapshots.packing import SharePacker, UnpackedShare
from otptorch.training.state.state import State
from tests.training import probes


def steps_with_snapshots(size, copy_seconds, step_seconds):
    turns, pace, taken = SlotTurns(0), SnapshotPace(), []
    for step, seconds in enumerate(step_seconds):
        vote = Vote(wait=pace.wait, interval=pace.interval)
        if turns.is_time_to_meet(1, 0, is_alone=True) and turns.decide(vote, step):
            pace.taken(size, copy_seconds)
            taken.append(step)
        pace.turn_ended(seconds)
    return taken


@pytest.mark.parametrize("copy_seconds", [0.001, 0.01, 0.5])
@pytest.mark.parametrize("steps", [[0.1] * 5000, [1.0] * 100 + [0.1] * 4000, [0.01] * 5000 + [1.0] * 450])
def test_snapshots_take_under_2_percent_of_the_time_and_are_not_needlessly_rare(copy_seconds, steps):
    taken = steps_with_snapshots(SMALL_BYTES + 1, copy_seconds, steps)
    share = (len(taken) - 1) * copy_seconds / sum(steps)
    assert share < 0.02
    assert share > 0.004 or len(taken) > len(steps) / 8


def test_a_small_state_is_taken_every_second_step_however_short_the_steps_are():
    assert steps_with_snapshots(SMALL_BYTES, 0.001, [0.001] * 8) == [0, 1, 3, 5, 7]
    assert steps_with_snapshots(SMALL_BYTES, 0.001, [0.1] * 4) == [0, 1, 2, 3]


def test_the_newest_whole_snapshot_is_chosen_unless_a_checkpoint_is_newer():
    older, newer = SnapshotName(1, 1, 10, 0, 0), SnapshotName(1, 2, 20, 0, 1)
    shares = [("a", older, 0), ("b", older, 1), ("c", older, 1), ("a", newer, 0), ("b", newer, 0)]
    found = [(host, SlotLabel(name, rank, 99)) for host, name, rank in shares]
    whole = newest_snapshot(found, ranks=2, checkpoint_step=10)
    assert whole.name == older and [places for _, places in whole.shares] == [["a"], ["b", "c"]]
    assert newest_snapshot(found, ranks=2, checkpoint_step=11) is None


def test_half_of_a_label_is_no_label():
    label = SlotLabel(SnapshotName(1, 2, 3, 4, 1), 5, 600)
    assert SlotLabel.decode(label.encode()) == label
    for written in range(60):
        assert SlotLabel.decode(label.encode()[:written].ljust(LABEL_BYTES, b"\0")) is None


class Awkward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.half_precision = torch.nn.Parameter(torch.randn(5).bfloat16())
        self.frozen = torch.nn.Parameter(torch.randn(3), requires_grad=False)
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("mask", torch.rand(7) < 0.5)
        self.scale = torch.rand(())

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def awkward_state(steps):
    model = Awkward()
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    for _ in range(steps):
        (model.conv(torch.randn(1, 2, 4, 4)).sum() + model.half_precision.sum()).backward()
        optimizer.step()
    return State([model], {"optimizer": optimizer}, EveryStep())


def test_a_slot_has_no_label_while_it_is_written_and_gives_back_a_state_that_shares_nothing_with_it():
    def digest(state):
        return probes.digest([state.parts[0].state_dict(), state.state_dicts()])

    theirs, ours = awkward_state(steps=2), awkward_state(steps=0)
    share = SharePacker(theirs).pack(Progress(step=2))
    memory, halfway = memoryview(bytearray(share.size)), []
    label = SlotLabel(SnapshotName(1, 1, 2, 0, 0), 0, share.size)
    for _ in range(2):
        share.write(label, memory, lambda: halfway.append(SlotLabel.decode(bytes(memory[:LABEL_BYTES]))))
    assert halfway == [None, None] and memory[:LABEL_BYTES] == label.encode()

    unpacked = UnpackedShare(ours, memory)
    assert digest(ours) != digest(theirs) and unpacked.progress.step == 2
    unpacked.load()
    memory[:] = bytes(share.size)
    assert digest(ours) == digest(theirs)
