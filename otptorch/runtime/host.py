"""A host, as the controller sees it: the connection to its agent."""

import itertools
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar, cast

import msgspec
import psutil
import trio

from otptorch.journal.causes import Cause, LostHost
from otptorch.runtime import wire
from otptorch.runtime.child import python_argv
from otptorch.runtime.reaper import KILL_SECONDS
from otptorch.tree.exceptions import unwrapped

Answer = TypeVar("Answer", wire.Warmed, wire.Inspected)
ProcessNews = wire.Spawned | wire.Wrote | wire.Data | wire.Ended

_HELLO_SECONDS = 120.0


class Unavailable(Exception):
    """A process cannot be started, for a reason that is already a cause."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Host:
    def __init__(self, stream: trio.abc.Stream, *, address: str, lease: float | None) -> None:
        self.name = ""
        self.agent_pid = 0
        self.has_gpu = False
        self.address = address
        # Set for every process here, after the fork: which GPUs and which network interface to use.
        self.env: dict[str, str] = {}
        # Whose fork servers to use. Agents on one machine can share them, and with them their memory.
        self.warm: Callable[[Sequence[str], Mapping[str, str]], Awaitable[wire.Warmed]] = self._warm
        self.lost: LostHost | None = None
        self.preempted = trio.Event()
        self.greeted = trio.Event()
        self.gone = trio.Event()
        self._lease = lease
        self._connection = wire.Connection[wire.ToController, wire.ToAgent](
            stream, msgspec.msgpack.Decoder(wire.ToController).decode
        )
        self._ids = itertools.count(1)
        self._listeners: dict[int, Callable[[ProcessNews], None]] = {}
        self._questions: dict[int, trio.MemorySendChannel[wire.Warmed | wire.Inspected]] = {}

    async def serve(self) -> None:
        why = "was released"
        try:
            why = await self._connection.serve(self._handle)
        finally:
            self.lost = LostHost(f"the agent on {self.name or 'a new host'} {why}")
            self.greeted.set()
            self.gone.set()
            for question in self._questions.values():
                question.close()
            for id in list(self._listeners):
                self._handle(wire.Ended(id, self.lost))

    def _handle(self, message: wire.ToController) -> None:
        match message:
            case wire.Hello():
                if message.protocol != wire.PROTOCOL:
                    raise msgspec.DecodeError(f"version {message.protocol}; install the same otptorch there")
                self.name, self.agent_pid = message.host, message.pid
                self.has_gpu = message.has_gpu
                self._connection.lease = self._lease
                self.send(wire.Welcome(self._lease))
                self.greeted.set()
            case wire.Preempt():
                self.preempted.set()
            case wire.Warmed(id) | wire.Inspected(id) if id in self._questions:
                self._questions.pop(id).send_nowait(message)
            case wire.Ended(id) if id in self._listeners:
                self._listeners.pop(id)(message)
            case wire.Spawned(id) | wire.Wrote(id) | wire.Data(id) if id in self._listeners:
                self._listeners[id](message)

    def send(self, message: wire.ToAgent) -> None:
        if not self.lost:
            self._connection.send(message)

    def spawn(self, parent: str, launch: wire.Launch, listener: Callable[[ProcessNews], None]) -> int:
        if self.lost:
            raise Unavailable(self.lost)
        self._listeners[id := next(self._ids)] = listener
        self.send(wire.Spawn(id, parent, launch))
        return id

    async def inspect(self, process: int, *, stack: bool) -> wire.Inspected:
        with trio.move_on_after(1), suppress(Unavailable):
            return await self._ask(wire.Inspect(next(self._ids), process, stack), wire.Inspected)
        return wire.Inspected(0)

    async def _warm(self, preload: Sequence[str], env: Mapping[str, str]) -> wire.Warmed:
        warmed = await self._ask(
            wire.Warm(next(self._ids), tuple(preload), dict(env), sys_path()), wire.Warmed
        )
        if warmed.error:
            raise Unavailable(warmed.error)
        return warmed

    async def _ask(self, question: wire.Warm | wire.Inspect, kind: type[Answer]) -> Answer:
        self._questions[question.id], answers = trio.open_memory_channel[wire.Warmed | wire.Inspected](1)
        try:
            if not self.lost:
                self.send(question)
                async for answer in answers:
                    return cast(Answer, answer)
            raise Unavailable(cast(LostHost, self.lost))
        finally:
            self._questions.pop(question.id, None)


def sys_path() -> list[str]:
    return [str(entry) for entry in sys.path]


def loopback() -> str:
    """An address, never a name: the host's own name may not resolve."""
    addresses = {entry.address for entry in psutil.net_if_addrs().get("lo", [])}
    return "::1" if "::1" in addresses and "127.0.0.1" not in addresses else "127.0.0.1"


@asynccontextmanager
async def open_local_host(*, lease: float | None) -> AsyncIterator[Host]:
    """Start an agent on this machine. It listens nowhere: its connection is a socket pair."""
    ours, theirs = trio.socket.socketpair()
    host = Host(trio.SocketStream(ours), address=loopback(), lease=lease)
    host.env = {name: os.environ.get(name, "lo") for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    with ours, theirs:
        agent = await trio.lowlevel.open_process(
            python_argv("otptorch.runtime.agent:main", theirs.fileno()),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the controller, which stops things in order.
        )
        theirs.close()
        try:
            with unwrapped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(host.serve)
                    with trio.move_on_after(_HELLO_SECONDS):
                        await host.greeted.wait()
                    if host.lost or not host.name:
                        raise Unavailable(host.lost or LostHost("its agent did not start"))
                    yield host
                    nursery.cancel_scope.cancel()
        finally:
            ours.close()
            with trio.CancelScope(shield=True):
                agent.send_signal(signal.SIGCONT)  # It may be lost because it is frozen.
                with trio.move_on_after(KILL_SECONDS + 1):
                    await agent.wait()
                agent.kill()
                with trio.move_on_after(1):
                    await agent.wait()
