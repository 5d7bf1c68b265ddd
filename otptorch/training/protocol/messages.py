"""What ranks and the controller say to each other. Ranks also send journal events as they are.

A `Replica` speaks through its rank 0, which passes what it hears on to the other ranks, so that all of them
act alike. It sends an `Ask` whenever it cannot go on alone, and gets exactly one `Reply`. A `Notice` can come
at any time. Messages from or to every rank say so.

For a new controller, a rank's agent keeps the last message of each class. A `topic` says otherwise: see
runtime/takeover/transcript.py for how, and takeover.py for what is made of them.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from otptorch.journal.causes import Cause
from otptorch.journal.events import StepCommitted
from otptorch.training.protocol.dealing import PieceName
from otptorch.training.protocol.drift import Drift
from otptorch.training.protocol.progress import Ending, Version
from otptorch.training.settings import Checkpoints


def digest_of(ids: Iterable[str]) -> bytes:
    """Stands for a set of replicas. Their ids themselves would be megabytes, from all of a large job."""
    return hashlib.sha256("\0".join(sorted(ids)).encode()).digest()


# From a Replica to the roster.


@dataclass(frozen=True)
class Join:
    """This replica has set up. `id` is its name at the Lighthouse."""

    id: str
    # Its torch.distributed store, and where each of its ranks serves joiners.
    store: str = ""
    addresses: tuple[str, ...] = ()
    # The job's own, or those that a TorchTitan config asks for.
    checkpoints: Checkpoints | None = None
    # Whether its loop reads a source that no other replica can take over.
    has_own_source: bool = False


@dataclass(frozen=True)
class Ask:
    """This replica waits to be told what to do. Its state will not change until then."""

    version: Version | None
    synced_step: int = 0
    ending: Ending | None = None
    # Whether it has done its last sync, and wants to go while the others train on.
    leaves: bool = False
    # Whether it has walked out of a quorum whose other members may still wait for it.
    abandons: bool = False
    # Whether its loop has taken one turn for each step, which makes it the better writer and donor.
    is_aligned: bool = True
    # Whether a heal that broke off has overwritten part of its initial weights.
    is_damaged: bool = False
    # How the previous reply turned out, if that was a `Heal` or a `SaveLast`.
    has_failed: bool = False
    # Whether it has drawn any data since the last sync, and which microbatches of this step it has computed.
    has_drawn: bool = False
    computed: tuple[int, ...] = ()
    # Whether it has fallen behind only because there was no data for it.
    has_idled: bool = False
    # Its loop cannot take the next step without the replicas whose numbers are below this.
    awaits: int = 0
    # What its last try at a sync has found, if the replicas differ.
    drift: Drift | None = None


@dataclass(frozen=True)
class HasBulk:
    """This joiner has the first part of its heal, and is ready for the rest."""


@dataclass(frozen=True)
class Holds:
    """This replica has healed in the middle of a round, and trains the rest of it."""

    version: Version
    synced_step: int


@dataclass(frozen=True)
class Committed:
    """This replica has committed a sync. Without `round`, nothing was averaged in it."""

    version: Version
    step: int
    round: int | None = None
    loss: float | None = None
    batches: int | None = None
    # The replica that is to write a checkpoint of this step, if one is due.
    writer: int | None = None
    # How many samples the job has trained on, and the means of what the replicas logged, by step.
    samples: int | None = None
    logged: Mapping[int, dict[str, float]] = field(default_factory=dict)
    # Whether a joiner could copy the state while the next step is computed.
    can_lend: bool = False
    # As in pacing.py: the slowness by which this replica is now dealt work, and what it still costs the job.
    slowness: float = 1.0
    drag: float = 0.0
    # How many steps the loop has yet to take, if it has said.
    steps_left: float | None = None

    @property
    def topic(self) -> str:
        return "Committed" if self.writer is None else "Committed, with a save due"

    def event(self) -> StepCommitted | None:
        """What the journal gets, or None if the sync has trained on nothing."""
        if self.round is None:
            return None
        return StepCommitted(self.step, self.round, self.loss, self.batches, samples=self.samples)


@dataclass(frozen=True)
class Proposed:
    """The Lighthouse's answer to a `Propose`."""

    digest: bytes


@dataclass(frozen=True)
class Broken:
    """From any rank: a sync failed here. `own` if no peer can be the reason. The answer is a `Dissolve`."""

    quorum: int
    error: str
    own: bool


@dataclass(frozen=True)
class CannotTrain:
    """From any rank: no other attempt would do better. End this one, once the state is safe."""

    cause: Cause


@dataclass(frozen=True)
class Saved:
    """A checkpoint has taken its name."""

    step: int
    folder: str
    seconds: float
    is_rescue: bool = False

    @property
    def topic(self) -> str:
        return "Saved, by a rescue" if self.is_rescue else "Saved"


@dataclass(frozen=True)
class RescueBegun:
    """All ranks have answered a `Rescue`, and hold the same whole step."""


@dataclass(frozen=True)
class RescueEnded:
    """The save has been made, has failed, or was not needed."""


# The roster's replies.


class Dealing(NamedTuple):
    """The replicas among which the data is dealt, and the job's other replicas, as a `Place` has them."""

    present: tuple[int, ...]
    absent: tuple[int, ...]


@dataclass(frozen=True)
class Train:
    """A quorum, whose members all hold the same version. It stands until they end it or it is dissolved."""

    quorum: int
    replicas: tuple[int, ...]
    store: str
    # The job's other replicas, which may yet come.
    absent: tuple[int, ...] = ()
    # Among whom the data is dealt until the next sync, if no longer as the last sync has left it.
    dealing: Dealing | None = None
    # The microbatches that the members have computed of the step under way.
    computed: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Heal:
    """Copy the state of that donor, whose ranks serve at these addresses."""

    number: int
    donor: int
    addresses: tuple[str, ...]
    # Whether it spreads the founder's state or follows idle turns. That is no recovery, and gets no event.
    is_routine: bool


@dataclass(frozen=True)
class Found:
    """Nobody has a state. Read a snapshot or a checkpoint or, if nothing was ever committed, begin at 0."""

    version: Version
    committed_step: int
    # Set if training is over, and the state is needed only for the code after the loop.
    ending: Ending | None = None

    def can_begin_at(self, synced_step: int) -> bool:
        """Training can make up for lost steps, but the code after the loop must have the very last sync.

        A rescue from the middle of the last round may have the last step's number, and yet other weights.
        """
        return self.ending is None or synced_step >= self.committed_step


@dataclass(frozen=True)
class SaveLast:
    """Save, wait until that is done, and ask again. Without `checkpoint`, only export the trained model."""

    checkpoint: bool


@dataclass(frozen=True)
class Release:
    """The state is safe without this replica. If training is `done`, the code after the loop runs."""

    done: bool


Reply = Train | Heal | Found | SaveLast | Release


# The roster's notices.


@dataclass(frozen=True)
class Dissolve:
    """To every rank: nothing more will succeed in this quorum, so stop waiting for its members."""

    # An older quorum's may come again, and must not take the place of the newest.
    topic: ClassVar[str] = "*Dissolve"

    quorum: int


@dataclass(frozen=True)
class Regroup:
    """A replica waits to get in. End this quorum at its next sync, which aborts nothing."""

    quorum: int


@dataclass(frozen=True)
class Donate:
    """A joiner will come for the heal of this number."""

    number: int


@dataclass(frozen=True)
class DonateRest:
    """That heal's joiner has the bulk and has been admitted, so the next sync will wait for it."""

    number: int


@dataclass(frozen=True)
class SaveSoon:
    """The writer of a checkpoint has died. Save at the next sync."""


@dataclass(frozen=True)
class Drain:
    """End after the next sync: the whole job, or this replica alone."""

    whole_job: bool


@dataclass(frozen=True)
class Hurry:
    """Half the grace of a drain has gone by. Cut the round short, and keep the rest for the save."""


@dataclass(frozen=True)
class Suspects:
    """Pieces of data on which replicas have died. See suspects.py."""

    names: frozenset[PieceName] = frozenset()
    condemned: frozenset[PieceName] = frozenset()
    # Whether to train on without the condemned ones, or else to leave.
    skips: bool = False
    # A worker that dies as it reads ahead takes its rank with it, while that computes something else. After
    # such a death, nothing is read ahead until this step.
    reads_ahead_from: int = 0


# The most bytes in a call's arguments, or in its result.
CALL_BYTES = 128 << 20


@dataclass(frozen=True)
class TrainerCall:
    """A call to an endpoint of the trainer, with its pickled arguments. Calls are numbered from 1."""

    topic: ClassVar[str] = "*TrainerCall"

    number: int
    endpoint: str
    arguments: bytes
    wants_result: bool


Notice = Dissolve | Regroup | Donate | DonateRest | SaveSoon | Drain | Hurry | Suspects | TrainerCall


# Meetings, in which the loops' own code shares work or numbers. See meetings.py.


class MeetingName(NamedTuple):
    """A name that is the same on all replicas that have come to the same call in their loops."""

    # The step whose turn it is in, or one of the two below.
    turn: int
    kind: str
    # How many of that kind the turn has had before.
    earlier: int


BEFORE_THE_LOOP, AFTER_THE_LOOP = 0, -1


def _meeting_topic(turn: int) -> str:
    """The loop's many meetings must not crowd out those before it, which each new attempt comes to."""
    return f"*meetings {min(turn, 1)}"


@dataclass(frozen=True)
class Attend:
    """This replica has come to a meeting, where so many `parts` of work are shared, or else `value`s."""

    name: MeetingName
    version: Version | None
    parts: int = 0
    value: bytes = b""
    # Whether it has missed this turn's step, so that its loop may call for other meetings than the others'.
    is_behind: bool = False

    @property
    def topic(self) -> str:
        return _meeting_topic(self.name.turn)


@dataclass(frozen=True)
class PartDone:
    """The answer to a `DoPart`. Without a `result`, the work has raised, and this replica has left."""

    topic: ClassVar[str] = "*parts"

    result: bytes | None


@dataclass(frozen=True)
class AtSync:
    """This replica waits in the sync that follows this version, and comes to no meeting before that."""

    version: Version


@dataclass(frozen=True)
class DoPart:
    """Do this part of the meeting's work, and answer with a `PartDone`.

    With `saves_first`, another replica has failed at the work, and this one is the last to hold the state.
    """

    topic: ClassVar[str] = "*parts"

    part: int
    saves_first: bool


@dataclass(frozen=True)
class Adjourned:
    """The results of all parts, or all values, in order."""

    results: tuple[bytes, ...]
    turn: int = field(default=1, compare=False)

    @property
    def topic(self) -> str:
        return _meeting_topic(self.turn)


# From the roster to a Replica's other threads, which act while its main thread is busy or stuck.


@dataclass(frozen=True)
class Propose:
    """Ask the Lighthouse for a quorum."""


@dataclass(frozen=True)
class CutHeal:
    """To every rank: this heal's donor is gone. A lost host closes no connection."""

    number: int


@dataclass(frozen=True)
class Rescue:
    """To every rank: save the last whole step now."""

    topic: ClassVar[str] = "*Rescue"


# Between the roster and every rank of an unchanged TorchFT script.


@dataclass(frozen=True)
class Joining:
    """This rank is ready to train. `id` is its replica's name at the Lighthouse."""

    id: str
    min_replicas: int


@dataclass(frozen=True)
class Admitted:
    """The tree now vouches for this replica at the Lighthouse."""


@dataclass(frozen=True)
class Ratify:
    """The Lighthouse has proposed a new quorum. May it go ahead?"""

    quorum_id: int
    digest: bytes
    max_step: int


@dataclass(frozen=True)
class Verdict:
    """The answer to a `Ratify`. Without a `quorum`, ask the Lighthouse again.

    `quorum` is the roster's own number, which only grows, even if the Lighthouse is restarted.
    """

    quorum: int | None = None
    replicas: tuple[int, ...] = ()

    @property
    def topic(self) -> str:
        return "Verdict" if self.quorum else "Verdict, with no quorum"


@dataclass(frozen=True)
class Discarded:
    """A script threw these steps away because their sync failed."""

    steps: int


@dataclass(frozen=True)
class Left:
    """This rank has shut its Manager down, and will ask for no more quorums."""


# Between the rest of the controller and every rank.


@dataclass(frozen=True)
class Healed:
    """This rank has copied so many `bytes` of that donor's state, as of `step`."""

    donor: int
    step: int
    bytes: int
    # Seconds from asking until the copy began, and seconds of copying.
    waited: float
    seconds: float
    transport: str = "tcp"


@dataclass(frozen=True)
class Computing:
    """What this rank is reading or computing. Its agent passes that on only if the rank fails."""

    name: PieceName
    step: int
    # The dataset's indices or, for a source that has none, words that say which batch it is.
    samples: tuple[int, ...] = ()
    where: str = ""
    # Whether this attempt has got through other pieces, which shows that its code can.
    has_computed_others: bool = False
    # Whether it only reads past a condemned piece.
    is_skipping: bool = False


@dataclass(frozen=True)
class NotComputing:
    """The last `Computing` is over, so a failure from now on is no fault of its samples."""


@dataclass(frozen=True)
class Survived:
    """This replica has got through a suspect."""

    name: PieceName


@dataclass(frozen=True)
class CallMade:
    """This replica has made a `TrainerCall` after that step. Only `answerer` sends the result."""

    number: int
    step: int
    answerer: int
    result: bytes | None = None
    # An exception, as actors pack one.
    error: bytes | None = None

    @property
    def topic(self) -> str:
        """A large result is not worth its room in the agent, since its caller is lost with the controller."""
        return "CallMade" if len(self.result or b"") < CALL_BYTES // 16 else ""


@dataclass(frozen=True)
class Parked:
    """This rank of a standby has set up."""


@dataclass(frozen=True)
class Promoted:
    """This rank of a standby is to take the place of a replica's attempt."""

    batches: int  # As in RankSettings.


@dataclass(frozen=True)
class Warned:
    """This rank was sent SIGTERM or SIGUSR1."""


@dataclass(frozen=True)
class Inject:
    """This rank is to bring about a fault of that kind. See rank/sabotage.py."""

    kind: str


@dataclass(frozen=True)
class Pulse:
    """Sent on a timer by a thread of the rank, so silence means a held GIL or a frozen process."""

    # A count that grows as long as the main thread gets on with its work.
    progress: int = 0
    # How many collectives it has begun in each torch.distributed group.
    collectives: dict[str, int] = field(default_factory=dict)
    # Whether it is waiting for other replicas.
    waiting: bool = False
    # Whether it has finished a step of its own, which ends its start-up.
    stepped: bool = False
    # Inside a slow section, the seconds allowed for it.
    allowance: float | None = None
    unsynced_steps: int = 0
    # Whether it has asked for a quorum and has no answer yet.
    asking: bool = False
    # Whether its main thread is inside a call of torch.distributed.
    communicating: bool = field(default=False, compare=False)
    # Inside a sync of a Replica, the version that it began from.
    syncs_from: Version | None = field(default=None, compare=False)
    # The longest timeout that the script itself gave a process group.
    patience: float = 0.0
    # Numbers the moments at which all of a replica's ranks send one. 0 for a pulse out of turn.
    beat: int = field(default=0, compare=False)
