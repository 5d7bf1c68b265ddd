"""The record of a run: event types, writing, reading, and folding into state.

the format    events.py, causes.py
writing       journal.py hands each event to its subscribers. folder.py is the one that writes to disk,
              with output.py, thinning.py, spool.py and lock.py.
reading       reader.py, and query.py to choose among the events
the fold      state.py adds a run's events up, with nodes.py, incidents.py, repeats.py and jobs.py. A job
              has replicas.py, rounds.py and loss.py.
"""

from otptorch.journal import causes, events
from otptorch.journal.events import Event
from otptorch.journal.query import read_events
from otptorch.journal.reader import JournalError
from otptorch.journal.state import RunState, read_runs

__all__ = ["Event", "JournalError", "RunState", "causes", "events", "read_events", "read_runs"]
