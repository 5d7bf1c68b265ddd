"""One process, as its agent holds it: its pidfd, its output, its link and its stacks."""

import errno
import os
import re
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import trio

from otptorch.journal.causes import (
    Cause,
    Exited,
    OutOfMemory,
    Signalled,
    Unkillable,
    cause_of,
    clip,
)
from otptorch.native import linux
from otptorch.net.frames import FrameError, Unframer
from otptorch.net.streams import Stream
from otptorch.runtime import stop_signal, wire
from otptorch.runtime.child import STACK_SIGNAL, Descriptors, signal_name
from otptorch.runtime.connection import Outbox
from otptorch.runtime.forkserver import ProcessStatus
from otptorch.runtime.lifeline import SERVER_DIED, SERVER_DIED_BEFORE_FORK, Lifeline
from otptorch.runtime.link import HELD
from otptorch.runtime.output_copies import CopyWriter, open_copies
from otptorch.runtime.takeover.uplink import Uplink

# Output is dropped while this many bytes wait for the controller, since news of a death would wait behind it.
OUTPUT_BACKLOG = 4 << 20
_STDERR_TAIL = 4096
_STACK_LIMIT = 1 << 20
# After a process has ended, how long a slow disk or reader gets to take the rest of its output.
_COPY_SECONDS = 10.0


class OomKills:
    """Tells the kernel's SIGKILL from any other, by the host's count of them in the last two seconds."""

    def __init__(self) -> None:
        # How many of the host's kills have been claimed, or written off.
        self._explained = self._count()

    @staticmethod
    def _count() -> int:
        """How many processes the kernel has killed for lack of memory since it booted."""
        with suppress(OSError):
            match = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
            if match:
                return int(match[1])
        return 0

    async def follow(self) -> None:
        """Write off kills that no process of ours has claimed in time, since they hit someone else's."""
        while True:
            earlier = self._count()
            await trio.sleep(2)
            self._explained = max(self._explained, earlier)

    def claim(self) -> bool:
        """Whether there is a recent kill to explain a death. Each kill explains only one."""
        if self._count() <= self._explained:
            return False
        self._explained += 1
        return True


def _open_pipe(closes_reader: ExitStack, closes_writer: ExitStack) -> tuple[int, int]:
    """A pipe whose two ends are closed by different owners."""
    reader, writer = os.pipe()
    closes_reader.callback(os.close, reader)
    closes_writer.callback(os.close, writer)
    return reader, writer


class WatchedProcess:
    """One process. `run` starts it, and sends the controller all that it says and writes."""

    def __init__(self, order: wire.Spawn, uplink: Uplink, oom_kills: OomKills) -> None:
        # The controller's messages for the process.
        self.outbox = Outbox()
        self.gone = trio.Event()
        self._order = order
        self._uplink = uplink
        self._oom_kills = oom_kills
        self._pid = 0
        self._pidfd: int | None = None
        # A file in memory, to which the process's faulthandler writes.
        self._stacks = -1
        self._link: socket.socket | None = None
        # The signals that were asked for before the process existed. They are sent once it does.
        self._signals: list[tuple[int, bool]] = []
        # Whether we have sent SIGKILL, in which case the kernel's OOM killer is not to blame.
        self._killed = False
        # The end of its stderr, which goes into the cause if it exits with an error.
        self._stderr = b""
        # The message that the process has last asked us to hold. See `Link.leave_word`.
        self._last_word = b""
        self._copies: list[CopyWriter] = []

    def signal(self, signum: int, *, whole_group: bool) -> None:
        """Send a signal, now or as soon as the process exists. One that has ended is left alone."""
        self._killed |= signum == signal.SIGKILL
        if not self._pid:
            self._signals.append((signum, whole_group))
        elif self._pidfd is not None:
            with suppress(ProcessLookupError, PermissionError):
                if whole_group and os.getpgid(self._pid) == self._pid:
                    os.killpg(self._pid, signum)
                else:
                    linux.pidfd_send_signal(self._pidfd, signum)

    def stop_program(self, signum: int) -> None:
        """Send the whole group `signum`, or SIGTERM if the program would only save on that."""
        if self._pidfd is not None:
            signum = stop_signal.for_program(self._pid, signum)
        self.signal(signum, whole_group=True)

    async def orphan(self) -> None:
        """The controller is lost. End the link, and wait out the process's grace if it has one."""
        grace = self._order.launch.orphan_grace
        if not grace or self._link is None:
            return
        # Only our half is closed. We go on reading, so that the process never blocks in a send.
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
        self.signal(signal.SIGCONT, whole_group=True)
        with trio.move_on_after(grace):
            await self.gone.wait()

    @property
    def frozen(self) -> bool:
        """Whether the process is stopped, as by SIGSTOP."""
        with suppress(psutil.Error):
            return self._pidfd is not None and psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False

    async def stack(self) -> str:
        """Every Python thread's stack, or nothing if the process cannot write it within 0.7 s."""
        if self._order.launch.argv is not None or self._pidfd is None:
            return ""
        self._pass_last_word_on()
        self._take_stacks()
        with trio.move_on_after(0.7), suppress(ProcessLookupError, FileNotFoundError, PermissionError):
            # Only the thread that writes the stacks holds still meanwhile, and the main one matters most.
            linux.signal_main_thread(self._pid, STACK_SIGNAL)
            self.signal(signal.SIGCONT, whole_group=False)
            while self._pidfd is not None:
                if os.fstat(self._stacks).st_size and not self._is_writing_stacks():
                    return self._take_stacks()
                await trio.sleep(0.01)
        return ""

    def _is_writing_stacks(self) -> bool:
        """Whether the dump is still being written: a signal is blocked for as long as its handler runs."""
        return stop_signal.has_signal_in(self._pid, "SigBlk", STACK_SIGNAL)

    def _take_stacks(self) -> str:
        """The stacks that the process has dumped since the last call."""
        text = os.pread(self._stacks, _STACK_LIMIT, 0).decode(errors="replace")
        os.ftruncate(self._stacks, 0)
        os.lseek(self._stacks, 0, os.SEEK_SET)
        return clip(text.partition("\nExtension modules:")[0])

    async def run(self) -> Cause | None:
        """Start the process and see it to its end. Returns why it failed, or None for status 0."""
        try:
            with ExitStack() as owned:
                return await self._run(owned)
        except ConnectionError:
            return SERVER_DIED_BEFORE_FORK
        except OSError as error:
            if error.errno == errno.EMFILE:
                error = OSError("This host's agent has too many open files. Raise the limit, `ulimit -Hn`.")
            return cause_of(error)
        finally:
            self._pidfd = None
            self.gone.set()

    async def _run(self, owned: ExitStack) -> Cause | None:
        launch = self._order.launch
        if launch.copies or launch.folders:
            self._copies = await trio.to_thread.run_sync(open_copies, launch, owned, abandon_on_cancel=True)
        lifeline = Lifeline()
        owned.callback(lifeline.close)
        self._stacks = linux.memfd_create(b"otptorch-stacks")
        owned.callback(os.close, self._stacks)
        with ExitStack() as passed:  # The process's ends, which we close once it has its own copies.
            link, their_link = socket.socketpair()
            owned.enter_context(link)
            passed.enter_context(their_link)
            stdout, their_stdout = _open_pipe(owned, passed)
            stderr, their_stderr = _open_pipe(owned, passed)
            fds = Descriptors(their_stdout, their_stderr, their_link.fileno(), self._stacks)
            await lifeline.fork(self._order.parent, launch, fds)
        self._pid = lifeline.pid
        self._pidfd = lifeline.pidfd
        self._uplink.send(wire.Spawned(self._order.id, self._pid))
        for signum, whole_group in self._signals:
            self.signal(signum, whole_group=whole_group)

        self._link = link
        stream = Stream(link)
        owned.callback(stream.close)
        async with trio.open_nursery() as sender:
            sender.start_soon(self.outbox.pump, stream)
            async with trio.open_nursery() as readers:
                readers.start_soon(self._carry_link, stream)
                readers.start_soon(self._carry_output, stdout, 1)
                readers.start_soon(self._carry_output, stderr, 2)
                status = await lifeline.status()
                if status is None:
                    # A dead branch's orphans go to whoever is above it, which may be frozen, or be init.
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(self._pid, signal.SIGKILL)
                # All writers are gone, so the pipes end by themselves, unless one was handed to a stranger.
                seconds = _COPY_SECONDS if self._copies else 1
                readers.cancel_scope.deadline = trio.current_time() + seconds
            sender.cancel_scope.cancel()
        if status is None:
            return SERVER_DIED
        return self._explain(status)

    def _explain(self, status: ProcessStatus) -> Cause | None:
        """Why the process ended, or None if it exited with status 0."""
        if status.stuck is not None:
            return Unkillable(status.stuck, socket.gethostname())
        if status.returncode == 0:
            return None
        if status.returncode > 0:
            return Exited(status.returncode, self._stderr.decode(errors="replace"))
        if status.returncode == -signal.SIGKILL and not self._killed and self._oom_kills.claim():
            return OutOfMemory()
        return Signalled(signal_name(-status.returncode), self._take_stacks())

    async def _carry_link(self, stream: Stream) -> None:
        """Pass the process's messages on to the controller, and last an empty one for the link's end.

        While the connection is far behind, this stops reading, so that the process waits and nothing is lost.
        """
        unframer = Unframer()
        with suppress(FrameError):
            while data := await stream.receive():
                for payload in unframer.feed(data):
                    if payload.startswith(HELD):
                        self._last_word = payload.removeprefix(HELD)
                    else:
                        self._uplink.send(wire.Data(self._order.id, payload))
                while self._uplink.outbox.backlog > 4 * OUTPUT_BACKLOG:
                    await trio.sleep(0.01)
        self._pass_last_word_on()
        self._uplink.send(wire.Data(self._order.id, b""))

    def _pass_last_word_on(self) -> None:
        if self._last_word:
            self._uplink.send(wire.Data(self._order.id, self._last_word))

    async def _carry_output(self, reader: int, fd: int) -> None:
        """Pass stdout or stderr on to the controller. If the connection is behind, drop it and count."""
        dropped = 0
        while True:
            await trio.lowlevel.wait_readable(reader)
            data = os.read(reader, 1 << 16)
            for copy in self._copies:
                if copy.source == fd:
                    await copy.write(data)
            if fd == 2:
                self._stderr = (self._stderr + data)[-_STDERR_TAIL:]
            if data and self._uplink.outbox.backlog > OUTPUT_BACKLOG:
                dropped += data.count(b"\n")
                continue
            self._uplink.send(wire.Wrote(self._order.id, fd, data, dropped))
            dropped = 0
            if not data:
                return
