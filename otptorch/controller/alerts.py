"""Handing events to the user's own function, which may be slow or wrong without harm to supervision."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from otptorch.journal.events import Event, RunFinished
from otptorch.journal.journal import Journal
from otptorch.journal.spool import Spool
from otptorch.tree.exits import SpecError
from otptorch.tree.worker import is_async

OnEvent = Callable[[Event], object]

_BACKLOG_EVENTS = 10_000
# The spool's limit is in bytes, so each event is counted as this many.
_EVENT_BYTES = 1 << 16
# At the end of a run, the function gets this long to catch up with every event.
_FLUSH_SECONDS = 10.0
# Then it gets this long for those that an alert could be about: warnings, errors and the run's last event.
_LATE_SECONDS = 30.0


def check_on_event(function: OnEvent | None) -> None:
    """Raise SpecError unless this is a plain function, or None."""
    if function is not None and (not callable(function) or is_async(function)):
        raise SpecError(f"on_event is {function!r}. Use a plain function that takes an event; it may block.")


@contextmanager
def subscribed(journal: Journal, function: OnEvent) -> Iterator[None]:
    """Within the block, call `function` with a copy of each event, in order, on a thread of its own.

    If it falls too far behind, events are dropped, and a warning at the end says how many.
    """
    spool = Spool("on-event", _BACKLOG_EVENTS * _EVENT_BYTES)
    offered = 0
    delivered = 0
    is_late = False

    def deliver(event: Event) -> None:
        nonlocal delivered
        if not is_late or event.level != "info" or isinstance(event, RunFinished):
            delivered += 1
            function(event)

    def offer(event: Event) -> None:
        nonlocal offered
        offered += 1
        # Reports of progress may fill only half of the backlog, which leaves room for other events.
        share = 0.5 if event.progress else 1.0
        spool.offer(partial(deliver, copy.copy(event)), _EVENT_BYTES, share=share)

    journal.subscribers.append(offer)
    try:
        yield
    finally:
        journal.subscribers.remove(offer)
        spool.flush(_FLUSH_SECONDS)
        is_late = True
        spool.close(_LATE_SECONDS)
        missed = offered - delivered
        if missed:
            warnings.warn(f"on_event was too slow, and missed {missed} events.", stacklevel=1)
