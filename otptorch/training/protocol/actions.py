"""What a replica's state machine asks of the rank that runs it, and what each action gives back.

loop/driver.py carries these out with torch and sockets, and tests/simulation with neither.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from otptorch.training.protocol import messages
from otptorch.training.protocol.progress import Optimizers, Progress
from otptorch.training.protocol.sync import Agreement, Header

# With the roster and the replica's other ranks. These give every rank the same answer.


@dataclass(frozen=True)
class Send:
    """Send this to the roster or the journal. Only rank 0 does."""

    message: object


@dataclass(frozen=True)
class Receive:
    """Gives the next reply or notice that rank 0 has had. Without `wait`, None if there is none yet."""

    wait: bool


@dataclass(frozen=True)
class Tally:
    """Gives the sums of these numbers over the replica's ranks."""

    numbers: Sequence[float]


@dataclass(frozen=True)
class FirstOf:
    """Gives the value of the lowest rank that has one."""

    value: object


# A sync. Each rank talks to the ranks of its own number in the other replicas, and may fail alone.


@dataclass(frozen=True)
class Offer:
    """Prepare this round's work for the average. Gives whether it is finite."""


@dataclass(frozen=True)
class ShareHeaders:
    """Add what only the rank knows to `header`. Gives all headers by replica, or None on failure.

    If the quorum's last sync has planned early sums, which run beside the backward pass, those come first.
    """

    quorum: messages.Train
    header: Header


@dataclass(frozen=True)
class Compare:
    """Compare the members' whole states. Gives a `Drift`, True if they are equal, or False on failure."""

    agreement: Agreement


@dataclass(frozen=True)
class Doubt:
    """While `is_doubted`, the state is known to differ from a peer's, and no thread may save it."""

    is_doubted: bool


@dataclass(frozen=True)
class Average:
    """Average what early sums have left of the contributors' work. Gives whether there was no error.

    Like those, it overwrites the gradients of microbatches, and works on copies of anything else.
    """

    agreement: Agreement


@dataclass(frozen=True)
class Confirm:
    """Gives whether every peer has shown, by one more collective, that it saw the average end well."""


@dataclass(frozen=True)
class ReportFailure:
    """Tell the roster why this rank's sync failed, and wait until the quorum has been dissolved."""

    quorum: int


@dataclass(frozen=True)
class StopAveraging:
    """The quorum is over, so end any early sums. Gives whether our own work is still intact."""


@dataclass(frozen=True)
class DropMicrobatches:
    """Forget this step's microbatches, with their gradients and what they have logged."""


@dataclass(frozen=True)
class Apply:
    """Put the average into the model. In the middle of a step, `progress` comes with the `Update`."""

    progress: Progress | None


# A step.


@dataclass(frozen=True)
class SkipStep:
    """The loss or the gradients are not finite. Undo what the forward pass did to the buffers."""


@dataclass(frozen=True)
class Update:
    """Step the optimizers if `is_taken`, and make `progress` the state's own.

    With `optimizers`, only those are stepped, and the step goes on.
    """

    is_taken: bool
    progress: Progress
    optimizers: Optimizers | None = None


@dataclass(frozen=True)
class MakeCalls:
    """Call the trainer's endpoints, as every replica does at this step. `answerer` sends the results."""

    calls: Sequence[messages.TrainerCall]
    answerer: int


@dataclass(frozen=True)
class Redeal:
    """The data is now dealt among other replicas. Make `progress`, which says so, the state's own."""

    progress: Progress


# A donor's side of a heal, which has two parts: see state/snapshot.py. Other threads do the sending.


@dataclass(frozen=True)
class GiveBulk:
    """Begin to send. If the donor `trains_on` meanwhile, what its steps would change is copied first."""

    number: int
    trains_on: bool


@dataclass(frozen=True)
class GiveRest:
    """With `repeats_turn`, our loop has yet to finish the turn of our last step, so the joiner's does it."""

    number: int
    trains_on: bool
    repeats_turn: bool = False


@dataclass(frozen=True)
class Lend:
    """Send the bulk from where it lies, while the next step is computed. It has gone before the update."""

    number: int


@dataclass(frozen=True)
class CancelDonations:
    """What was being sent is about to change."""


# Getting a state.


@dataclass(frozen=True)
class FetchBulk:
    """Receive the first part of a heal, into the live tensors if `in_place`. Gives whether it arrived."""

    heal: messages.Heal
    in_place: bool


@dataclass(frozen=True)
class FetchRest:
    """Receive the second part. Gives whether it arrived."""


@dataclass(frozen=True)
class HasReceived:
    """Gives whether anything at all of this heal has arrived."""


class Loaded(NamedTuple):
    progress: Progress
    # If not, the donor is waiting for a quorum, and that quorum for us.
    donor_trains_on: bool
    # Whether the donor's loop has changed the state in the turn that ours is about to run from its top.
    is_mid_turn: bool = False


@dataclass(frozen=True)
class Load:
    """Load what was fetched. Gives a `Loaded`, or None if loading destroyed what had come in place."""


@dataclass(frozen=True)
class Restore:
    """Found the job's state. Gives its `Progress`, or ends the process if committed steps are lost."""

    found: messages.Found


@dataclass(frozen=True)
class Adopt:
    """Every rank has the same whole state, which may now be trained on, donated and saved."""

    progress: Progress


# Saving.


@dataclass(frozen=True)
class Save:
    """Copy the state, and write it in the background."""


@dataclass(frozen=True)
class SaveAndWait:
    """Do what a `SaveLast` asks. Gives whether it succeeded."""

    checkpoint: bool


Action = (
    Send
    | Receive
    | Tally
    | FirstOf
    | Offer
    | ShareHeaders
    | Compare
    | Doubt
    | Average
    | Confirm
    | ReportFailure
    | StopAveraging
    | DropMicrobatches
    | Apply
    | SkipStep
    | Update
    | MakeCalls
    | Redeal
    | GiveBulk
    | GiveRest
    | Lend
    | CancelDonations
    | FetchBulk
    | FetchRest
    | HasReceived
    | Load
    | Restore
    | Adopt
    | Save
    | SaveAndWait
)

Result = TypeVar("Result")
# A part of the machine: it yields an action, is sent that action's result, and so on until it returns.
Acting = Generator[Action, Any, Result]
