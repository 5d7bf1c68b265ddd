"""What a replica's state machine asks of the rank that runs it, and what each action gives back.

loop/driver.py carries these out with torch and sockets, and tests/simulation with neither. A step makes
several of them, so they are `Struct`s, which are much quicker to make than frozen dataclasses.
"""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from otptorch.training.protocol import messages
from otptorch.training.protocol.progress import Optimizers, Progress
from otptorch.training.protocol.sync import Agreement, Header

# With the roster and the replica's other ranks. These give every rank the same answer.


class Send(Struct, frozen=True):
    """Send this to the roster or the journal. Only rank 0 does."""

    message: object


class Receive(Struct, frozen=True):
    """Gives the next reply or notice that rank 0 has had. Without `wait`, None if there is none yet."""

    wait: bool


class Tally(Struct, frozen=True):
    """Gives the sums of these numbers over the replica's ranks."""

    numbers: Sequence[float]


class FirstOf(Struct, frozen=True):
    """Gives the value of the lowest rank that has one."""

    value: object


# A sync. Each rank talks to the ranks of its own number in the other replicas, and may fail alone.


class Offer(Struct, frozen=True):
    """Prepare this round's work for the average. Gives whether it is finite."""


class ShareHeaders(Struct, frozen=True):
    """Add what only the rank knows to `header`. Gives all headers by replica, or None on failure.

    If the quorum's last sync has planned early sums, which run beside the backward pass, those come first.
    """

    quorum: messages.Train
    header: Header


class Compare(Struct, frozen=True):
    """Compare the members' whole states. Gives a `Drift`, True if they are equal, or False on failure."""

    agreement: Agreement


class Doubt(Struct, frozen=True):
    """While `is_doubted`, the state is known to differ from a peer's, and no thread may save it."""

    is_doubted: bool


class Average(Struct, frozen=True):
    """Average what early sums have left of the contributors' work. Gives whether there was no error.

    Like those, it overwrites the gradients of microbatches, and works on copies of anything else.
    """

    agreement: Agreement


class Confirm(Struct, frozen=True):
    """Gives whether every peer has shown, by one more collective, that it saw the average end well."""


class ReportFailure(Struct, frozen=True):
    """Tell the roster why this rank's sync failed, and wait until the quorum has been dissolved."""

    quorum: int


class StopAveraging(Struct, frozen=True):
    """The quorum is over, so end any early sums. Gives whether our own work is still intact."""


class DropMicrobatches(Struct, frozen=True):
    """Forget this step's microbatches, with their gradients and what they have logged."""


class Apply(Struct, frozen=True):
    """Put the average into the model. In the middle of a step, `progress` comes with the `Update`."""

    progress: Progress | None


# A step.


class SkipStep(Struct, frozen=True):
    """The loss or the gradients are not finite. Undo what the forward pass did to the buffers."""


class Update(Struct, frozen=True):
    """Step the optimizers if `is_taken`, and make `progress` the state's own.

    With `optimizers`, only those are stepped, and the step goes on.
    """

    is_taken: bool
    progress: Progress
    optimizers: Optimizers | None = None


class MakeCalls(Struct, frozen=True):
    """Call the trainer's endpoints, as every replica does at this step. `answerer` sends the results."""

    calls: Sequence[messages.TrainerCall]
    answerer: int


class Redeal(Struct, frozen=True):
    """The data is now dealt among other replicas. Make `progress`, which says so, the state's own."""

    progress: Progress


# A donor's side of a heal, which has two parts: see state/heal/snapshot.py. Other threads send them.


class GiveBulk(Struct, frozen=True):
    """Begin to send. If the donor `trains_on` meanwhile, what its steps would change is copied first."""

    number: int
    trains_on: bool


class GiveRest(Struct, frozen=True):
    """With `repeats_turn`, our loop has yet to finish the turn of our last step, so the joiner's does it."""

    number: int
    trains_on: bool
    repeats_turn: bool = False


class Lend(Struct, frozen=True):
    """Send the bulk from where it lies, while the next step is computed. It has gone before the update."""

    number: int


class CancelDonations(Struct, frozen=True):
    """What was being sent is about to change."""


# Getting a state.


class FetchBulk(Struct, frozen=True):
    """Receive the first part of a heal, into the live tensors if `in_place`. Gives whether it arrived."""

    heal: messages.Heal
    in_place: bool


class FetchRest(Struct, frozen=True):
    """Receive the second part. Gives whether it arrived."""


class HasReceived(Struct, frozen=True):
    """Gives whether anything at all of this heal has arrived."""


class Loaded(NamedTuple):
    """What a joiner learns from the last part of its heal."""

    progress: Progress
    # If False, the donor is waiting for a quorum, which will not form without the joiner.
    donor_trains_on: bool
    # Whether the donor's loop has changed the state in the turn that ours is about to run from its top.
    is_mid_turn: bool = False


class Load(Struct, frozen=True):
    """Load what was fetched. Gives a `Loaded`, or None if loading destroyed what had come in place."""


class Restore(Struct, frozen=True):
    """Found the job's state. Gives its `Progress`, or ends the process if committed steps are lost."""

    found: messages.Found


class Adopt(Struct, frozen=True):
    """Every rank has the same whole state, which may now be trained on, donated and saved."""

    progress: Progress


# Saving.


class Save(Struct, frozen=True):
    """Copy the state, and write it in the background."""


class SaveAndWait(Struct, frozen=True):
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


def all_ranks(claim: bool) -> Acting[bool]:
    """Whether the claim holds on every rank of this replica. Each rank must ask, and all get one answer."""
    (objections,) = yield Tally([not claim])
    return not objections
