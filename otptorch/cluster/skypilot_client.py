"""The controller's side of skypilot_bridge.py: one such process serves all of a tree's clusters."""

import itertools
import json
import os
import subprocess
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.tree.node import Shared

_PROGRAM = Path(__file__).with_name("skypilot_bridge.py")
_EXIT_SECONDS = 10.0
_REQUESTS_LIMIT = 4096
_REPLIES_LIMIT = 64

# A kind, as in the bridge's docstring or "died", and its message.
Reply = tuple[str, str]


class Bridge:
    """One process of skypilot_bridge.py, run by the interpreter `python`."""

    def __init__(self, python: str) -> None:
        self.is_open = True
        self._python = python
        self._numbers = itertools.count()
        self._requests, self._unsent = trio.open_memory_channel[bytes](_REQUESTS_LIMIT)
        self._reply_channels: dict[int, trio.MemorySendChannel[Reply]] = {}
        # The last line from the process that was no reply. It explains a bridge that dies as it starts.
        self._last_output = "no reason given"
        self._serve_scope = trio.CancelScope(shield=True)

    async def serve(self) -> None:
        """Run the process until `close`. It ignores cancellation, since an ending tree removes clusters."""
        try:
            with self._serve_scope:
                await self._run()
        except OSError as error:
            self._last_output = str(error)
        finally:
            self.is_open = False
            for channel in self._reply_channels.values():
                channel.close()

    def close(self) -> None:
        """Take no more requests, and give the process a bounded time to finish those that it has."""
        self.is_open = False
        self._requests.close()
        self._serve_scope.deadline = trio.current_time() + _EXIT_SECONDS

    async def _run(self) -> None:
        process = await trio.lowlevel.open_process(
            # Without -I, our kubernetes.py in the same folder would hide the package that SkyPilot imports.
            [self._python, "-I", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        try:
            async with process.stdin, process.stdout, trio.open_nursery() as nursery:
                nursery.start_soon(self._write, process.stdin)
                await self._read(process.stdout)
                nursery.cancel_scope.cancel()
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()

    async def _write(self, stream: trio.abc.SendStream) -> None:
        with suppress(trio.BrokenResourceError):
            async for request in self._unsent:
                await stream.send_all(request)
        await stream.aclose()

    async def _read(self, stream: trio.abc.ReceiveStream) -> None:
        """Hand each reply to the request whose number it has."""
        rest = b""
        async for data in stream:
            *lines, rest = (rest + data).split(b"\n")
            for line in filter(None, lines):
                try:
                    number, kind, message = json.loads(line)
                except (ValueError, TypeError):  # What Python said before the bridge could start.
                    self._last_output = line.decode(errors="replace")
                    continue
                channel = self._reply_channels.get(number)
                if channel:
                    with suppress(trio.BrokenResourceError):
                        await channel.send((kind, message))

    @contextmanager
    def asking(self, verb: str, **arguments: object) -> Iterator[Callable[[], Awaitable[Reply]]]:
        """Send a request. Gives a function that waits for the next reply."""

        async def next_reply() -> Reply:
            async for reply in replies:
                return reply
            return "died", f"cannot use SkyPilot through {self._python}: {self._last_output}"

        number = next(self._numbers)
        try:
            self._requests.send_nowait(json.dumps([number, verb, arguments]).encode() + b"\n")
        except trio.WouldBlock:
            raise AllocationError(f"{_REQUESTS_LIMIT} requests are waiting for SkyPilot already") from None
        self._reply_channels[number], replies = trio.open_memory_channel[Reply](_REPLIES_LIMIT)
        try:
            with replies:
                yield next_reply
        finally:
            del self._reply_channels[number]

    async def remove(self, pattern: str) -> int:
        """Removes the clusters, and the launches, whose names match this pattern. Returns how many."""
        with self.asking("remove", pattern=pattern) as next_reply:
            kind, message = await next_reply()
        if kind != "removed":
            raise AllocationError(message)
        return int(message)


class Bridges:
    """A service of the tree. It keeps a bridge for each of SkyPilot's interpreters that is in use."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._latest: dict[str, Bridge] = {}
        self._users = Counter[Bridge]()

    @contextmanager
    def using(self, python: str) -> Iterator[Bridge]:
        """The bridge for that interpreter. It is started for its first user, and closed after its last."""
        bridge = self._latest.get(python)
        if bridge is None or not bridge.is_open:
            bridge = Bridge(python)
            self._latest[python] = bridge
            self._shared.spawn(bridge.serve)
        self._users[bridge] += 1
        try:
            yield bridge
        finally:
            self._users[bridge] -= 1
            if not self._users[bridge]:
                del self._users[bridge]
                bridge.close()
