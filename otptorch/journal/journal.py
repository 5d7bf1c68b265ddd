"""The one stream of events and process output, handed to whoever subscribes."""

import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from otptorch.journal.events import FORMAT_VERSION, Event, level_of


@dataclass(frozen=True, slots=True)
class Output:
    """Bytes that a process wrote. Empty `data` means that the stream has ended."""

    path: str
    attempt: int
    fd: int
    data: bytes
    echo: bool


class Journal:
    """Numbers events and passes them on. Subscribers run in the tree's thread and must not block."""

    def __init__(self) -> None:
        self.run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        # Where it is being written, if anywhere.
        self.folder: Path | None = None
        self.subscribers: list[Callable[[Event], None]] = []
        self.output_subscribers: list[Callable[[Output], None]] = []
        self._seq = 0
        self._undelivered: deque[Event] = deque()
        self._delivering = False

    def emit(self, event: Event) -> None:
        self._seq += 1
        event.v, event.run_id, event.seq, event.level = (
            FORMAT_VERSION,
            self.run_id,
            self._seq,
            level_of(event),
        )
        event.timestamp = datetime.now(UTC).isoformat(timespec="microseconds")
        self._undelivered.append(event)
        if self._delivering:  # A subscriber emitted this. The others have yet to see the event before it.
            return
        self._delivering = True
        try:
            while self._undelivered:
                event = self._undelivered.popleft()
                for subscriber in self.subscribers:
                    subscriber(event)
        finally:
            self._delivering = False

    def output(self, output: Output) -> None:
        for subscriber in self.output_subscribers:
            subscriber(output)
