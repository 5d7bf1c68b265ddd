"""Telling a sample that kills its trainer from a death that only happened to come while it was computed.

A piece of data is a *suspect* once a replica has died on it, and is cleared when any replica gets through it.
It is *condemned* when three have died on it in the same way, if there is reason to blame the data: the same
code has got through other samples, and no single replica's hosts can explain all of the deaths.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from otptorch.journal import causes
from otptorch.training.protocol import messages
from otptorch.training.protocol.dealing import PieceName
from otptorch.tree.budget import Budget

# So many deaths of one manner condemn a piece.
DEATHS = 3
# The oldest suspects are forgotten beyond this many.
_MOST_KEPT = 64
# If more than this many are condemned while nothing is trained, the data is not what is wrong.
MOST_SKIPPED = 8
# Workers are taken to read no further ahead than this.
_STEPS_READ_AHEAD = 32


class Blame(Enum):
    """What one death says of the piece that was being computed."""

    # Nothing points to the data, so it is the replica's own failure.
    NONE = auto()
    # Another has died on the same samples. It may be no fault of this replica's.
    AGAIN = auto()
    CONDEMNED = auto()
    # They were to be skipped, and merely reading past them kills.
    UNSKIPPABLE = auto()
    # Skipping does not help, since all other samples kill too.
    ENDLESS = auto()


@dataclass
class _Suspect:
    """The deaths on one piece: how they died, and the replica of each."""

    manner: object
    replicas: list[int] = field(default_factory=list)
    # Whether the same code is known to get through other samples.
    has_witness: bool = False
    is_condemned: bool = False


def _manner(cause: causes.Cause) -> object:
    """What deaths by one sample would have in common, or None if no sample can be the cause."""
    match cause:
        case causes.Raised():
            return cause.type
        case causes.Signalled():
            return cause.signal
        case causes.Exited():
            return cause.code
        case causes.OutOfMemory() | causes.Hung(frozen=False):
            return type(cause)
    return None


def began_in_worker(cause: causes.Cause | None) -> bool:
    """Whether a DataLoader's worker died outright. One that raises is heard of only at its own batch."""
    return isinstance(cause, causes.Raised) and "DataLoader worker (pid" in cause.message


class SuspectList:
    """The job's suspects. With `skips`, condemned samples are left out. Otherwise the job ends at them."""

    def __init__(self, *, skips: bool) -> None:
        self.skips = skips
        self._suspects: dict[PieceName, _Suspect] = {}
        self._reads_ahead_from = 0
        self._skips = Budget(allowed=MOST_SKIPPED)

    @property
    def notice(self) -> messages.Suspects:
        condemned = frozenset(name for name, each in self._suspects.items() if each.is_condemned)
        return messages.Suspects(frozenset(self._suspects), condemned, self.skips, self._reads_ahead_from)

    def died(self, replica: int, work: messages.Computing, cause: causes.Cause, replicas: int) -> Blame:
        """Count a replica's death on that piece, and judge the piece. `replicas` is the size of the job."""
        manner = _manner(cause)
        if manner is None:
            return Blame.NONE
        suspect = self._suspects.pop(work.name, None)
        if suspect is None or (suspect.manner != manner and not suspect.is_condemned):
            suspect = _Suspect(manner)
        self._suspects[work.name] = suspect
        if len(self._suspects) > _MOST_KEPT:
            del self._suspects[next(iter(self._suspects))]
        if suspect.is_condemned:
            return Blame.UNSKIPPABLE if work.is_skipping else Blame.AGAIN

        suspect.replicas.append(replica)
        is_any_replica = replicas == 1 or len(set(suspect.replicas)) > 1
        suspect.has_witness |= work.has_computed_others or (work.step > 1 and is_any_replica)
        if len(suspect.replicas) >= DEATHS and suspect.has_witness:
            if not self._skips.spend():
                return Blame.ENDLESS
            suspect.is_condemned = True
            return Blame.CONDEMNED
        if 1 < len(suspect.replicas) < DEATHS and suspect.has_witness:
            return Blame.AGAIN
        return Blame.NONE

    def stop_reading_ahead(self, step: int) -> None:
        """A worker has died reading ahead of this step. Read no further ahead until its piece has passed."""
        self._reads_ahead_from = step + _STEPS_READ_AHEAD

    def trained(self) -> None:
        """A step has been committed that trained on something."""
        self._skips.refill()

    def clear(self, name: PieceName) -> bool:
        """A replica has got through that piece. Returns whether it was a suspect."""
        return self._suspects.pop(name, None) is not None
