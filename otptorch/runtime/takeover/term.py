"""One controller's time in charge of a detached run, and the fence that keeps it out afterwards.

Terms are numbered, and a number is claimed by creating a file, so only one controller ever has it. A
controller whose term is over is kept from doing harm in three ways:

1. An agent takes orders over one connection, and gives that up only for a later term.
2. The controller looks at the ledger whenever it loses an agent, before it acts on that.
3. It looks there after any pause of its own, before another task runs. A controller is replaced only after a
   much longer silence, so one that wakes up reaches neither a scheduler nor the journal.
"""

import hmac
import os
import signal
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import msgspec
import trio

from otptorch.runtime.identity import presenting
from otptorch.runtime.takeover.ledger import Ledger

# The controller's loop turns at least once a second. After a gap of this length, it has been paused.
_PAUSE_SECONDS = 2.0


class RunRecord(msgspec.Struct, frozen=True):
    """What all controllers of one run have in common. It is in the ledger until the run has ended."""

    run_id: str
    first_term: int
    # The command that started the run, and its working folder.
    argv: list[bytes]
    cwd: bytes
    # By these two, agents know the run's controllers.
    certificate: str
    key: bytes
    # Every key that the run's processes share is derived from this one.
    secret: bytes
    # The seconds after which a silent controller is replaced, and after which agents without one end.
    controller_timeout: float
    orphan_timeout: float


@dataclass
class Term:
    """This controller's term. `ousts` says that the last controller may still exist, and hold its locks."""

    ledger: Ledger
    run: RunRecord
    number: int
    ousts: bool = False

    @property
    def earlier_controllers(self) -> int:
        return self.number - self.run.first_term

    @cached_property
    def tls(self) -> ssl.SSLContext:
        """The context with which this controller proves itself to the run's agents."""
        return presenting(self.run.certificate, self.run.key)

    def secret(self, purpose: str) -> bytes:
        """A key for this purpose, which every controller of the run derives alike."""
        return hmac.digest(self.run.secret, purpose.encode(), "sha256")

    def die_if_over(self) -> None:
        """Kill this controller if a later term has been claimed."""
        with suppress(OSError):  # Without the run folder, only the agents can tell.
            if self.ledger.newest_term() > self.number:
                die()


def die() -> None:
    """End this controller without unwinding, which would stop the tree and give back another's hosts."""
    os.kill(os.getpid(), signal.SIGKILL)


class Fence(trio.abc.Instrument):
    """Checks the term before any task that runs after a pause."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._ran_at = 0.0

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        # Unlike the monotonic clock, this one runs on while the machine is suspended.
        if time.clock_gettime(time.CLOCK_BOOTTIME) - self._ran_at > _PAUSE_SECONDS:
            self._term.die_if_over()
        self._ran_at = time.clock_gettime(time.CLOCK_BOOTTIME)
