"""Which batch of a framework's loader each microbatch of the job is.

To the job, microbatches are blocks in one endless sequence, as those of `replica.loader` are. Before each
step, the feed is told at which batch of which epoch that step begins.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from otptorch.integrations.common.batches import EpochBatches
from otptorch.training.loop.data.seeds import derive
from otptorch.training.protocol.dealing import Hand, Piece
from otptorch.training.protocol.place import Place, Plan, Position


class StepLayout(NamedTuple):
    """Where one step lies. `first` and `stop` are numbers of batches in the epoch."""

    step: int
    epoch: int
    first: int
    stop: int
    # Under LocalSGD and DiLoCo: the batches of a whole step, and those that an epoch is cut off after.
    full_step: int = 0
    epoch_size: int = 0


class Dealt(NamedTuple):
    """One microbatch: the loader's batch, with its epoch and its number in that."""

    batch: Any
    epoch: int
    number: int


class FrameworkFeed:
    """The `Feed` of a framework's loader. Its `layout` is set before each step.

    `open_epoch` gives the batches of an epoch. `block` is how many samples a microbatch stands for in the
    job's sequence, which is about how many it has.
    """

    def __init__(self, open_epoch: Callable[[int], EpochBatches], block: int) -> None:
        self.layout = StepLayout(0, 0, 0, 0)
        self._open_epoch = open_epoch
        self._block = block

    def plan(self, place: Place, per_step: int | None) -> Plan:
        """How the step is cut into microbatches."""
        layout = self.layout
        # Replicas whose plans differ in `size` are refused. Within a round, it must not change.
        size = layout.epoch_size or derive(self._open_epoch(layout.epoch).mark, layout.first, layout.stop)
        per_step = layout.full_step or layout.stop - layout.first
        return Plan("samples", per_step=per_step, size=size, batch_size=self._block)

    def _offset(self, hand: Hand) -> int:
        """What to add to the number of a block in the job's sequence, for that of its batch."""
        place = hand.place
        layout = self.layout
        # The block with which this step begins. Within a round, the place is still that of the last sync.
        due = (place.samples + place.owed) // self._block + (layout.step - place.step) * layout.full_step
        return layout.first - due

    def _locate(self, piece: Piece, hand: Hand) -> tuple[int, int]:
        """The epoch and the number of the batch that a piece of the job's sequence stands for."""
        layout = self.layout
        number = piece.spans[0][0] // self._block + self._offset(hand)
        if not layout.full_step:
            return layout.epoch, number
        # All steps of a round are of one size, so an epoch's last is filled up with its first batches. What
        # a dead replica owed may lie in the epoch before.
        padded_size = math.ceil(layout.epoch_size / layout.full_step) * layout.full_step
        epochs_on, number = divmod(number, padded_size)
        return max(0, layout.epoch + epochs_on), number % layout.epoch_size

    def describe(self, piece: Piece, hand: Hand, seed: int) -> tuple[tuple[int, ...], str]:
        """The samples and the name of a microbatch, for the case that it kills its trainer."""
        epoch, number = self._locate(piece, hand)
        return self._open_epoch(epoch).indices(number), f"batch {number} of epoch {epoch}"

    def read(self, piece: Piece, hand: Hand, seed: int, *, reads_ahead: bool) -> list[Any]:
        """Loads the microbatch. With `reads_ahead`, workers go on to those that we are likely to be dealt."""
        epoch, number = self._locate(piece, hand)
        shift = number - piece.spans[0][0] // self._block
        forecast = (each.spans[0][0] // self._block + shift for each in hand.forecast(piece))
        batch = self._open_epoch(epoch).read(number, derive(seed, epoch), forecast if reads_ahead else None)
        return [Dealt(batch, epoch, number)]

    def positions(self, hand: Hand) -> dict[int, Position]:
        """None, since the place in a framework's loader is a part of the run's state."""
        return {}
