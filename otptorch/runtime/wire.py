"""What the controller and an agent say to each other. It is msgpack: an agent never unpickles."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
import trio

from otptorch.journal.causes import Cause
from otptorch.runtime.frames import HEADER, FrameError, Unframer

PROTOCOL = 1
# In ticks: a ping that takes longer than this has met a cut.
_LATE = 1.5


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Ping(_Message):
    """Renews the lease."""


class Welcome(_Message):
    lease: float | None


class Warm(_Message):
    """Have a fork server ready with these imports. The answer is Warmed."""

    id: int
    preload: tuple[str, ...]
    env: dict[str, str]
    sys_path: list[str]


class Launch(msgspec.Struct):
    """One process, as a fork server is asked for it."""

    name: str
    cwd: str
    env: dict[str, str]
    # A program to exec. Without one, the process stays Python and takes its orders from its link.
    argv: list[str] | None
    cold: bool


class Spawn(_Message):
    """The answer is Spawned, unless it fails at once; Ended always follows."""

    id: int
    parent: str
    launch: Launch


class Signal(_Message):
    id: int
    signum: int
    whole_group: bool = False


class Inspect(_Message):
    """The answer is Inspected. Taking the stack of a frozen process lets it run again."""

    id: int
    process: int
    stack: bool


class Data(_Message):
    """Opaque bytes to or from a process's link."""

    id: int
    payload: bytes


class Die(_Message):
    """A fault injection: the agent sends itself SIGKILL."""


class Compare(_Message):
    """Which of these folders differ here, given their files' digests? The answer is Done."""

    id: int
    roots: dict[str, dict[str, bytes]]


class File(msgspec.Struct, array_like=True):
    path: str
    data: bytes
    is_executable: bool


class Supply(_Message):
    """Keep a copy of these. The answer is Done, with the place."""

    id: int
    files: list[File]
    folders: list[str]


class Mark(_Message):
    """The answer is Done, with the mark that each of these folders has here."""

    id: int
    folders: list[str]


class Hello(_Message):
    protocol: int
    host: str
    pid: int
    has_gpu: bool
    address: str
    # Set for each process, so that collectives use the network of `address`.
    env: dict[str, str]
    sys_path: list[str]


class Done(_Message):
    id: int
    paths: list[str] = []
    error: str = ""


class Warmed(_Message):
    id: int
    address: str = ""
    # Why children of this server have to start cold.
    spoiled: str = ""
    error: Cause | None = None


class Spawned(_Message):
    id: int
    pid: int


class Wrote(_Message):
    id: int
    fd: int
    data: bytes
    lines_dropped: int


class Ended(_Message):
    """The process and all its descendants are gone. No cause means exit code 0."""

    id: int
    cause: Cause | None


class Inspected(_Message):
    id: int
    frozen: bool = False
    stack: str = ""


class Preempt(_Message):
    """The agent has been told that its host is about to be taken away."""


ToAgent = Ping | Welcome | Warm | Spawn | Signal | Inspect | Die | Data | Compare | Supply | Mark
ToController = Ping | Hello | Warmed | Spawned | Wrote | Ended | Inspected | Preempt | Data | Done

In = TypeVar("In", bound=_Message)
Out = TypeVar("Out", bound=_Message)


class Outbox:
    """Frames waiting for a stream. Putting never blocks; a peer that falls too far behind is cut off."""

    LIMIT = 1 << 30

    def __init__(self) -> None:
        self.backlog = 0
        self._frames: list[bytes] = []
        self._wakeup = trio.lowlevel.ParkingLot()
        self._overflow = trio.CancelScope()

    def put(self, payload: bytes) -> None:
        if self.backlog > self.LIMIT:
            self._overflow.cancel()
            return
        self._frames += (HEADER.pack(len(payload)), payload)
        self.backlog += HEADER.size + len(payload)
        self._wakeup.unpark()

    async def pump(self, stream: trio.abc.SendStream) -> None:
        """Send until the stream breaks or the limit is passed."""
        with self._overflow:
            while True:
                if not self._frames:
                    await self._wakeup.park()
                data, self._frames = b"".join(self._frames), []
                try:
                    await stream.send_all(data)
                except (trio.BrokenResourceError, trio.ClosedResourceError):
                    return
                self.backlog -= len(data)


class Connection(Generic[In, Out]):
    """Typed messages over a stream, with a lease on the other side."""

    def __init__(self, stream: trio.abc.Stream, decode: Callable[[bytes], In]) -> None:
        self.outbox = Outbox()
        self.lease: float | None = None
        self._stream = stream
        self._decode = decode
        # Counted in ticks, so that our own stall is not held against the other side.
        self.silence = 0.0
        self._excused = 0.0
        self._heard_at = trio.current_time()
        self._shaky_until = 0.0

    @property
    def tick(self) -> float:
        return min(self.lease / 8, 1.0) if self.lease else 1.0

    @property
    def quiet_for(self) -> float:
        return trio.current_time() - self._heard_at

    @property
    def is_shaky(self) -> bool:
        """Whether the network is cut, or was so lately that other connections may still be backing off."""
        return bool(self.lease) and (
            self.quiet_for > _LATE * self.tick or trio.current_time() < self._shaky_until
        )

    def renew(self) -> None:
        """The other side has shown by another way that it is there. This stream gets three leases at most."""
        self._excused = min(self.silence, 2 * (self.lease or 0))

    def _heard(self) -> None:
        now = trio.current_time()
        if (gap := now - self._heard_at) > _LATE * self.tick:
            self._shaky_until = max(self._shaky_until, now + gap)
        self._heard_at, self.silence, self._excused = now, 0.0, 0.0

    def send(self, message: Out | Ping) -> None:
        self.outbox.put(msgspec.msgpack.encode(message))

    async def serve(self, handle: Callable[[In], None]) -> str:
        """Pass on what arrives until the connection ends, and say why it did."""
        try:
            return await self._serve(handle)
        finally:
            await trio.aclose_forcefully(self._stream)  # A polite close would wait for a silent peer.

    async def _serve(self, handle: Callable[[In], None]) -> str:
        why = "closed the connection"
        async with trio.open_nursery() as nursery:

            async def send() -> None:
                await self.outbox.pump(self._stream)
                nursery.cancel_scope.deadline = trio.current_time() + 1  # Its last words may be unread.

            async def hold_lease() -> None:
                nonlocal why
                # Two ticks more: a cut may begin just before a ping, and end just after one.
                while self.lease is None or self.silence - self._excused < self.lease + 2 * self.tick:
                    await trio.sleep(tick := self.tick)
                    self.silence += tick
                    if self.lease:
                        self.send(Ping())
                why = f"was silent for {self.lease:g} s"
                nursery.cancel_scope.cancel()

            nursery.start_soon(send)
            nursery.start_soon(hold_lease)
            unframer = Unframer()
            try:
                async for data in self._stream:
                    self._heard()
                    for payload in unframer.feed(data):
                        handle(self._decode(payload))
            except trio.BrokenResourceError:
                pass
            except (FrameError, msgspec.DecodeError) as error:
                why = f"sent something that is not otptorch's protocol ({error})"
            nursery.cancel_scope.cancel()
        return why
