"""Hearing from the tree that an actor has ended. A host that goes silent closes none of its connections."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import trio

from otptorch.actors.caller.route import HOLD_SECONDS, Contact, Ended, Subscribe, TreeClosed
from otptorch.actors.transport.channel import CallChannel
from otptorch.tree.exceptions import unwrapped

# When an actor ends on a live host, its last answers may arrive after the news. We wait so long for them.
LINGER_SECONDS = 30.0

# It is called once, with the seconds for which an answer of the ended actor may still come.
Listener = Callable[[float], None]


class _Watcher:
    """One Trio run's connection to one directory. If that breaks, it is made again only while in use."""

    def __init__(self, directory: Contact) -> None:
        self._directory = directory
        # The listeners by actor. The directory knows of all these names, but for those in `_untold`.
        self._names: dict[str, list[Listener]] = {}
        self._untold: list[str] = []
        self._has_untold = trio.Event()
        trio.lowlevel.spawn_system_task(self._run)

    @contextmanager
    def watching(self, name: str, listener: Listener) -> Iterator[None]:
        """Have `listener` called if the actor `name` ends during the block."""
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
        """Stays subscribed while anyone listens. If the tree closes, all its actors count as ended."""
        with suppress(TreeClosed):
            while any(self._names.values()):
                with suppress(OSError), closing(await self._directory.dial()) as channel:
                    await self._subscribe(channel)
                await trio.sleep(HOLD_SECONDS)
        del _watchers.get()[self._directory]
        self._notify(dict.fromkeys(self._names, LINGER_SECONDS))

    async def _subscribe(self, channel: CallChannel) -> None:
        """Name actors to the directory and pass its news on, until the connection breaks."""

        async def tell() -> None:
            while True:
                names = self._untold
                self._untold = []
                self._has_untold = trio.Event()
                await channel.say(Subscribe(names))
                await self._has_untold.wait()

        # The directory knows nothing of a new connection, so we name every actor again.
        self._untold = list(self._names)
        with unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tell)
                while True:
                    self._notify(await channel.hear(Ended))

    def _notify(self, ended: Ended) -> None:
        for name, seconds in ended.items():
            for listener in self._names.pop(name, ()):
                listener(seconds)


_watchers = trio.lowlevel.RunVar[dict[Contact, _Watcher]]("watchers")


@contextmanager
def while_it_lives(directory: Contact, name: str, ended: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Cancels the block once the actor `name` has ended, and no answer can still be on its way.

    `ended` is called sooner, as soon as the directory has reported the end.
    """
    try:
        known = _watchers.get()
    except LookupError:
        known = {}
        _watchers.set(known)
    if directory not in known:
        known[directory] = _Watcher(directory)
    watcher = known[directory]

    def listener(seconds: float) -> None:
        scope.deadline = trio.current_time() + seconds
        ended()

    with trio.CancelScope() as scope, watcher.watching(name, listener):
        yield
