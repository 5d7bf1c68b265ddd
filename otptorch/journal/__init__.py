"""The record of a run: event types, writing, reading, and folding into state."""

from otptorch.journal.events import Event
from otptorch.journal.reader import JournalError, read_events

__all__ = ["Event", "JournalError", "read_events"]
