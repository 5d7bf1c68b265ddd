"""Cutting tracebacks and stack dumps down to what a person needs."""

import re
from collections.abc import Mapping

from otptorch.journal.causes import Cause, Hung, Signalled

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x[0-9a-f]+ .*\n", re.MULTILINE)
_FRAME = re.compile(r'^ *File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[^/]*/|^<|/otptorch/[a-z]+/")
_PACKAGES = re.compile(r'(?<![^" ])/[^" ]*/(site|dist)-packages/')
_LINE_LIMIT = 300
_MARKERS = re.compile(r"^ *[\^~]+ *\n", re.MULTILINE)


def main_thread(dump: str) -> str:
    """From faulthandler's dump of all threads, the main one's frames, innermost last. Other text is kept."""
    _, *threads = _THREAD.split(dump)
    if not threads:
        return dump
    return "\n".join(reversed([match[0] for match in _FRAME.finditer(threads[-1])]))


def evidence(cause: Cause | None) -> str:
    """The cause's traceback, stack or last output, with the innermost frame last."""
    if cause is None:
        return ""
    if isinstance(cause, Hung):
        return main_thread(cause.detail)
    if isinstance(cause, Signalled):  # A signal may have struck any thread.
        _, mark, rest = cause.detail.partition("Current thread")
        return main_thread(mark + rest.partition("\n\n")[0]) if mark else main_thread(cause.detail)
    return _MARKERS.sub("", cause.detail).rstrip()


def shorten(text: str, limit: int) -> str:
    """Its end, and before that the innermost frame of the user's own code if the end lacks it."""
    lines = text.splitlines()
    if len(lines) <= limit + 1:
        return _trim(lines)
    start = len(lines) - limit
    own = [
        n for n, line in enumerate(lines) if (frame := _FRAME.match(line)) and not _LIBRARY.search(frame[1])
    ]
    start += lines[start].startswith("    ") and bool(_FRAME.match(lines[start - 1]))
    kept = ["..."]
    if own and own[-1] < start:
        first = own[-1]
        after = first + 1 + lines[first + 1].startswith("    ")
        kept += [*lines[first:after], "..."] if after < start else lines[first:start]
    return _trim([*kept, *lines[start:]])


def _trim(lines: list[str]) -> str:
    short = (_PACKAGES.sub("", line[:_LINE_LIMIT]) + "..." * (len(line) > _LINE_LIMIT) for line in lines)
    return "\n".join(short)


def alike(stacks: Mapping[str, str]) -> list[tuple[list[str], str]]:
    """Processes whose main threads are at the same place, the odd ones out first."""
    groups: dict[str, list[str]] = {}
    for path, stack in stacks.items():
        groups.setdefault(main_thread(stack), []).append(path)
    return sorted(((paths, stack) for stack, paths in groups.items()), key=lambda group: len(group[0]))
