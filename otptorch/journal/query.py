"""Choosing events: the Python face of `otptorch logs`."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import TypedDict, TypeVar, Unpack, get_args, overload

from otptorch.journal.causes import Party
from otptorch.journal.events import Event, Incident, Level
from otptorch.journal.lock import is_held
from otptorch.journal.reader import Reader

E = TypeVar("E", bound=Event)

POLL_SECONDS = 0.2
_LEVELS = get_args(Level)
# Beyond these years, Python cannot show a time in every zone.
_FIRST_YEAR = 1971
_LAST_YEAR = 9998


def parse_time(timestamp: str) -> datetime | None:
    """Returns None if the text is not a usable time. A time without a zone is taken to be in UTC."""
    try:
        moment = datetime.fromisoformat(timestamp)
    except ValueError:
        return None
    if not _FIRST_YEAR <= moment.year <= _LAST_YEAR:
        return None
    if moment.tzinfo is None:
        return moment.replace(tzinfo=UTC)
    return moment


class Criteria(TypedDict, total=False):
    """The keywords of `read_events`."""

    path: str | None
    level: Level
    replica: int | None
    rank: int | None
    host: str | None
    attempt: int | None
    since: datetime | None
    until: datetime | None
    run_id: str | None


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Call it with an event to learn whether that meets all the criteria. One that is None is met."""

    kinds: tuple[type[Event], ...] = ()
    path: str | None = None
    level: Level = "info"
    replica: int | None = None
    rank: int | None = None
    host: str | None = None
    attempt: int | None = None
    since: datetime | None = None
    until: datetime | None = None
    run_id: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(kind, type) and issubclass(kind, Event) for kind in self.kinds):
            raise TypeError(f"Not event types: {self.kinds}. Use those of otptorch.journal.events.")
        if self.level not in _LEVELS:
            raise ValueError(f"level is {self.level!r}. Use one of {', '.join(_LEVELS)}.")
        if any(moment and not moment.tzinfo for moment in (self.since, self.until)):
            raise ValueError("since and until need a time zone, as in datetime.now(UTC).")

    def __call__(self, event: Event) -> bool:
        if self.kinds and not isinstance(event, self.kinds):
            return False
        if self.level != "info" and event.level not in _LEVELS[_LEVELS.index(self.level) :]:
            return False
        if self.run_id not in (None, event.run_id) or self.attempt not in (None, event.attempt):
            return False
        if (self.since or self.until) and not self._is_in_time(event):
            return False
        # An incident is the group's event, but whoever asks about the culprit wants it too.
        return self.covers(event) or (isinstance(event, Incident) and self.covers(event.culprit))

    def _is_in_time(self, event: Event) -> bool:
        moment = parse_time(event.timestamp)
        if moment is None:
            return False
        if self.since and moment < self.since:
            return False
        return not self.until or moment <= self.until

    def covers(self, source: Event | Party) -> bool:
        """Whether it has the path, replica, rank and host that are asked for."""
        return (
            self.replica in (None, source.replica)
            and self.rank in (None, source.rank)
            and self.host in (None, source.host, *getattr(source, "hosts", ()))
            and (self.path is None or _is_under(source.path, self.path.rstrip("/")))
        )


def _is_under(path: str, top: str) -> bool:
    """Whether `path` is `top` or lies below it. `top` may be a glob."""
    return f"{path}/".startswith(f"{top}/") or fnmatchcase(path, top) or fnmatchcase(path, f"{top}/*")


def follow_run(reader: Reader) -> Iterator[Event]:
    """All events, and then each new one, until no controller holds the folder."""
    while True:
        # We ask before we read. The other way round, we would miss what it wrote just before it ended.
        is_live = is_held(reader.folder)
        yield from reader.read()
        if not is_live:
            return
        time.sleep(POLL_SECONDS)


@overload
def read_events(
    run_dir: str | os.PathLike[str], /, *, follow: bool = False, **criteria: Unpack[Criteria]
) -> Iterator[Event]: ...
@overload
def read_events(
    run_dir: str | os.PathLike[str], /, *kinds: type[E], follow: bool = False, **criteria: Unpack[Criteria]
) -> Iterator[E]: ...
def read_events(
    run_dir: str | os.PathLike[str],
    /,
    *kinds: type[Event],
    follow: bool = False,
    **criteria: Unpack[Criteria],
) -> Iterator[Event]:
    """The events of every run in the folder `run_dir`, oldest first.

    A damaged line is skipped, with a warning.

    Args:
        run_dir: The run folder.
        *kinds: The types of event to give. The default is all of them.
        follow: Whether to wait for new events until the run's controller has ended.
        **criteria: `path` is a child with all below it, or a glob. `level` is the least level. `since` and
            `until` are times with a zone. `replica`, `rank`, `host`, `attempt` and `run_id` must match.

    Raises:
        JournalError: The folder has no journal that can be read. This comes only once you iterate.
        TypeError: One of `kinds` is not a type of event, or there is no such criterion.
        ValueError: There is no such level, or a time has no zone.

    Example:
        ```python
        for incident in read_events("runs/llama", Incident, replica=2, follow=True):
            print(incident.culprit, incident.cause)
        ```
    """
    reader = Reader(run_dir)
    is_wanted = Filter(kinds=kinds, **criteria)
    if follow:
        return filter(is_wanted, follow_run(reader))
    return filter(is_wanted, reader.read())
