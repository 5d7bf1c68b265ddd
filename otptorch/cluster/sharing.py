"""Proving that a folder is one and the same on all hosts, by a mark that the first of them leaves in it."""

from contextlib import suppress

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host

_WITNESS_SECONDS = 5.0
_WITNESSES_ASKED = 4


class SharedFolders:
    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._hosts: list[Host] = []

    async def check(self, host: Host) -> None:
        """Against a host that is alive now, because the user may have replaced a folder during the run."""
        if not self._folders:
            return
        await self._marks(host)
        earlier = [each for each in self._hosts if not each.lost]
        self._hosts = [*earlier, host]
        for witness in earlier[:_WITNESSES_ASKED]:
            theirs = None
            with suppress(CannotStart, AllocationError), trio.move_on_after(_WITNESS_SECONDS):
                theirs = await self._marks(witness)
            if theirs is None:
                continue
            # Read anew: the first time, another host may have been half-way through writing it.
            for folder, one, other in zip(self._folders, await self._marks(host), theirs, strict=True):
                if one != other:
                    raise AllocationError(
                        f"{folder} is not the same folder on {host.name} and {witness.name}. "
                        "Use one on a file system that all hosts mount"
                    )
            return

    async def _marks(self, host: Host) -> list[str]:
        if (done := await host.ask(wire.MarkFolders(0, self._folders), wire.FilesDone)).error:
            raise AllocationError(f"{host.name} cannot write to {', '.join(self._folders)}: {done.error}")
        return done.paths
