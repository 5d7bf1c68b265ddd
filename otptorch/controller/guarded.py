"""The controller's side of a detached run: its term, its line to the guardian, and the run's past."""

import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from otptorch.controller.guardian import BEAT_SECONDS, RunEnd, StopWanted, Word, end_run
from otptorch.journal.events import ControllerReplaced, RunFinished, RunStarted
from otptorch.journal.journal import Journal
from otptorch.journal.reader import JournalError, Reader
from otptorch.runtime.child import python_argv
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.runtime.takeover.succession import Succession
from otptorch.runtime.takeover.term import RunRecord, Term
from otptorch.tree.node import Shared
from otptorch.tree.past import Past
from otptorch.tree.write_ahead import WriteAhead

# One of these is set where the controller is a scheduler's job, which that scheduler can start again.
_IN_A_SCHEDULER = ("SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST")


class GuardedController:
    """What a controller of a detached run has beyond one in the foreground. session.py calls it at each
    stage.

    The arguments are as `Guardian.start` gives them. `fd` is the socket to the guardian, and `why` says what
    became of the last controller.
    """

    def __init__(self, entry: str, folder: Path, term: int, fd: int, why: str, ousts: bool) -> None:
        os.set_inheritable(fd, False)
        ledger = Ledger(folder)
        run = ledger.read(RunRecord)
        if run is None:
            raise SystemExit(f"The run in {folder} has ended.")
        self.folder = folder
        self.term = Term(ledger, run, term, ousts)
        self.succession = Succession()
        self.past = Past()
        self._entry = entry
        self._why = why
        self._guardian = socket.socket(fileno=fd)
        self._guardian.setblocking(False)
        self._new_guardian: subprocess.Popen[bytes] | None = None
        self._is_in_charge = False

    @property
    def is_successor(self) -> bool:
        """Whether the journal has this run's start already."""
        return self.past.counts[RunStarted] > 0

    def read_past(self) -> None:
        """Fold the journal. If it shows that the run is over, raise SystemExit with the run's status."""
        if self.term.earlier_controllers:
            with suppress(JournalError):
                for event in Reader(self.folder, damaged=lambda line: None).read():
                    if event.run_id == self.term.run.run_id:
                        self.past.apply(event)
        if isinstance(self.past.last_event, RunFinished):
            self.started()
            raise SystemExit(int(self.past.last_event.status == "gave_up"))

    def continue_journal(self, journal: Journal) -> None:
        """Have a new journal go on with the run's id, after the last event that was written."""
        last = self.past.last_event
        journal.continue_run(self.term.run.run_id, last.seq if last else 0)

    def replacement(self, root: str) -> ControllerReplaced:
        """The event of this takeover, once the agents have been reached."""
        succession = self.succession
        return ControllerReplaced(
            self._why,
            succession.adopted_hosts,
            succession.adopted_processes,
            succession.lost_hosts,
            path=root,
            host=socket.gethostname(),
            pid=os.getpid(),
        )

    def prepare(self, shared: Shared) -> None:
        """Give a tree that is about to boot the run's past, and the hosts and processes to adopt."""
        shared.past = self.past
        shared.write_ahead = WriteAhead(shared.journal)
        shared.provide(Succession, self.succession)

    def started(self) -> None:
        """The tree has started. End what it has not adopted, and tell the guardian."""
        self.mark_in_charge()
        self.succession.settle()
        self.say(Word.STARTED)

    def say(self, word: Word) -> None:
        with suppress(OSError):  # The guardian is frozen, or `keep_in_touch` is about to replace it.
            self._guardian.send(word.value)

    async def keep_in_touch(self, stop: Callable[[], None]) -> None:
        """Beat, pass a request to stop on, and replace a guardian that dies."""
        while True:
            self.say(Word.BEAT)
            with trio.move_on_after(BEAT_SECONDS / 2):
                while await self._hear():
                    stop()
                await trio.sleep(BEAT_SECONDS / 4)  # A guardian that cannot start must not keep us busy.
                self.term.die_if_over()
                self._replace_guardian()

    async def _hear(self) -> bool:
        """Wait for a request to stop. Returns False if the guardian has gone."""
        await trio.lowlevel.wait_readable(self._guardian)
        with suppress(ConnectionError):
            return bool(self._guardian.recv(1 << 16))
        return False

    def _replace_guardian(self) -> None:
        """Start a guardian for this controller. If that fails, the new socket is closed, and we try again."""
        if self._new_guardian:
            self._new_guardian.poll()  # It has died too, and is our child to reap.
        self._guardian.close()
        self._guardian, theirs = socket.socketpair()
        self._guardian.setblocking(False)
        arguments = str(self.folder), self._entry, self.term.number, os.getpid(), theirs.fileno()
        with theirs, suppress(OSError):
            self._new_guardian = subprocess.Popen(
                python_argv("otptorch.controller.guardian:replace_guardian", *arguments),
                pass_fds=[theirs.fileno()],
            )

    def note_stop(self) -> None:
        """Write down that the run is stopping, so that a successor goes on with the stop."""
        with suppress(OSError):
            self.term.ledger.write(StopWanted())

    def leave_if_requeued(self, signum: int) -> None:
        """Exit without stopping anything, if a scheduler is taking only the controller's own job away."""
        is_job = any(name in os.environ for name in _IN_A_SCHEDULER)
        if signum == signal.SIGTERM and is_job and self.succession.can_move:
            self.say(Word.LEAVING)
            os._exit(128 + signum)

    def end(self, status: int) -> None:
        """Record the exit status. A successor that could not even start leaves the run to the next one."""
        self.term.die_if_over()
        if self._is_in_charge or not self.term.earlier_controllers:
            end_run(self.term.ledger, RunEnd(status))

    def mark_in_charge(self) -> None:
        """From here on, whatever makes this controller exit has ended the run."""
        self._is_in_charge = True
