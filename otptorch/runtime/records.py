"""What users log inside a supervised process: stamped with its place, and copied to the journal.

We configure neither `logging` nor structlog. A handler of ours would make the user's `basicConfig` do
nothing, and a call of `structlog.configure` would do the same to their `configure_once`. So `logging` gets a
record factory and filters, and structlog gets one more processor in its default list.
"""

import copy
import logging
import os
import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from otptorch.journal.causes import clip
from otptorch.journal.events import Level, Logged
from otptorch.journal.thinning import TokenBucket
from otptorch.runtime.imports import when_imported
from otptorch.runtime.link import Link

# A process may copy this many records at once, and then one in this time. Errors get as many again.
_BURST = 200
_REFILL_SECONDS = 1.0
# The journal gets this many characters of a message or traceback, and of each of this many fields.
_TEXT_LIMIT = 4096
_FIELD_LIMIT = 256
_FIELD_COUNT_LIMIT = 32
_STAMPS = ("path", "attempt")
# The journal's level for each of structlog's methods. Any other but `debug` counts as info.
_LEVELS: dict[str, Level] = {
    **dict.fromkeys(("warn", "warning"), "warning"),
    **dict.fromkeys(("err", "error", "exception", "critical", "fatal", "failure"), "error"),
}
# What every record of `logging` has. Anything else came from the caller's `extra=`.
_STANDARD_FIELDS = frozenset([*vars(logging.makeLogRecord({})), "message", "asctime"])


def _library_folders() -> tuple[str, ...]:
    """Code in these folders is not the user's, so its records stay out of the journal."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(f"{folder}/" for folder in [*folders, Path(__file__).parent.parent])


LIBRARIES = _library_folders()


class _RecordText(NamedTuple):
    """What the journal gets of a record, from either library."""

    logger: str
    message: str
    fields: dict[str, str]
    traceback: str


class _RecordCopier:
    """Sends records to the controller at a bounded rate, and counts those that it leaves out."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # There are two, so that a flood of other records cannot crowd out an error.
        self._errors = TokenBucket(_BURST, _REFILL_SECONDS)
        self._others = TokenBucket(_BURST, _REFILL_SECONDS)
        self._left_out = 0

    def stamp(self, fields: MutableMapping[str, Any]) -> None:
        """Add the fields that say where in the tree this process is, unless the user has given their own."""
        for name in _STAMPS:
            fields.setdefault(name, getattr(self._link.identity, name))

    def copy(self, level: Level, describe: Callable[[], _RecordText]) -> None:
        """`describe` is called only if the record is sent, since formatting it may be costly."""
        if os.environ.get("OTPTORCH_COPY_RECORDS") == "0":
            return
        allowance = self._errors if level == "error" else self._others
        if not allowance.take(time.monotonic()):
            self._left_out += 1
            return
        with suppress(Exception):  # A record that cannot be formatted is for its own handlers to complain of.
            text = describe()
            # The event has the process's path and attempt already.
            stamps = {(name, str(getattr(self._link.identity, name))) for name in _STAMPS}
            own = [field for field in text.fields.items() if field not in stamps]
            fields = {clip(name): clip(value, _FIELD_LIMIT) for name, value in own[:_FIELD_COUNT_LIMIT]}
            message = clip(text.message, _TEXT_LIMIT)
            trace = clip(text.traceback, _TEXT_LIMIT)
            self._link.send(Logged(level, clip(text.logger), message, fields, trace, self._left_out))
            self._left_out = 0


# It is None in a process that otptorch does not supervise.
_copier: _RecordCopier | None = None


def stamp_records(link: Link) -> None:
    """From now on, stamp each record of `logging` and of structlog, and copy the user's own over `link`."""
    global _copier
    _copier = _RecordCopier(link)
    logging.setLogRecordFactory(partial(_make_record, _copier, logging.getLogRecordFactory()))
    when_imported("structlog", _join_default_processors)


def _traceback_of(exc_info: Any) -> str:
    """`exc_info` may be a triple, True, an exception, a traceback that is text already, or nothing."""
    error = exc_info
    if isinstance(exc_info, tuple):
        error = exc_info[1]
    elif exc_info is True:
        error = sys.exception()
    if isinstance(error, BaseException):
        return "".join(traceback.format_exception(error))
    return error or ""


# The standard library's `logging`.


class _StampedAttributes(dict[str, Any]):
    """A record's attributes. `logging` refuses an `extra=` key that is `in` them, so our stamps are not."""

    def __contains__(self, name: object) -> bool:
        return name not in _STAMPS and super().__contains__(name)


def _make_record(
    copier: _RecordCopier, factory: Callable[..., logging.LogRecord], /, *args: Any, **kwargs: Any
) -> logging.LogRecord:
    """The record factory: stamp a record, and see that its logger has our filter as its last.

    The factory is the only hook of `logging` that sees the records of every logger, without being a handler.
    """
    record = factory(*args, **kwargs)
    record.__dict__ = _StampedAttributes(vars(record))
    copier.stamp(vars(record))
    if _is_wanted(record):
        logger = logging.getLogger(record.name)
        if not (logger.filters and isinstance(logger.filters[-1], _LastFilter)):
            # We replace the list whole, because another thread may be in the middle of the old one.
            theirs = [each for each in logger.filters if not isinstance(each, _LastFilter)]
            logger.filters = [*theirs, _LastFilter(copier, logger)]
    return record


def _is_wanted(record: logging.LogRecord) -> bool:
    """Whether a record is the user's, and at least INFO. One from `makeLogRecord` has no level."""
    return (record.levelno or 0) >= logging.INFO and not record.pathname.startswith(LIBRARIES)


class _LastFilter(logging.Filter):
    """Copies the records that a logger's other filters have let through.

    The handlers must see a record before we do, since their own filters may redact it. So this filter hands
    the record to them itself, and then tells the logger that nothing is left to do.
    """

    def __init__(self, copier: _RecordCopier, logger: logging.Logger) -> None:
        super().__init__()
        self._copier = copier
        self._logger = logger

    def filter(self, record: logging.LogRecord) -> bool:
        if not _is_wanted(record) or self._logger.filters[-1:] != [self]:
            return True
        self._logger.callHandlers(record)
        handlers = [each for each in _handlers_of(self._logger) if each.level <= record.levelno]
        # A formatter sets `message`. Without that, a handler's filter has dropped or replaced the record.
        if hasattr(record, "message") or not any(each.filters for each in handlers):
            self._copier.copy(_level_of(record), partial(_as_formatted, record, handlers))
        return False


def _handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    """The handlers that get this logger's records, which include those of the loggers above it."""
    yield from logger.handlers
    if logger.propagate and logger.parent:
        yield from _handlers_of(logger.parent)


def _level_of(record: logging.LogRecord) -> Level:
    if record.levelno >= logging.ERROR:
        return "error"
    if record.levelno >= logging.WARNING:
        return "warning"
    return "info"


def _as_formatted(record: logging.LogRecord, handlers: list[logging.Handler]) -> _RecordText:
    """The record's parts, without any that a formatter of the user's hides. Those may be secrets."""
    fields = {name: str(value) for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
    parts = [record.getMessage(), _traceback_of(record.exc_info)]
    lines = [each.format(copy.copy(record)) for each in handlers if _formats_in_its_own_way(each)]
    fields = {name: value for name, value in fields.items() if all(value in line for line in lines)}
    for line in lines:
        if not all(part.rstrip() in line for part in parts):
            # We cannot tell which part of the line is the message, so the journal gets all of it.
            return _RecordText(record.name, line, fields, "")
    message, trace = parts
    return _RecordText(record.name, message, fields, trace)


def _formats_in_its_own_way(handler: logging.Handler) -> bool:
    """Whether the user has written this handler's formatting, which may then hide secrets."""
    has_plain_formatter = handler.formatter is None or type(handler.formatter) is logging.Formatter
    return not has_plain_formatter or type(handler).format is not logging.Handler.format


# structlog.


def structlog_processor(logger: Any, method_name: str, event: MutableMapping[str, Any]) -> Any:
    """Stamps your structlog events with `path` and `attempt`, and copies them to the journal.

    structlog's default processors include this one. If you give `structlog.configure` a list of your own,
    put it just before the renderer, and after any that hide secrets. Outside a supervised process, it does
    nothing.

    Example:
        ```python
        structlog.configure(processors=[hide_tokens, otp.structlog_processor, JSONRenderer()])
        ```
    """
    if _copier is None or _is_called_by_library():
        return event
    _copier.stamp(event)
    # An event that goes on to `logging` is copied from there.
    if method_name != "debug" and not isinstance(logger, logging.Logger):
        _copier.copy(_LEVELS.get(method_name, "info"), partial(_text_of_event, dict(event)))
    return event


def _text_of_event(event: dict[str, Any]) -> _RecordText:
    message = str(event.pop("event", ""))
    trace = _traceback_of(event.pop("exc_info", None) or event.pop("exception", None))
    fields = {name: str(value) for name, value in event.items() if name not in ("level", "timestamp")}
    return _RecordText("structlog", message, fields, trace)


def _is_called_by_library() -> bool:
    """Whether the nearest caller outside structlog and this module is a library."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] != "structlog":
            return frame.f_code.co_filename.startswith(LIBRARIES)
    return False


def _join_default_processors() -> None:
    """Put our processor before the renderer in structlog's defaults, unless the user has configured it.

    `get_config` gives the very list that loggers use, so this needs no call of `configure`.
    """
    import structlog

    if not structlog.is_configured():
        structlog.get_config()["processors"].insert(-1, structlog_processor)
