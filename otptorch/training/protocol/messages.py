"""What ranks and the controller say to each other. Ranks also send journal events as they are."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Joining:
    """This rank is ready to train. `id` is its replica's name at the Lighthouse."""

    id: str
    min_replicas: int


@dataclass(frozen=True)
class Admitted:
    pass


@dataclass(frozen=True)
class Ratify:
    """The Lighthouse has proposed a new quorum. May it go ahead?"""

    quorum_id: int
    # Of the members' ids, in the Lighthouse's order. The ids themselves would be megabytes, from all ranks.
    digest: bytes
    max_step: int

    @classmethod
    def of(cls, quorum_id: int, ids: Iterable[str], max_step: int) -> "Ratify":
        return cls(quorum_id, digest_of(ids), max_step)


def digest_of(ids: Iterable[str]) -> bytes:
    return hashlib.sha256("\0".join(ids).encode()).digest()


@dataclass(frozen=True)
class Verdict:
    """With no epoch, ask the Lighthouse again. Epochs number the job's quorums across Lighthouses."""

    epoch: int | None = None
    replicas: tuple[int, ...] = ()
    committed_step: int = 0


@dataclass(frozen=True)
class Broken:
    """A sync failed on this rank. `own` if no peer can be the reason. The answer is a Dissolve."""

    epoch: int
    error: str
    own: bool


@dataclass(frozen=True)
class Dissolve:
    """Nothing more will succeed in this epoch: stop waiting for its members."""

    epoch: int


@dataclass(frozen=True)
class Discarded:
    """A script threw these steps away because their sync failed."""

    steps: int


@dataclass(frozen=True)
class Healed:
    donor: int
    step: int
    bytes: int
    # Seconds from asking until the copy began, and seconds of copying.
    waited: float
    seconds: float
    transport: str = "tcp"


@dataclass(frozen=True)
class Lends:
    """This rank has a state, and joiners may borrow it here between syncs."""

    address: str


@dataclass(frozen=True)
class FindDonor:
    pass


@dataclass(frozen=True)
class Donor:
    """Where each rank lends. With no replica, heal at the next sync."""

    replica: int | None = None
    addresses: Sequence[str] = ()


@dataclass(frozen=True)
class DonorGone:
    pass


@dataclass(frozen=True)
class Borrowing:
    """This rank has joined with a borrowed state, so no sync may go ahead without it."""


@dataclass(frozen=True)
class Awaited:
    has_donor: bool


@dataclass(frozen=True)
class Parked:
    """This rank of a standby has set up."""


@dataclass(frozen=True)
class Promoted:
    batches: int  # As in RankSettings.


@dataclass(frozen=True)
class Left:
    """This rank will ask for no more quorums. `done` if that is because training is complete."""

    done: bool


@dataclass(frozen=True)
class Warned:
    """This rank was sent SIGTERM or SIGUSR1."""


@dataclass(frozen=True)
class Drain:
    """End after the next sync: the whole job, or this replica alone."""

    whole_job: bool
    seconds: float


@dataclass(frozen=True)
class Inject:
    kind: str


@dataclass(frozen=True)
class Pulse:
    """Sent on a timer by a thread of the rank, so silence means a held GIL or a frozen process."""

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
    # The longest timeout that the script itself gave a process group.
    patience: float = 0.0
    # Numbers the moments at which all of a replica's ranks send one. 0 for a pulse out of turn.
    beat: int = field(default=0, compare=False)
