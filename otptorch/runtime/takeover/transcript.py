"""What a process and its controllers have said to each other, compacted to what a new controller needs.

Each message has a *topic*, which is the name of its class unless it has a `topic` of its own. Only the last
message on a topic is kept, so a transcript does not grow with the length of a run. There are two exceptions:
of a topic that begins with `SERIES` the last few hundred are kept, and of the empty topic none.

The agent keeps the transcript, because it sees both directions in order, and answers even if the process is
frozen. It never unpickles, so the topic travels after the pickle, where `pickle.loads` does not look.
"""

import itertools
import pickle
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

SERIES = "*"
# A series keeps this many messages, within this many bytes. Its last two are kept whatever their size.
_SERIES_LENGTH = 256
_SERIES_BYTES = 32 << 20


def topic_of(message: object) -> str:
    return getattr(message, "topic", type(message).__name__)


def encode(message: object) -> bytes:
    """A message for a link: its pickle, and then its topic."""
    return b"%b\n%b" % (pickle.dumps(message), topic_of(message).encode())


def topic_in(payload: bytes) -> str:
    """The topic of what `encode` has made."""
    return payload[payload.rfind(b"\n") + 1 :].decode(errors="replace")


@dataclass(slots=True)
class _KeptMessage(Generic[T]):
    # Its place among the messages on all topics.
    number: int
    size: int
    message: T


class Transcript(Generic[T]):
    """The messages of one link, in both directions."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._topics: defaultdict[str, deque[_KeptMessage[T]]] = defaultdict(deque)
        self._bytes: Counter[str] = Counter()

    def add(self, topic: str, message: T, size: int = 0) -> None:
        """Keep a message of `size` bytes, and drop the older ones on its topic that are then too many."""
        if not topic:
            return
        kept = self._topics[topic]
        kept.append(_KeptMessage(next(self._numbers), size, message))
        self._bytes[topic] += size
        most = _SERIES_LENGTH if topic.startswith(SERIES) else 1
        while len(kept) > most or (len(kept) > 2 and self._bytes[topic] > _SERIES_BYTES):
            self._bytes[topic] -= kept.popleft().size

    def messages(self) -> list[T]:
        """All that are kept, in the order in which they were sent."""
        entries = sorted(itertools.chain(*self._topics.values()), key=lambda entry: entry.number)
        return [entry.message for entry in entries]
