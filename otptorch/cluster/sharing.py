"""Proving that a folder is one and the same on all hosts, by a mark that the first of them leaves in it."""

from contextlib import suppress

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host

# A new host is compared with the first of this many earlier ones that answers in this time.
_PEER_SECONDS = 5.0
_PEERS_ASKED = 4


class SharedFolders:
    """The folders that all hosts of an allocator must share, and the hosts that have been checked."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._hosts: list[Host] = []

    def trust(self, host: Host) -> None:
        """An earlier controller has checked this host, so new ones are compared with it."""
        self._hosts.append(host)

    async def check(self, host: Host) -> None:
        """Raise AllocationError unless this host sees the same folders as one that was checked before.

        That host is asked again and its old answer is not used, since the user may have replaced a folder.
        """
        if not self._folders:
            return
        await self._marks(host)
        earlier = [each for each in self._hosts if not each.lost]
        self._hosts = [*earlier, host]
        for peer in earlier[:_PEERS_ASKED]:
            theirs = None
            with suppress(CannotStart, AllocationError), trio.move_on_after(_PEER_SECONDS):
                theirs = await self._marks(peer)
            if theirs is None:
                continue
            # Read this host's marks again: the first time, another may have been half-way through one.
            for folder, one, other in zip(self._folders, await self._marks(host), theirs, strict=True):
                if one != other:
                    raise AllocationError(
                        f"{folder} is not the same folder on {host.name} and {peer.name}. "
                        "Use one on a file system that all hosts mount"
                    )
            return

    async def _marks(self, host: Host) -> list[str]:
        """The mark in each folder, as this host reads it. It writes one where there is none."""
        done = await host.ask(wire.MarkFolders(0, self._folders), wire.FilesDone)
        if done.error:
            raise AllocationError(f"{host.name} cannot write to {', '.join(self._folders)}: {done.error}")
        return done.paths
