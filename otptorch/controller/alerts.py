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

_BACKLOG_EVENTS, _EVENT_BYTES = 10_000, 1 << 16
# At the end: the wait for all events, and then for those that an alert could be about.
_FLUSH_SECONDS, _LATE_SECONDS = 10.0, 30.0


def check_on_event(function: OnEvent | None) -> None:
    if function is not None and (not callable(function) or is_async(function)):
        raise SpecError(f"on_event is {function!r}. Use a plain function that takes an event; it may block.")


@contextmanager
def subscribed(journal: Journal, function: OnEvent) -> Iterator[None]:
    spool, offered, delivered = Spool("on-event", _BACKLOG_EVENTS * _EVENT_BYTES), 0, 0
    is_late = False

    def deliver(event: Event) -> None:
        nonlocal delivered
        if not is_late or event.level != "info" or isinstance(event, RunFinished):
            delivered += 1
            function(event)

    def offer(event: Event) -> None:
        nonlocal offered
        offered += 1
        spool.offer(partial(deliver, copy.copy(event)), _EVENT_BYTES, share=0.5 if event.progress else 1.0)

    journal.subscribers.append(offer)
    try:
        yield
    finally:
        journal.subscribers.remove(offer)
        spool.flush(_FLUSH_SECONDS)
        is_late = True
        spool.close(_LATE_SECONDS)
        if missed := offered - delivered:
            warnings.warn(f"on_event was too slow, and missed {missed} events.", stacklevel=1)
