"""The record of a run: event types, writing, reading, and folding into state."""

from otptorch.journal import causes, events
from otptorch.journal.events import Event
from otptorch.journal.query import read_events
from otptorch.journal.reader import JournalError
from otptorch.journal.state import RunState, read_runs

__all__ = ["Event", "JournalError", "RunState", "causes", "events", "read_events", "read_runs"]
