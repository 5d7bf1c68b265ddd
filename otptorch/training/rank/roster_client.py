"""A Replica's conversation with the roster, which its rank 0 holds on behalf of all its ranks."""

import os
import queue
import signal
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any, get_args

from torchft._torchft import LighthouseClient

from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings

# One request to the Lighthouse is short, since the roster asks again for as long as it needs an answer.
_LIGHTHOUSE_TIMEOUT = timedelta(seconds=1)
_RETRY_SECONDS = 0.02


def report_warnings() -> None:
    """Turn a scheduler's SIGTERM or SIGUSR1 into a message, which makes the controller drain this replica."""
    link = current_link()
    pid = os.getpid()

    def warned(signum: int, frame: object) -> None:
        if os.getpid() != pid:  # This is a fork of the user's, such as a pool's worker being terminated.
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)
        link.send(messages.Warned())

    for signum in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, warned)


class RosterClient:
    """Sends to the roster for the replica, and gives every rank the roster's answers in the same order.

    `on_dissolve` is called in every rank, on the link's thread, with the number of a quorum that has ended.
    """

    def __init__(self, settings: RankSettings, ranks: Ranks, on_dissolve: Callable[[int], None]) -> None:
        # Its name at the Lighthouse, which no other attempt has had.
        self.id = f"replica_{settings.replica}:{uuid.uuid4()}"
        self._link = current_link()
        self._ranks = ranks
        self._seconds = settings.timeouts.for_quorum
        self._on_dissolve = on_dissolve
        # This stays short: it is emptied at every step, and the roster sends a notice only for a change.
        self._unread: queue.SimpleQueue[object] = queue.SimpleQueue()
        # Unlike a daemon thread, its thread is joined at exit. One left inside TorchFT aborts the process.
        self._proposer = ThreadPoolExecutor(1, "otptorch-lighthouse")
        self._lighthouse: Any = None
        for kind in (*get_args(messages.Reply), *get_args(messages.Notice)):
            self._link.on(kind, self._hear)
        self._link.on(messages.Propose, self._propose_soon)

    def send(self, message: object) -> None:
        """All ranks call this alike, and rank 0 sends."""
        if self._ranks.is_leader:
            self._link.send(message)

    def receive(self, *, wait: bool) -> object:
        """The next reply or notice, the same on every rank. Without `wait`, None if there is none."""
        if not wait:
            return self._ranks.from_leader(self._next(0))
        with vitals.waiting():
            message = self._ranks.from_leader(self._next(self._seconds))
        if message is None:
            raise TimeoutError(
                f"No quorum formed within {self._seconds:g} s. "
                "If replicas take that long, raise Timeouts.quorum."
            )
        return message

    def _next(self, seconds: float) -> object:
        """Rank 0's next message, if one comes within `seconds`. Other ranks get None at once."""
        if self._ranks.is_leader:
            with suppress(queue.Empty):
                return self._unread.get(timeout=seconds)
        return None

    def _hear(self, message: object) -> None:
        if isinstance(message, messages.Dissolve):
            self._on_dissolve(message.quorum)
        if self._ranks.is_leader:
            self._unread.put(message)

    def _propose_soon(self, _: messages.Propose) -> None:
        with suppress(RuntimeError):  # The interpreter is shutting down.
            self._proposer.submit(self._propose)

    def _propose(self) -> None:
        """Ask the Lighthouse for a quorum, and send the roster a digest of its members, or an empty one."""
        digest = b""
        try:
            if self._lighthouse is None:
                self._lighthouse = LighthouseClient(os.environ["TORCHFT_LIGHTHOUSE"], _LIGHTHOUSE_TIMEOUT)
            proposal = self._lighthouse.quorum(self.id, _LIGHTHOUSE_TIMEOUT)
            digest = messages.digest_of(member.replica_id for member in proposal.participants)
        except (RuntimeError, TimeoutError):  # Someone has yet to ask, or the Lighthouse is being replaced.
            self._lighthouse = None
            time.sleep(_RETRY_SECONDS)
        finally:
            self._link.send(messages.Proposed(digest))
