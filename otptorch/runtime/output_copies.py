"""Copies of a process's output that its agent writes on its own host: log files, and the agent's console."""

import io
import select
from contextlib import ExitStack, suppress
from pathlib import Path

import trio

from otptorch.runtime import wire

# An unfinished line is held back until it is this long, and then written as it is.
_LINE_LIMIT = 1 << 20


class CopyWriter:
    """Writes one copy, on a thread. A slow disk or reader holds up the process, as it would with no agent."""

    def __init__(self, copy: wire.OutputCopy, owned: ExitStack) -> None:
        """Open the copy's file, which may block. `owned` closes it."""
        self.source = copy.fd
        if copy.file:
            Path(copy.file).parent.mkdir(parents=True, exist_ok=True)
            self._target = owned.enter_context(io.FileIO(copy.file, "a"))
        else:
            self._target = io.FileIO(copy.fd, "w", closefd=False)
        self._prefix = copy.prefix.encode()
        self._needles = [needle.encode() for needle in copy.needles]
        self._unfinished = b""

    async def write(self, data: bytes) -> None:
        """Copy what the process has written. Empty `data` means that the stream has ended."""
        if self._prefix or self._needles:
            data = b"".join(self._prefix + line + b"\n" for line in self._wanted_lines(data))
        if data:
            await trio.to_thread.run_sync(self._write_all, data, abandon_on_cancel=True)

    def _wanted_lines(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes and that pass the filter, without their line ends."""
        lines = (self._unfinished + data).splitlines(keepends=True)
        self._unfinished = b""
        # A carriage return at the very end has to wait too, since a newline may follow it.
        if data and not lines[-1].endswith(b"\n") and len(lines[-1]) < _LINE_LIMIT:
            self._unfinished = lines.pop()
        if self._needles:
            lines = [line for line in lines if any(needle in line for needle in self._needles)]
        return [line.rstrip(b"\r\n") for line in lines]

    def _write_all(self, data: bytes) -> None:
        # A full disk, a reader that has left, or a file that was closed as we waited must not end the job.
        with suppress(OSError, ValueError):
            while data:
                written = self._target.write(data)
                if written is None:  # Whoever shares the console has made it non-blocking, and it is full.
                    select.select([], [self._target], [])
                data = data[written or 0 :]


def open_copies(launch: wire.LaunchSpec, owned: ExitStack) -> list[CopyWriter]:
    """Make the process's folders, and open its copies. It may block. Raises OSError."""
    try:
        for folder in launch.folders:
            Path(folder).mkdir(parents=True, exist_ok=True)
        return [CopyWriter(copy, owned) for copy in launch.copies]
    except OSError as error:
        raise OSError(
            f"Cannot write logs to {error.filename} ({error.strerror}). "
            "Give --log-dir a folder that can be written."
        ) from None
