"""What a new controller's roster is rebuilt from, while the replicas train on and know nothing of it.

Each rank's agent has a *transcript*: the last message on each topic between that rank and any controller, in
order. A message that is in it has been or will be delivered, and one that is not never will. The old
controller may have died half-way through telling several ranks, so the transcripts need not agree.

What no transcript may show, because it outlasts the ranks, is in the job's `Milestones`. Those are recorded
before any order that follows from them is carried out.

Invariants:

1. A quorum goes on only if every member is known to train in it. Dissolving any other is always safe.
2. Every question that has no answer in its transcript gets one, and no other does.
3. No number of a quorum or a heal is used twice, even if only ranks that have since died were told.
4. What all ranks must hear alike, and only some have, the others are told.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import TypeVar

from otptorch.training.protocol import messages
from otptorch.training.protocol.progress import Ending

M = TypeVar("M")
# Of one rank, and of a replica's ranks in order.
RankTranscript = Sequence[object]
Transcripts = Sequence[RankTranscript]

# Each controller counts quorums, heals and calls from a multiple of this.
_NUMBERS_FOR_EACH = 1_000_000


@dataclass(frozen=True)
class Milestones:
    """The roster's fields of the same names. They change only a few times in a job."""

    replicas: int
    is_stopping: bool = False
    ending: Ending | None = None
    retired: frozenset[int] = frozenset()
    returned: frozenset[int] = frozenset()
    is_epilogue_owed: bool = False
    has_last_save_failed: bool = False
    complete_at: int | None = None
    # The job's step, the step of its newest save and how often it saves, once it has ended.
    step: int = 0
    saved_step: int = 0
    save_every: int | None = None


@dataclass(frozen=True)
class TookOver:
    """These replicas' attempts, which have just been started, are those of an earlier controller.

    It is the first event that a roster gets after those starts. `step`, `round` and `saved_step` are the
    journal's, and may be behind.
    """

    earlier_controllers: int
    transcripts: Mapping[int, Transcripts]
    milestones: Milestones | None = None
    step: int = 0
    round: int = 0
    saved_step: int = 0

    def last_number(self, seen: int) -> int:
        """No less than any number that was given out before, of which `seen` is the highest known."""
        return max(seen, self.earlier_controllers * _NUMBERS_FOR_EACH)

    def said(self, kind: type[M]) -> list[M]:
        """All such messages, in any rank's transcript."""
        ranks = (rank for replica in self.transcripts.values() for rank in replica)
        return [message for rank in ranks for message in rank if isinstance(message, kind)]

    def is_broken(self, quorum: int) -> bool:
        """Whether any rank has been told, or has found, that nothing more will succeed in that quorum."""
        was_told = any(order.quorum >= quorum for order in self.said(messages.Dissolve))
        return was_told or any(report.quorum >= quorum for report in self.said(messages.Broken))


def last(transcript: RankTranscript, kind: type[M]) -> M | None:
    """The last message of that kind, if there is any."""
    return next((message for message in reversed(transcript) if isinstance(message, kind)), None)


def unanswered(transcript: RankTranscript, kind: type[M], answer: type | UnionType) -> M | None:
    """The last message of that kind, unless an answer has followed it."""
    for message in reversed(transcript):
        if isinstance(message, kind):
            return message
        if isinstance(message, answer):
            break
    return None


def missing_rescues(transcripts: Transcripts) -> list[int]:
    """A replica's ranks save together, so each needs as many orders. Gives a rank for each that it lacks."""
    counts = [sum(isinstance(message, messages.Rescue) for message in rank) for rank in transcripts]
    return [rank for rank, count in enumerate(counts) for _ in range(max(counts) - count)]


def known_calls(event: TookOver) -> list[messages.TrainerCall]:
    """The latest calls to the trainer, in order. Some may not have been made yet."""
    calls = {call.number: call for call in event.said(messages.TrainerCall)}
    return [calls[number] for number in sorted(calls)]


def missing_calls(transcript: RankTranscript, calls: Sequence[messages.TrainerCall]) -> list[object]:
    """The calls that a replica that has joined was not told of. It must have them before any later one."""
    if last(transcript, messages.Join) is None:
        return []
    newest = last(transcript, messages.TrainerCall)
    return [call for call in calls if newest is None or call.number > newest.number]
