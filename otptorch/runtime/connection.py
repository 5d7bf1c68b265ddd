"""Messages between the controller and an agent, and the lease that each holds on the other.

Each side pings once a *tick*: an eighth of the lease, or `longest_tick` if that is less. Whatever arrives
renews the lease. Silence is counted in ticks and not by the clock, so a side that was itself paused does not
take its own pause for the other's death.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec
import trio

from otptorch.net.frames import HEADER, FrameError, Unframer
from otptorch.net.streams import Stream
from otptorch.runtime.wire import Message, Ping

# If nothing arrives for this many ticks, the network is taken to be cut.
_LATE = 1.5

In = TypeVar("In", bound=Message)
Out = TypeVar("Out", bound=Message)


class Outbox:
    """Frames waiting for a stream. Putting never blocks; a peer that falls too far behind is cut off."""

    # In bytes, as `backlog` is.
    LIMIT = 1 << 30

    def __init__(self) -> None:
        self.backlog = 0
        self._frames: list[bytes] = []
        self._stream: Stream | None = None
        self._wakeup = trio.lowlevel.ParkingLot()
        self._overflow = trio.CancelScope()
        self.is_closed = False

    def close(self) -> None:
        """Drop what is waiting, and all that is put from now on."""
        self.is_closed = True
        self._frames.clear()
        self.backlog = 0

    def put(self, payload: bytes) -> None:
        """Send a frame, at once if the stream can take it, and otherwise when `pump` gets to it."""
        if self.is_closed:
            return
        if self.backlog > self.LIMIT:
            self._overflow.cancel()
            return
        frame = HEADER.pack(len(payload)) + payload
        if self._stream and not self.backlog:
            with suppress(OSError):  # `pump` will meet the same error, and end.
                frame = frame[self._stream.send_now(frame) :]
        if frame:
            self._frames.append(frame)
            self.backlog += len(frame)
            self._wakeup.unpark()

    async def pump(self, stream: Stream) -> None:
        """Send until the stream breaks or the limit is passed."""
        self._stream = stream
        with self._overflow, suppress(OSError):
            while True:
                if not self._frames:
                    await self._wakeup.park()
                data = b"".join(self._frames)
                self._frames.clear()
                await stream.send(data)
                self.backlog -= len(data)


class LeasedConnection(Generic[In, Out]):
    """Typed messages over a stream, with a lease on the other side."""

    def __init__(self, stream: Stream, decode: Callable[[bytes], In]) -> None:
        self.outbox = Outbox()
        self.lease: float | None = None
        # Both sides must have the same. A cut of the network that is shorter than a tick goes unnoticed.
        self.longest_tick = 1.0
        self._enforces_lease = True
        self._this_tick = trio.CancelScope()
        self._stream = stream
        self._decode = decode
        # The seconds of all the ticks in which nothing arrived, and how many of those `renew` has excused.
        self.silence = 0.0
        self._excused = 0.0
        self._heard_at = trio.current_time()
        self._unstable_until = 0.0

    @property
    def tick(self) -> float:
        """The seconds between two pings."""
        if self.lease:
            return min(self.lease / 8, self.longest_tick)
        return 1.0

    @property
    def quiet_for(self) -> float:
        """Seconds since anything arrived, by the clock."""
        return trio.current_time() - self._heard_at

    @property
    def is_unstable(self) -> bool:
        """Whether the network is cut, or was so lately that other connections may still be backing off."""
        return bool(self.lease) and (
            self.quiet_for > _LATE * self.tick or trio.current_time() < self._unstable_until
        )

    def set_lease(self, seconds: float | None, *, enforce: bool = True) -> None:
        """Without `enforce`, this side pings for the other's sake, but never gives up on a silence."""
        self.lease = seconds
        self._enforces_lease = enforce
        self._this_tick.cancel()  # The tick that is under way may be longer than the whole new lease.

    def renew(self) -> None:
        """Excuse the silence so far, since the other side has shown over another connection that it lives.

        At most two leases are excused, so a stream that stays silent still ends after three.
        """
        self._excused = min(self.silence, 2 * (self.lease or 0))

    def _heard(self) -> None:
        """Something has arrived, which renews the lease.

        If that ends a cut, the network counts as unstable for as long again: TCP doubles its wait at each
        try, so the ranks' own connections may stay silent for that long.
        """
        now = trio.current_time()
        gap = now - self._heard_at
        if gap > _LATE * self.tick:
            # Time for which this process was itself paused says nothing about the network.
            cut = min(gap, self.silence + self.tick)
            self._unstable_until = max(self._unstable_until, now + cut)
        self._heard_at = now
        self.silence = 0.0
        self._excused = 0.0

    def send(self, message: Out | Ping) -> None:
        self.outbox.put(msgspec.msgpack.encode(message))

    def _decode_frame(self, payload: bytes) -> In:
        try:
            return self._decode(payload)
        except (RecursionError, UnicodeDecodeError) as error:  # msgspec lets these two through.
            raise FrameError(str(error)) from None

    def _has_expired(self) -> bool:
        if self.lease is None or not self._enforces_lease:
            return False
        # We allow two ticks more, because a cut may begin just before a ping, and end just after one.
        return self.silence - self._excused >= self.lease + 2 * self.tick

    async def serve(self, handle: Callable[[In], None], *, last_message: Out | None = None) -> str:
        """Pass on what arrives until the connection ends, and say why it did.

        `last_message` is sent as the stream is closed, if the stream can take it without waiting.
        """
        try:
            return await self._serve(handle)
        finally:
            if last_message:
                self.send(last_message)
            self.outbox.close()
            self._stream.close()

    async def _serve(self, handle: Callable[[In], None]) -> str:
        """Receive here, while one task sends and another pings. The first of them to end stops the others."""
        why = "closed the connection"
        async with trio.open_nursery() as nursery:

            async def send() -> None:
                await self.outbox.pump(self._stream)
                # We can send no more, but the other side's last messages may still be unread.
                nursery.cancel_scope.deadline = trio.current_time() + 1

            async def hold_lease() -> None:
                nonlocal why
                while not self._has_expired():
                    tick = self.tick
                    with trio.CancelScope() as self._this_tick:
                        await trio.sleep(tick)
                        self.silence += tick
                    if self.lease and not self.outbox.backlog:  # Whatever is waiting renews the lease too.
                        self.send(Ping())
                why = f"was silent for {self.lease:g} s"
                nursery.cancel_scope.cancel()

            nursery.start_soon(send)
            nursery.start_soon(hold_lease)
            unframer = Unframer()
            try:
                while data := await self._stream.receive():
                    self._heard()
                    for payload in unframer.feed(data):
                        handle(self._decode_frame(payload))
            except (FrameError, msgspec.DecodeError) as error:
                why = f"sent something that is not otptorch's protocol ({error})"
            nursery.cancel_scope.cancel()
        return why
