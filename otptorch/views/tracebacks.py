"""Cutting tracebacks and stack dumps down to what a person needs."""

import re
from collections.abc import Mapping

from otptorch.journal.causes import Cause, Hung, Signalled

# The line with which faulthandler begins each thread's stack. The main thread's comes last.
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x[0-9a-f]+ .*\n", re.MULTILINE)
# A frame's file, line and function, as a traceback or faulthandler writes them.
_FRAME = re.compile(r'^ *File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
# A frame in a file that matches this is not in the user's own code.
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[^/]*/|^<|/otptorch/[a-z]+/")
# The part of a path up to site-packages, which only makes a line longer.
_PACKAGES = re.compile(r'(?<![^" ])/[^" ]*/(site|dist)-packages/')
# In characters.
_LINE_LIMIT = 300
# The lines of carets with which Python underlines a part of the line above.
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
    if isinstance(cause, Signalled):
        # A signal may have struck any thread. The dump calls that one the current thread, so we keep it.
        _, heading, rest = cause.detail.partition("Current thread")
        if heading:
            return main_thread(heading + rest.partition("\n\n")[0])
        return main_thread(cause.detail)
    return _MARKERS.sub("", cause.detail).rstrip()


def shorten(text: str, limit: int) -> str:
    """The last `limit` lines, and before them the innermost frame of the user's own code if they lack it."""
    lines = text.splitlines()
    if len(lines) <= limit + 1:
        return _trim(lines)
    start = len(lines) - limit
    if _is_source(lines[start]) and _FRAME.match(lines[start - 1]):
        # A line of source means little without the line above it, which names its file.
        start += 1

    kept = ["..."]
    own_frames = [number for number, line in enumerate(lines) if _is_users_frame(line)]
    if own_frames and own_frames[-1] < start:
        first = own_frames[-1]
        end = first + 1
        if _is_source(lines[end]):
            end += 1
        if end < start:
            kept += [*lines[first:end], "..."]
        else:
            kept += lines[first:start]
    return _trim([*kept, *lines[start:]])


def _is_source(line: str) -> bool:
    """A traceback indents a line of source by four spaces, and a frame's heading by two."""
    return line.startswith("    ")


def _is_users_frame(line: str) -> bool:
    frame = _FRAME.match(line)
    return frame is not None and not _LIBRARY.search(frame[1])


def _trim(lines: list[str]) -> str:
    """Joins the lines, with long ones cut and the paths of installed packages shortened."""
    trimmed = []
    for line in lines:
        short = _PACKAGES.sub("", line[:_LINE_LIMIT])
        if len(line) > _LINE_LIMIT:
            short += "..."
        trimmed.append(short)
    return "\n".join(trimmed)


def group_by_stack(stacks: Mapping[str, str]) -> list[tuple[list[str], str]]:
    """The paths whose main threads are at the same place, with that stack. The smallest group is first."""
    groups: dict[str, list[str]] = {}
    for path, stack in stacks.items():
        groups.setdefault(main_thread(stack), []).append(path)
    return sorted(((paths, stack) for stack, paths in groups.items()), key=lambda group: len(group[0]))
