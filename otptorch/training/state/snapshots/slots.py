"""One rank's two slots on its own host, and their copies on a second one.

Whatever waits for an agent or the network runs on a thread of its own, and the main thread takes the result
when it next looks. All methods are for the main thread.
"""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from otptorch.runtime.keeper.client import KeeperClient, MappedBlock, NoRoom, connected
from otptorch.runtime.keeper.requests import seconds_to_move
from otptorch.runtime.link import current_link
from otptorch.runtime.wire import KeeperAddress
from otptorch.training.protocol.snapshots import FindKeepers, RankKeepers, SlotLabel, block_name
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings

T = TypeVar("T")

# This often, a rank asks again where its second host is, and whether its own can still spare the memory.
_REVIEW_SECONDS = 30.0
# The longest that a step is held up for room, or for a small share to reach the second host.
_PATIENCE_SECONDS = 1.0
# A longer wait than this is announced to the controller, or it could be taken for a hang.
_BRIEF_SECONDS = 0.02


def _in_background(work: Callable[[], T]) -> futures.Future[T]:
    """Run `work` on a new thread, which unlike an executor's does not keep the process from exiting."""
    future = futures.Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="otptorch-snapshot", daemon=True).start()
    return future


def _wait(future: futures.Future[T], seconds: float) -> None:
    """Wait for at most `seconds`. The usual brief wait costs the controller no message."""
    if futures.wait([future], min(seconds, _BRIEF_SECONDS)).not_done and seconds > _BRIEF_SECONDS:
        with vitals.slow(None):
            futures.wait([future], seconds)


class _Room(NamedTuple):
    """The two slots as the agent has granted them for one quorum, mapped into this process."""

    quorum: int
    blocks: list[MappedBlock]
    granted_at: float

    def suits(self, quorum: int, size: int) -> bool:
        return self.quorum == quorum and all(len(block.memory) >= size for block in self.blocks)


class _SecondHost:
    """The connection to the second host's agent, made at first need. One thread at a time uses this."""

    def __init__(self, key: bytes, names: list[str]) -> None:
        self._key = key
        self._names = names
        self._client: KeeperClient | None = None

    def send(self, address: KeeperAddress, label: SlotLabel, memory: memoryview) -> float:
        """Copy a share there, and return the processor's seconds that it took. Raises OSError."""
        began = time.thread_time()
        if self._client and self._client.address != address:
            self.leave(frees=True)
        self._client = self._client or KeeperClient(address, self._key)
        try:
            self._client.put(label.snapshot.block(label.rank), memory[: label.size], label.snapshot.quorum)
        except OSError as error:
            self.leave(frees=isinstance(error, NoRoom))
            raise
        return time.thread_time() - began

    def leave(self, *, frees: bool) -> None:
        """Close the connection. With `frees`, first have that agent free our slots."""
        client = self._client
        self._client = None
        if client and frees:
            with suppress(OSError):
                client.free(self._names)
        if client:
            client.close()


class Slots:
    """Owns a rank's slots, the request for them that may be open, and the copy that may be on its way."""

    def __init__(self, settings: RankSettings, rank: int) -> None:
        # Whether the last share that was written has reached a second host.
        self.has_second = False
        self._key = settings.secret
        self._names = [block_name(settings.replica, rank, slot) for slot in range(2)]
        self._link = current_link()
        self._keepers = RankKeepers(None, None)
        self._has_heard = threading.Event()
        self._room: _Room | None = None
        # The request for room that is open, if any.
        self._asking: futures.Future[_Room] | None = None
        # What the slots were last wanted for.
        self._quorum = 0
        self._size = 0
        self._second = _SecondHost(self._key, self._names)
        # The copy to the second host that is on its way, if any: where it goes, and when it is overdue.
        self._sending: futures.Future[float] | None = None
        self._sending_to: KeeperAddress | None = None
        self._sending_due = 0.0
        # The second host that failed last, and when to try it again.
        self._failed_host: KeeperAddress | None = None
        self._retry_at = 0.0
        self._link.on(RankKeepers, self._hear)

    def _hear(self, keepers: RankKeepers) -> None:
        self._keepers = keepers
        self._has_heard.set()

    def memory(self, slot: int, quorum: int, size: int, *, waits: bool) -> memoryview | None:
        """A slot of at least `size` bytes, or None while it is being made. Raises OSError, such as NoRoom.

        With `waits`, the step is held up for a moment for a slot that is not there yet.
        """
        if quorum != self._quorum:
            self._asking = None
        self._quorum = quorum
        self._size = size
        self._take_room()
        room = self._room
        is_fit = room is not None and room.suits(quorum, size)
        is_recent = room is not None and time.monotonic() < room.granted_at + _REVIEW_SECONDS
        if not (self._asking or (is_fit and is_recent)):
            self._link.send(FindKeepers(size))
            self._asking = _in_background(partial(self._ask_for_room, quorum, size, room))
            if waits and not is_fit:
                _wait(self._asking, _PATIENCE_SECONDS)
                self._take_room()
        if self._room is None or not self._room.suits(quorum, size):
            return None
        return self._room.blocks[slot].memory

    def _take_room(self) -> None:
        """If the open request has been answered, take its slots or raise its error."""
        if self._asking and self._asking.done():
            asked = self._asking
            self._asking = None
            self._room = asked.result()

    def _ask_for_room(self, quorum: int, size: int, before: _Room | None) -> _Room:
        """On a thread: have our agent grant the slots. Those from `before` are kept if they still serve."""
        if not self._has_heard.wait(_REVIEW_SECONDS):
            raise TimeoutError("the controller has not said where to keep them")
        if self._keepers.own is None:
            self._has_heard.clear()
            raise OSError("the agent cannot open a listener for them")
        earlier = before.blocks if before else []
        if not earlier or size > len(earlier[0].memory):
            size += size // 64 + (64 << 10)  # The pickles grow a little from step to step.
        with connected(self._keepers.own, self._key) as keeper:
            return _Room(quorum, keeper.map(self._names, size, quorum, earlier), time.monotonic())

    def send(self, label: SlotLabel, memory: memoryview) -> None:
        """Begin to copy a share to the second host, if there is one that works."""
        address = self._keepers.second
        has_just_failed = address == self._failed_host and time.monotonic() < self._retry_at
        self.has_second = False
        if address is None or self._sending or has_just_failed:
            return
        self._sending = _in_background(partial(self._second.send, address, label, memory))
        self._sending_to = address
        self._sending_due = time.monotonic() + _PATIENCE_SECONDS + seconds_to_move(label.size)

    def end_sending(self, *, waits: bool) -> float:
        """If the copy has ended, note how, and return the processor's seconds that it took. Otherwise return
        0.
        """
        if self._sending and waits:
            _wait(self._sending, self._sending_due - time.monotonic())
        if not (self._sending and self._sending.done()):
            return 0.0
        sent = self._sending
        self._sending = None
        self.has_second = sent.exception() is None
        if self.has_second:
            return sent.result()
        self._failed_host = self._sending_to
        self._retry_at = time.monotonic() + _REVIEW_SECONDS
        self._link.send(FindKeepers(self._size))  # There may be another.
        return 0.0

    @property
    def is_sending(self) -> bool:
        """Whether a copy is on its way. An overdue one does not count, or it would stop our own snapshots
        too.
        """
        return self._sending is not None and time.monotonic() < self._sending_due

    def let_go(self, *, frees: bool) -> None:
        """Stop using the slots, and close the connections in the background.

        With `frees`, the agents are told to free the slots. Otherwise the controller has told them.
        """
        pending: list[futures.Future[Any]] = [each for each in (self._asking, self._sending) if each]
        second = self._second
        own = self._keepers.own

        def leave() -> None:
            futures.wait(pending)  # Each has a deadline of its own.
            second.leave(frees=frees)
            if own and frees:
                with connected(own, self._key) as keeper:
                    keeper.free(self._names)

        self._room = self._asking = self._sending = None
        self._second = _SecondHost(self._key, self._names)
        self.has_second = False
        _in_background(leave)
