"""The guardian of a detached run: a small process that replaces a controller that dies or freezes.

Like Erlang's `heart`, it knows nothing of the tree. The two share a socket. The controller beats on it from
its event loop, and starts a new guardian if it ends. The guardian beats in the ledger, for other hosts.

    STARTING   The controller is loading the spec and reading the journal, which may take long.
    BEATING    It is replaced if it is silent for the run's `controller_timeout`.
    ENDING     Its loop is over, and it is closing its journal.

When a controller has ended, the guardian ends too if the ledger has the run's exit status, if the controller
has left the run to another host, or if a later term has begun elsewhere. Otherwise it starts the next.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from enum import Enum
from pathlib import Path

import msgspec
import psutil

from otptorch.journal import lock
from otptorch.native import linux
from otptorch.runtime.child import STOP_SIGNALS, python_argv, signal_name
from otptorch.runtime.takeover.ledger import Ledger, replace_file
from otptorch.runtime.takeover.term import RunRecord
from otptorch.tree.budget import Budget

PID_FILE = "controller.pid"
LOG_FILE = "controller.log"
BEAT_SECONDS = 1.0
# Outside its loop, a controller may import torch from a busy file system, or wait for a slow `on_event`.
_QUIET_SECONDS = 600.0
# A controller that is stuck in the kernel outlives SIGKILL. Its successor then breaks its locks.
_KILL_SECONDS = 10.0
# The guardian gives up after more than this many controllers in a row that do not start the tree, or more
# than this many that end in one minute.
_FAILED_STARTS = 4
_MOST_IN_A_MINUTE = 20


class Word(bytes, Enum):
    """What a controller and its guardian say to each other, a byte at a time."""

    BEAT = b"."
    # The tree has started.
    STARTED = b"s"
    ENDING = b"e"
    # This host is about to go, and the run is to wait for a controller on another.
    LEAVING = b"l"
    # To the controller: stop the run in order.
    STOP = b"x"


class Heartbeat(msgspec.Struct, frozen=True):
    """The guardian's latest sign of life. `at` is by its host's clock."""

    host: str
    pid: int
    # When its process began, which tells it from a later one with the same pid.
    created_at: float
    at: float
    # True in its last beat, if it ends and leaves the run to another guardian.
    has_left: bool = False


class StopWanted(msgspec.Struct):
    """The run is to be stopped in order, by whichever controller it has."""


class RunEnd(msgspec.Struct):
    """The exit status that the command would have had in the foreground."""

    status: int
    # Set if no controller could say why.
    why: str = ""


def end_run(ledger: Ledger, end: RunEnd) -> None:
    """Record the run's end, and delete its keys. Any agent that is left, and sees this, saves and ends."""
    with suppress(OSError):
        (ledger.folder.parent / PID_FILE).unlink(missing_ok=True)
        ledger.write(end)
    with suppress(OSError):
        ledger.clear(but=RunEnd)
        ledger.settle(ledger.newest_term(), is_last=True)


class _WatchedController:
    """One controller. `child` is None if another guardian has started it."""

    def __init__(self, pid: int, sock: socket.socket, child: "subprocess.Popen[bytes] | None") -> None:
        self.pid = pid
        self.sock = sock
        self.child = child
        self.pidfd = linux.pidfd_open(pid)
        self.heard: set[Word] = set()
        self._is_open = True

    def listen(self, seconds: float) -> bool:
        """Wait for a word or for the process's end. Returns whether there was a word."""
        watched = [self.pidfd, self.sock.fileno()] if self._is_open else [self.pidfd]
        readable, _, _ = select.select(watched, [], [], seconds)
        if self.sock.fileno() not in readable:
            return False
        data = b""
        with suppress(OSError):
            data = self.sock.recv(1 << 16)
        self._is_open = bool(data)
        self.heard.update(word for word in Word if word.value in data)
        return self._is_open

    def has_ended(self, within: float = 0.0) -> bool:
        return bool(select.select([self.pidfd], [], [], within)[0])

    def signal(self, signum: int) -> None:
        with suppress(OSError):
            linux.pidfd_send_signal(self.pidfd, signum)

    def close(self) -> str:
        """Kill it, if it lives, and say how it has ended."""
        self.signal(signal.SIGKILL)
        self.has_ended(_KILL_SECONDS)
        self.listen(0)
        self.sock.close()
        os.close(self.pidfd)
        self.pidfd = -1
        code = self.child.poll() if self.child else None
        if code is None:
            return "died"
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by {signal_name(-code)}"


class Guardian:
    """Starts one controller after another for the run in `folder`, each in a new term.

    `entry` names the function that is a controller. `started_fd` is a pipe to the command that detached the
    run, which gets a byte once a tree has started.
    """

    def __init__(self, folder: Path, entry: str, term: int, started_fd: int | None) -> None:
        self._folder = folder
        self._entry = entry
        self._term = term
        self._started_fd = started_fd
        self._ledger = Ledger(folder)
        run = self._ledger.read(RunRecord)
        if run is None:
            sys.exit(f"The run in {folder} has ended.")
        self._run = run
        self._controller: _WatchedController | None = None
        self._warned_by = 0

    def guard(self, controller: _WatchedController) -> None:
        """Return when this host has nothing more to do for the run."""
        for signum in STOP_SIGNALS:
            signal.signal(signum, self._pass_on)
        failed_starts = Budget(allowed=_FAILED_STARTS)
        recent = Budget(allowed=_MOST_IN_A_MINUTE, within=60.0)
        while True:
            why = self._watch(controller)
            if self._is_superseded() or self._has_run_ended():
                return
            if Word.LEAVING in controller.heard or self._warned_by:
                self._beat(has_left=True)
                return
            if Word.STARTED in controller.heard:
                failed_starts.refill()
            elif not failed_starts.spend():
                self._give_up(f"{_FAILED_STARTS + 1} controllers in a row did not start. The last {why}")
                return
            if not recent.spend(time.monotonic()):
                self._give_up(f"The controller keeps failing. The last {why}")
                return
            print(f"The controller, pid {controller.pid}, {why}. Starting another.", flush=True)
            if not self._claim_next_term():
                return
            controller = self.start(why)

    def start(self, why: str) -> _WatchedController:
        """Start the controller of the current term. `why` says what became of the last."""
        ousts = lock.is_held(self._folder)
        if ousts:
            lock.break_open(self._folder)
        ours, theirs = socket.socketpair()
        with theirs:
            child = subprocess.Popen(
                python_argv(self._entry, str(self._folder), self._term, theirs.fileno(), why, ousts),
                pass_fds=[theirs.fileno()],
                cwd=self._run.cwd,
            )
        with suppress(OSError):
            replace_file(self._folder / PID_FILE, f"{child.pid}\n".encode(), 0o666)
        return _WatchedController(child.pid, ours, child)

    def _watch(self, controller: _WatchedController) -> str:
        """Returns once the controller has ended or been killed, and says which."""
        self._controller = controller
        silence = 0.0
        next_beat = 0.0
        while not controller.has_ended():
            if controller.listen(BEAT_SECONDS):
                silence = 0.0
            else:  # We count in turns, so that a pause of the whole host is not held against the controller.
                silence += BEAT_SECONDS
            if Word.STARTED in controller.heard:
                self._report_start()
            is_beating = Word.BEAT in controller.heard and Word.ENDING not in controller.heard
            limit = self._run.controller_timeout if is_beating else _QUIET_SECONDS
            if silence > limit:
                controller.close()
                return f"was silent for {silence:g} s"
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + BEAT_SECONDS / 2
                if self._is_superseded():
                    break
                self._beat()
                self._reap_agents(controller)
                with suppress(OSError):
                    if self._ledger.read(StopWanted):
                        controller.sock.send(Word.STOP.value, socket.MSG_DONTWAIT)
        why = controller.close()
        if Word.STARTED in controller.heard:
            self._report_start()
        return why

    def _report_start(self) -> None:
        """Let the command that detached the run return. Only the first call does anything."""
        if self._started_fd is not None:
            with suppress(OSError), open(self._started_fd, "wb") as pipe:  # noqa: PTH123
                self._started_fd = None
                pipe.write(Word.STARTED.value)

    def _is_superseded(self) -> bool:
        with suppress(OSError):
            return self._ledger.newest_term() > self._term
        return False

    def _has_run_ended(self) -> bool:
        """Whether the run is over. On a full disk it may have no RunEnd, but its record is deleted."""
        with suppress(OSError):
            return self._ledger.read(RunEnd) is not None or self._ledger.read(RunRecord) is None
        return False

    def _claim_next_term(self) -> bool:
        """Whether the next term is ours. On a full disk, we try for as long as the agents would wait."""
        deadline = time.monotonic() + self._run.orphan_timeout
        while time.monotonic() < deadline:
            with suppress(OSError):
                is_ours = self._ledger.claim_term(self._term + 1)
                self._term += 1
                return is_ours
            time.sleep(BEAT_SECONDS)
        return False

    def _beat(self, *, has_left: bool = False) -> None:
        """Write our sign of life to the ledger, where commands on any host look for it."""
        beat = Heartbeat(
            socket.gethostname(), os.getpid(), psutil.Process().create_time(), time.time(), has_left
        )
        with suppress(OSError):
            self._ledger.write(beat)

    def _reap_agents(self, controller: _WatchedController) -> None:
        """Reap agents that have ended. Those that a dead controller started have become our children."""
        with suppress(ChildProcessError):
            while True:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None or ended.si_pid == controller.pid:
                    return
                os.waitpid(ended.si_pid, 0)

    def _pass_on(self, signum: int, _: object) -> None:
        """Pass a stop signal on to the controller, and start no other after it.

        A scheduler signals all of a job's processes, so the controller may get the signal twice. It would
        take a second SIGINT for an order not to wait, so that one is passed on as SIGTERM.
        """
        self._warned_by = signum
        if self._controller:
            self._controller.signal(signal.SIGTERM if signum == signal.SIGINT else signum)

    def _give_up(self, why: str) -> None:
        """Leave the run to a guardian on another host.

        The fault may be this host's alone, and the ranks may be training well. So the run is not ended.
        """
        seconds = self._run.orphan_timeout
        print(f"{why}. Unless the same command takes over within {seconds:g} s, the run ends.", flush=True)
        self._beat(has_left=True)


def _become_guardian() -> None:
    linux.set_name(b"otp-guardian")
    linux.become_subreaper()


def begin(folder: str, entry: str, term: int, why: str, started_fd: int) -> None:
    """The start of the guardian that a command has detached."""
    _become_guardian()
    os.set_inheritable(started_fd, False)
    guardian = Guardian(Path(folder), entry, term, started_fd)
    guardian.guard(guardian.start(why))


def replace_guardian(folder: str, entry: str, term: int, pid: int, fd: int) -> None:
    """The start of a guardian for the live controller `pid`, whose own has died."""
    _become_guardian()
    os.set_inheritable(fd, False)
    controller = _WatchedController(pid, socket.socket(fileno=fd), None)
    controller.heard.add(Word.STARTED)
    Guardian(Path(folder), entry, term, None).guard(controller)
