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

# So often a rank asks again where its second host is, and whether its own can still spare the memory.
_REVIEW_SECONDS = 30.0
# The longest that a step is held up for room, or for a small share to reach the second host.
_PATIENCE_SECONDS = 1.0
# A longer wait than this must not be taken for a hang.
_BRIEF_SECONDS = 0.02


def _in_background(work: Callable[[], T]) -> futures.Future[T]:
    """Unlike an executor's, this thread does not keep the process from exiting."""
    future = futures.Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="otptorch-snapshot", daemon=True).start()
    return future


def _wait(future: futures.Future[T], seconds: float) -> None:
    if futures.wait([future], min(seconds, _BRIEF_SECONDS)).not_done and seconds > _BRIEF_SECONDS:
        with vitals.slow(None):
            futures.wait([future], seconds)


class _Room(NamedTuple):
    quorum: int
    blocks: list[MappedBlock]
    granted_at: float

    def suits(self, quorum: int, size: int) -> bool:
        return self.quorum == quorum and all(len(block.memory) >= size for block in self.blocks)


class _SecondHost:
    """The connection to it. One thread at a time uses this."""

    def __init__(self, key: bytes, names: list[str]) -> None:
        self._key = key
        self._names = names
        self._client: KeeperClient | None = None

    def send(self, address: KeeperAddress, label: SlotLabel, memory: memoryview) -> float:
        """Returns the processor's seconds that it took."""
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
        client, self._client = self._client, None
        if client and frees:
            with suppress(OSError):
                client.free(self._names)
        if client:
            client.close()


class Slots:
    def __init__(self, settings: RankSettings, rank: int) -> None:
        # Whether the last share that was written has reached a second host.
        self.has_second = False
        self._key = settings.secret
        self._names = [block_name(settings.replica, rank, slot) for slot in range(2)]
        self._link = current_link()
        self._keepers = RankKeepers(None, None)
        self._has_heard = threading.Event()
        self._room: _Room | None = None
        self._asking: futures.Future[_Room] | None = None
        # What the slots were last wanted for.
        self._quorum = 0
        self._size = 0
        self._second = _SecondHost(self._key, self._names)
        self._sending: futures.Future[float] | None = None
        self._sending_to: KeeperAddress | None = None
        self._sending_due = 0.0
        # The second host that failed last, and when to try it again.
        self._failed: tuple[KeeperAddress | None, float] = None, 0.0
        self._link.on(RankKeepers, self._hear)

    def _hear(self, keepers: RankKeepers) -> None:
        self._keepers = keepers
        self._has_heard.set()

    def memory(self, slot: int, quorum: int, size: int, *, waits: bool) -> memoryview | None:
        """A slot of at least `size` bytes, or None while it is being made. Raises OSError, such as NoRoom."""
        if quorum != self._quorum:
            self._asking = None
        self._quorum, self._size = quorum, size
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
        if self._asking and self._asking.done():
            asked, self._asking = self._asking, None
            self._room = asked.result()

    def _ask_for_room(self, quorum: int, size: int, before: _Room | None) -> _Room:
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
        failed, retry_at = self._failed
        self.has_second = False
        if address is None or self._sending or (address == failed and time.monotonic() < retry_at):
            return
        self._sending = _in_background(partial(self._second.send, address, label, memory))
        self._sending_to = address
        self._sending_due = time.monotonic() + _PATIENCE_SECONDS + seconds_to_move(label.size)

    def end_sending(self, *, waits: bool) -> float:
        """If the copy has ended, returns the processor's seconds that it took."""
        if self._sending and waits:
            _wait(self._sending, self._sending_due - time.monotonic())
        if not (self._sending and self._sending.done()):
            return 0.0
        sent, self._sending = self._sending, None
        self.has_second = sent.exception() is None
        if self.has_second:
            return sent.result()
        self._failed = self._sending_to, time.monotonic() + _REVIEW_SECONDS
        self._link.send(FindKeepers(self._size))  # There may be another.
        return 0.0

    @property
    def is_sending(self) -> bool:
        """A second host that has stopped answering does not hold back the snapshots on our own."""
        return self._sending is not None and time.monotonic() < self._sending_due

    def let_go(self, *, frees: bool) -> None:
        """With `frees`, the agents are told to free the slots. Otherwise the controller has told them."""
        pending: list[futures.Future[Any]] = [each for each in (self._asking, self._sending) if each]
        second, own = self._second, self._keepers.own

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
