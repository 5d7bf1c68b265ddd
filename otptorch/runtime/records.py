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
from types import SimpleNamespace
from typing import Any

import structlog

from otptorch.journal.causes import clip
from otptorch.journal.events import Level, Logged
from otptorch.journal.thinning import TokenBucket
from otptorch.runtime.link import Link

_BURST, _SECONDS = 200, 1.0
_TEXT_LIMIT, _FIELD_LIMIT, _FIELDS = 4096, 256, 32
_LEVELS: dict[str, Level] = {
    **dict.fromkeys(("warn", "warning"), "warning"),
    **dict.fromkeys(("err", "error", "exception", "critical", "fatal", "failure"), "error"),
}


def _libraries() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(f"{folder}/" for folder in [*folders, Path(__file__).parent.parent])


_LIBRARIES = _libraries()
_STRUCTLOG = f"{Path(structlog.__file__).parent}/"


def stamp_records(link: Link) -> None:
    """Neither library is configured: the user's own configuration would be ignored, or would undo ours."""
    make_record, call_handlers = logging.Logger.makeRecord, logging.Logger.callHandlers
    process_event = structlog.BoundLoggerBase._process_event
    # Errors have their own, so that chatter cannot crowd them out.
    allowances, left_out = {is_error: TokenBucket(_BURST, _SECONDS) for is_error in (False, True)}, 0

    def place() -> dict[str, object]:
        return {"path": link.identity.path, "attempt": link.identity.attempt}

    def copy(
        level: Level, logger: str, text: Callable[[], str], fields: Mapping[str, Any], error: Any
    ) -> None:
        nonlocal left_out
        if os.environ.get("OTPTORCH_COPY_RECORDS") == "0":
            return
        if not allowances[level == "error"].take(time.monotonic()):
            left_out += 1
            return
        with suppress(Exception):  # A record that cannot be formatted is for its own handlers to complain of.
            error = error[1] if isinstance(error, tuple) else sys.exception() if error is True else error
            trace = "".join(traceback.format_exception(error)) if isinstance(error, BaseException) else error
            own = [key for key in fields if key not in place() or fields[key] != place()[key]]
            shown = {clip(key): clip(str(fields[key]), _FIELD_LIMIT) for key in own[:_FIELDS]}
            message, trace = clip(text(), _TEXT_LIMIT), clip(trace or "", _TEXT_LIMIT)
            link.send(Logged(level, clip(logger), message, shown, trace, left_out))
            left_out = 0

    # Not a record factory: `extra={"path": ...}` would then raise KeyError.
    def stamped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        for key, value in place().items():
            vars(record).setdefault(key, value)
        return record

    def copied_record(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)  # First, since their filters may redact it.
        if record.levelno >= logging.INFO and not record.pathname.startswith(_LIBRARIES):
            extra = {key: value for key, value in vars(record).items() if key not in _RECORD_FIELDS}
            level = (
                "error" if record.levelno >= logging.ERROR else _LEVELS.get(record.levelname.lower(), "info")
            )
            copy(level, record.name, record.getMessage, extra, record.exc_info)

    def stamped_event(self: Any, method_name: str, event: Any, event_kw: dict[str, Any]) -> Any:
        frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if next((file for file in frames if not file.startswith(_STRUCTLOG)), "").startswith(_LIBRARIES):
            return process_event(self, method_name, event, event_kw)
        theirs, fields = structlog.contextvars.get_contextvars(), dict[str, Any]()

        def keep(logger: object, name: str, processed: Any) -> Any:
            fields.update(processed if isinstance(processed, dict) else {})
            return processed

        # The copy is what the renderer is given, after whatever the user's processors redact.
        steps = list(self._processors)
        watched: Any = SimpleNamespace(
            _context=self._context, _logger=self._logger, _processors=[*steps[:-1], keep, *steps[-1:]]
        )
        stamps = {key: value for key, value in place().items() if key not in theirs}
        # It raises if the record is dropped.
        result = process_event(watched, method_name, event, stamps | {**self._context, **event_kw})
        # One that goes on to `logging` is copied from there.
        if method_name != "debug" and not isinstance(self._logger, logging.Logger):
            text, error = (
                fields.pop("event", ""),
                fields.pop("exc_info", None) or fields.pop("exception", None),
            )
            own = {key: value for key, value in fields.items() if key not in ("level", "timestamp")}
            copy(_LEVELS.get(method_name, "info"), "structlog", lambda: str(text), own, error)
        return result

    logging.Logger.makeRecord = stamped_record  # type: ignore[method-assign]
    logging.Logger.callHandlers = copied_record  # type: ignore[method-assign]
    structlog.BoundLoggerBase._process_event = stamped_event  # type: ignore[method-assign]


_RECORD_FIELDS = frozenset([*vars(logging.makeLogRecord({})), "message", "asctime"])
