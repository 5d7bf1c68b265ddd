"""The one stream of events and process output, handed to whoever subscribes."""

import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from otptorch.journal.events import FORMAT_VERSION, Event, level_of
from otptorch.journal.spool import Spool


@dataclass(frozen=True, slots=True)
class Output:
    """Bytes that a process wrote. Empty `data` means that the stream has ended."""

    path: str
    attempt: int
    # 1 for standard output, and 2 for standard error.
    fd: int
    data: bytes
    # Whether the console shows it too. The run folder gets it either way.
    echo: bool
    # What begins each of its lines on the console.
    prefix: str = ""


class Journal:
    """Numbers events and passes them on. Subscribers run in the tree's thread and must not block."""

    def __init__(self) -> None:
        self.run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        # The run folder, or None if nothing is written to disk.
        self.folder: Path | None = None
        self.subscribers: list[Callable[[Event], None]] = []
        self.output_subscribers: list[Callable[[Output], None]] = []
        # Where events and output wait on their way to the run folder.
        self.spools: list[Spool] = []
        self._seq = 0
        self._undelivered: deque[Event] = deque()
        self._delivering = False

    def continue_run(self, run_id: str, seq: int) -> None:
        """Before the first event: go on with the run of an earlier controller, after its event `seq`."""
        self.run_id = run_id
        self._seq = seq

    def emit(self, event: Event) -> None:
        """Fills in the event's number, time and level. Every subscriber sees all events in that order."""
        self._seq += 1
        event.v = FORMAT_VERSION
        event.run_id = self.run_id
        event.seq = self._seq
        event.level = level_of(event)
        event.timestamp = datetime.now(UTC).isoformat(timespec="microseconds")
        self._undelivered.append(event)
        if self._delivering:
            # A subscriber emitted this event. It waits until the others have seen the one before it.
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
        """Passes on what a process wrote."""
        for subscriber in self.output_subscribers:
            subscriber(output)

    def mark(self) -> Callable[[], bool]:
        """A function that tells whether the run folder has all the events and output so far.

        What a full disk has refused counts as written, since to offer it again would not help.
        """
        marks = [spool.mark() for spool in self.spools]
        return lambda: all(is_done() for is_done in marks)
