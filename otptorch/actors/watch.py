"""Hearing from the tree that an actor has ended. A host that goes silent closes none of its connections."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import trio

from otptorch.actors.channel import Channel
from otptorch.actors.route import HOLD_SECONDS, Contact, Ended, TreeClosed, Watch
from otptorch.tree.exceptions import unwrapped

# For an actor that ended on a live host: its last answers may be behind the news of its end.
LINGER_SECONDS = 30.0

Listener = Callable[[float], None]


class _Watcher:
    """One Trio run's connection to one directory. If that breaks, it is made again only while in use."""

    def __init__(self, directory: Contact) -> None:
        self._directory = directory
        # Those that the directory has been told of or is about to be.
        self._names: dict[str, list[Listener]] = {}
        self._untold: list[str] = []
        self._has_untold = trio.Event()
        trio.lowlevel.spawn_system_task(self._run)

    @contextmanager
    def watching(self, name: str, listener: Listener) -> Iterator[None]:
        if name not in self._names:
            self._untold.append(name)
            self._has_untold.set()
        listeners = self._names.setdefault(name, [])
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)

    async def _run(self) -> None:
        with suppress(TreeClosed):
            while any(self._names.values()):
                with suppress(OSError), closing(await self._directory.dial()) as channel:
                    await self._converse(channel)
                await trio.sleep(HOLD_SECONDS)
        del _watchers.get()[self._directory]
        self._pass_on(dict.fromkeys(self._names, LINGER_SECONDS))

    async def _converse(self, channel: Channel) -> None:
        async def tell() -> None:
            while True:
                names, self._untold, self._has_untold = self._untold, [], trio.Event()
                await channel.say(Watch(names))
                await self._has_untold.wait()

        self._untold = list(self._names)
        with unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tell)
                while True:
                    self._pass_on(await channel.hear(Ended))

    def _pass_on(self, ended: Ended) -> None:
        for name, seconds in ended.items():
            for listener in self._names.pop(name, ()):
                listener(seconds)


_watchers = trio.lowlevel.RunVar[dict[Contact, _Watcher]]("watchers")


@contextmanager
def while_it_lives(directory: Contact, name: str, ended: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Calls `ended` when the actor has. The block is cancelled once nothing more can come from it."""
    try:
        known = _watchers.get()
    except LookupError:
        _watchers.set(known := {})
    watcher = known.get(directory) or known.setdefault(directory, _Watcher(directory))

    def listener(seconds: float) -> None:
        scope.deadline = trio.current_time() + seconds
        ended()

    with trio.CancelScope() as scope, watcher.watching(name, listener):
        yield
