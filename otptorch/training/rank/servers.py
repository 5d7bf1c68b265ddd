"""How a rank reaches the job's servers: its replica's store, the Lighthouse, and those of its peers."""

import os
from dataclasses import dataclass

from otptorch.runtime.link import Link
from otptorch.runtime.tunnels import Tunnel, Tunnels
from otptorch.training.settings import RankSettings

_LIGHTHOUSE = "TORCHFT_LIGHTHOUSE"


@dataclass(frozen=True)
class LighthouseMoved:
    """To a rank: this is where the Lighthouse is now. If it was there already, nothing changes."""

    address: str


class JobServers:
    """Where this rank's servers are. A process has one of these, `job_servers`.

    Call `find` before any of the user's code runs, since that may change the environment variables.
    """

    # The replica's store, as "host:port". Peers can rely on a gate there, unlike at a script's own store.
    store: str

    def find(self, link: Link, settings: RankSettings) -> None:
        """From now on TORCHFT_LIGHTHOUSE names a tunnel, which follows the Lighthouse wherever it goes."""
        self._host = link.identity.address
        self._key = settings.secret
        self.store = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        if settings.replicas:
            lighthouse = Tunnel(os.environ[_LIGHTHOUSE], self._key)
            os.environ[_LIGHTHOUSE] = lighthouse.address
            link.on(LighthouseMoved, lambda moved: lighthouse.redirect(moved.address))

    def new_tunnels(self) -> Tunnels:
        """A new set of gates and tunnels, for one owner of servers or clients, such as a Manager."""
        return Tunnels(self._host, self._key)


job_servers = JobServers()
