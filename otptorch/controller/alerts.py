"""Handing events to the user's own function, which may be slow or wrong without harm to supervision."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from otptorch.journal.events import Event
from otptorch.journal.journal import Journal
from otptorch.journal.spool import Spool
from otptorch.tree.exits import SpecError
from otptorch.tree.worker import is_async

OnEvent = Callable[[Event], object]

_BACKLOG_EVENTS, _EVENT_BYTES = 10_000, 1 << 16
_FLUSH_SECONDS = 10.0


def check_on_event(function: OnEvent | None) -> None:
    if function is not None and (not callable(function) or is_async(function)):
        raise SpecError(f"on_event is {function!r}. Use a plain function that takes an event; it may block.")


@contextmanager
def subscribed(journal: Journal, function: OnEvent) -> Iterator[None]:
    spool, missed = Spool("on-event", _BACKLOG_EVENTS * _EVENT_BYTES), 0

    def offer(event: Event) -> None:
        nonlocal missed
        call = partial(function, copy.copy(event))
        missed += not spool.offer(call, _EVENT_BYTES, share=0.5 if event.progress else 1.0)

    journal.subscribers.append(offer)
    try:
        yield
    finally:
        journal.subscribers.remove(offer)
        spool.close(_FLUSH_SECONDS)
        if missed:
            warnings.warn(f"on_event was too slow, and missed {missed} events.", stacklevel=1)
