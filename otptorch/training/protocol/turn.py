"""What a replica's state machine remembers of the present turn and round, and of the roster's notices."""

from dataclasses import dataclass, field

from otptorch.training.protocol.messages import TrainerCall
from otptorch.training.protocol.progress import Optimizers, Progress


@dataclass
class PendingRequests:
    """What the roster's notices have asked for. They take effect at the next sync."""

    # This replica is to leave, or the whole job is to stop.
    leave: bool = False
    stop: bool = False
    # The round is to be cut short, since a drain's grace is running out.
    hurry: bool = False
    # A checkpoint is to be written, since the last one has lost its writer.
    save: bool = False
    # The quorum that is to end.
    regroup: int = 0
    # The calls to the trainer that we have yet to make, in order.
    calls: list[TrainerCall] = field(default_factory=list)


@dataclass
class Round:
    """This replica's own work since the last sync."""

    # Microbatches or batches, or steps in a loop that reads its data by itself.
    work: int = 0
    losses: list[float] = field(default_factory=list)


@dataclass
class Gradient:
    """The gradient that is being computed for the next update."""

    # The hand's `pieces_drawn` and `pieces_computed` when this gradient was begun.
    drawn_before: int = 0
    computed_before: int = 0
    has_microbatches: bool = False
    # The last quorum from which we have taken our share of the microbatches.
    dealt_in: int = 0
    # Whether its numbers have been found not to be finite.
    is_spoilt: bool = False
    # The optimizers that the loop has said it is for.
    optimizers: Optimizers | None = None
    # In the phase CHECKED: whether those optimizers are to step.
    is_taken: bool = False


@dataclass
class Turn:
    """One turn of the training loop. It lasts until the next begins, so it outlasts its step."""

    # The step that it is for, or 0 before the first.
    number: int = 0
    # The progress as the turn began.
    start: Progress = field(default_factory=Progress)
    gradient: Gradient = field(default_factory=Gradient)
    # Where optimizers are stepped in turn: the updates that the loop has asked for, and those that the
    # state has.
    asked: int = 0
    updates: tuple[Optimizers, ...] = ()
    # Whether any optimizer has stepped, and the losses of those updates.
    has_worked: bool = False
    losses: list[float] = field(default_factory=list)
    # How many meetings of each kind the loop has called.
    meetings: dict[str, int] = field(default_factory=dict)
