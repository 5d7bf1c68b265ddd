"""A replica's side of a meeting, in which the loops share values or work. See protocol/meetings.py."""

import pickle
import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from otptorch.runtime.link import current_link
from otptorch.training.loop.driver import Driver
from otptorch.training.loop.shared.calls import pack_result
from otptorch.training.protocol import messages
from otptorch.training.rank.vitals import vitals

# The most that one value or result may have. The controller keeps them, for replicas that come later.
_RESULT_BYTES = 16 << 20


class Attendee:
    """Takes this replica to meetings, and waits so many `seconds` at most for each answer.

    All ranks call the same methods in the same order. Rank 0 speaks, and all get what it hears.
    """

    def __init__(self, driver: Driver, seconds: float) -> None:
        self._driver = driver
        self._ranks = driver.ranks
        self._seconds = seconds
        self._is_attending = False
        # The roster sends one message for each of ours.
        self._unread: queue.SimpleQueue[messages.DoPart | messages.Adjourned] = queue.SimpleQueue()
        current_link().on(messages.DoPart, self._unread.put)
        current_link().on(messages.Adjourned, self._unread.put)

    def gather(self, kind: str, value: object) -> list[Any]:
        """Rank 0's value from each replica that makes this call too, in the order of the replicas."""
        return self._attend(kind, 0, lambda _: None, pack_result(f"{kind}()'s value", value, _RESULT_BYTES))

    def share(
        self, kind: str, parts: int, work: Callable[[int], object], *, in_microbatches: bool = False
    ) -> list[Any]:
        """What `work(part)` gave on rank 0 for each part. All ranks of one replica have run it.

        `in_microbatches` allows it there too, for a framework's loop that has the same turns everywhere.
        """
        return self._attend(kind, parts, work, b"", in_microbatches) if parts else []

    def _attend(
        self,
        kind: str,
        parts: int,
        work: Callable[[int], object],
        value: bytes,
        in_microbatches: bool = False,
    ) -> list[Any]:
        """Do the parts that the roster deals us, until it adjourns the meeting. Returns the results."""
        if self._is_attending or (self._driver.is_in_microbatches and not in_microbatches):
            raise RuntimeError(
                f"Every replica must come to replica.{kind}(). Call it outside the loop over "
                "replica.microbatches(), and outside the functions given to once() and evaluate()."
            )
        self._is_attending = True
        try:
            reply = self._ask(self._driver.attend(kind, parts, value))
            while isinstance(reply, messages.DoPart):
                reply = self._ask(messages.PartDone(self._do(kind, work, reply)))
        finally:
            self._is_attending = False
        return [pickle.loads(result) for result in reply.results]

    def _do(self, kind: str, work: Callable[[int], object], order: messages.DoPart) -> bytes:
        """Do one part on all ranks. If that raises, tell the roster, so that it goes to another replica."""
        if order.saves_first:
            self._driver.save_now()

        def packed_result() -> bytes:
            result = work(order.part)
            self._driver.state.reshard()
            return pack_result(f"{kind}()'s result", result if self._ranks.is_leader else None, _RESULT_BYTES)

        try:
            with vitals.slow(None):
                return self._ranks.together(packed_result)
        except BaseException:
            self._driver.roster.send(messages.PartDone(None))
            raise

    def _ask(self, message: object) -> messages.DoPart | messages.Adjourned:
        """Send the roster a message, and give its answer to all ranks."""
        self._driver.roster.send(message)
        reply = None
        with vitals.waiting():
            if self._ranks.is_leader:
                with suppress(queue.Empty):
                    reply = self._unread.get(timeout=self._seconds)
            reply = self._ranks.from_leader(reply)
        if reply is None:
            raise TimeoutError(
                f"The other replicas did not answer within {self._seconds:g} s. "
                "If they take that long, raise Timeouts.quorum."
            )
        return reply
