"""What users log inside a supervised process: stamped with its place, and copied to the journal."""

import logging
import os
import site
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import structlog

from otptorch.journal.causes import clip
from otptorch.journal.events import Level, Logged
from otptorch.journal.thinning import TokenBucket
from otptorch.runtime.link import Link

# A process may copy this many records in this time. Errors have an allowance of their own.
_BURST = 200
_BURST_SECONDS = 1.0
_TEXT_LIMIT = 4096
_FIELD_LIMIT = 256
_FIELD_COUNT_LIMIT = 32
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
_STRUCTLOG = f"{Path(structlog.__file__).parent}/"


class _RecordCopier:
    """Sends records to the controller at a bounded rate, and counts those that it leaves out."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # There are two, so that a flood of other records cannot crowd out an error.
        self._errors = TokenBucket(_BURST, _BURST_SECONDS)
        self._others = TokenBucket(_BURST, _BURST_SECONDS)
        self._left_out = 0

    @property
    def stamps(self) -> dict[str, object]:
        """The fields that say where in the tree this process is."""
        return {"path": self._link.identity.path, "attempt": self._link.identity.attempt}

    def copy(
        self, level: Level, logger: str, text: Callable[[], str], fields: Mapping[str, Any], exc_info: Any
    ) -> None:
        """`text` is called only if the record is sent, since formatting it may be costly."""
        if os.environ.get("OTPTORCH_COPY_RECORDS") == "0":
            return
        allowance = self._errors if level == "error" else self._others
        if not allowance.take(time.monotonic()):
            self._left_out += 1
            return
        with suppress(Exception):  # A record that cannot be formatted is for its own handlers to complain of.
            stamps = self.stamps
            own = [key for key in fields if key not in stamps or fields[key] != stamps[key]]
            shown = {clip(key): clip(str(fields[key]), _FIELD_LIMIT) for key in own[:_FIELD_COUNT_LIMIT]}
            message = clip(text(), _TEXT_LIMIT)
            trace = clip(_traceback_of(exc_info), _TEXT_LIMIT)
            self._link.send(Logged(level, clip(logger), message, shown, trace, self._left_out))
            self._left_out = 0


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


def stamp_records(link: Link) -> None:
    """From now on, stamp each record of `logging` and of structlog, and copy the user's own over `link`.

    We wrap the libraries' methods and leave their configuration alone. If we configured them, the user's
    later configuration would either be ignored or undo ours.
    """
    copier = _RecordCopier(link)
    _wrap_logging(copier)
    _wrap_structlog(copier)


def _wrap_logging(copier: _RecordCopier) -> None:
    make_record = logging.Logger.makeRecord
    call_handlers = logging.Logger.callHandlers

    # A record factory would not do: with the stamps already there, `extra={"path": ...}` raises KeyError.
    def make_stamped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        for key, value in copier.stamps.items():
            vars(record).setdefault(key, value)
        return record

    def call_handlers_and_copy(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)  # The handlers come first, since their filters may redact the record.
        if record.levelno < logging.INFO or record.pathname.startswith(LIBRARIES):
            return
        extra = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        level = _LEVELS.get(record.levelname.lower(), "info")
        if record.levelno >= logging.ERROR:
            level = "error"
        copier.copy(level, record.name, record.getMessage, extra, record.exc_info)

    logging.Logger.makeRecord = make_stamped_record  # type: ignore[method-assign]
    logging.Logger.callHandlers = call_handlers_and_copy  # type: ignore[method-assign]


def _is_from_library(frame: FrameType) -> bool:
    """Whether the nearest caller outside structlog, from `frame` outwards, is a library."""
    for caller, _ in traceback.walk_stack(frame):
        if not caller.f_code.co_filename.startswith(_STRUCTLOG):
            return caller.f_code.co_filename.startswith(LIBRARIES)
    return False


def _wrap_structlog(copier: _RecordCopier) -> None:
    process_event = structlog.BoundLoggerBase._process_event

    def process_and_copy(self: Any, method_name: str, event: Any, event_kw: dict[str, Any]) -> Any:
        if _is_from_library(sys._getframe(1)):
            return process_event(self, method_name, event, event_kw)
        fields: dict[str, Any] = {}

        def keep(logger: object, name: str, processed: Any) -> Any:
            if isinstance(processed, dict):
                fields.update(processed)
            return processed

        # We copy what the last processor, the renderer, is given, so that the user's redactions apply.
        processors = list(self._processors)
        watched: Any = SimpleNamespace(
            _context=self._context,
            _logger=self._logger,
            _processors=[*processors[:-1], keep, *processors[-1:]],
        )
        bound = structlog.contextvars.get_contextvars()
        stamps = {key: value for key, value in copier.stamps.items() if key not in bound}
        # If a processor drops the record, this raises, and nothing is copied.
        result = process_event(watched, method_name, event, stamps | {**self._context, **event_kw})
        # A record that goes on to `logging` is copied from there.
        if method_name != "debug" and not isinstance(self._logger, logging.Logger):
            text = fields.pop("event", "")
            exc_info = fields.pop("exc_info", None) or fields.pop("exception", None)
            own = {key: value for key, value in fields.items() if key not in ("level", "timestamp")}
            copier.copy(_LEVELS.get(method_name, "info"), "structlog", lambda: str(text), own, exc_info)
        return result

    structlog.BoundLoggerBase._process_event = process_and_copy  # type: ignore[method-assign]
