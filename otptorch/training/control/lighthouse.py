"""TorchFT's Lighthouse as a supervised child, with the tree vouching for each live replica beside it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import partial

import trio

from otptorch.net.sockets import bracketed, check_reachable
from otptorch.runtime.child import ignore_stop_signals
from otptorch.runtime.group import Group
from otptorch.runtime.link import Ready, current_link
from otptorch.runtime.member import Member
from otptorch.runtime.process import ProcessChild
from otptorch.runtime.program import Program, pack
from otptorch.training.compat.torchft_import import load_extension
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context

# The tree removes a replica that hangs, so the Lighthouse need never go ahead without one.
_JOIN_TIMEOUT_MS = 365 * 86400 * 1000
_TICK_MS = 10


@dataclass(frozen=True)
class _Vouch:
    ids: Sequence[str]


def _serve(own: str | None, port: int, heartbeat: float) -> None:
    ignore_stop_signals()
    link, torchft = current_link(), load_extension()
    host = bracketed(own := own or link.identity.address)
    check_reachable(own)  # The Lighthouse's own errors name no address.
    server = torchft.LighthouseServer(
        f"{host}:{port}", 1, _JOIN_TIMEOUT_MS, _TICK_MS, round(heartbeat * 1000)
    )
    # Its own address() has the host name, which may not resolve.
    address = f"http://{host}:{server.address().rpartition(':')[2]}"
    client = torchft.LighthouseClient(address, timedelta(seconds=60))
    alive: list[str] = []
    link.on(_Vouch, lambda message: alive.__setitem__(slice(None), message.ids))
    link.send(Ready(address))
    while True:
        for id in list(alive):
            with suppress(TimeoutError):
                client.heartbeat(id)
        time.sleep(heartbeat / 3)


class Beacon:
    """What the job knows of its Lighthouse, across that process's restarts."""

    def __init__(self, replicas: int, on_death: Callable[[], None]) -> None:
        # Survivors wait this long after a death. A round of vouching has to fit well within it.
        self.heartbeat = max(0.06, 0.002 * replicas)
        self.on_death = on_death
        self.address = ""
        self.member: Member | None = None
        self.lit = trio.Event()
        self._vouch = _Vouch(())

    def vouch(self, ids: Sequence[str]) -> None:
        self._vouch = _Vouch(ids)
        if self.member:
            self.member.tell(self._vouch)

    def light(self, member: Member, address: str) -> None:
        self.member, self.address = member, address
        member.tell(self._vouch)
        self.lit.set()


class _LighthouseGroup(Group):
    def __init__(self, context: Context, beacon: Beacon, address: str | None) -> None:
        # A replacement takes the same port, because Managers cannot be given a new one.
        function = partial(_serve, address, int(beacon.address.rpartition(":")[2] or 0), beacon.heartbeat)
        super().__init__(context, Program(pack("lighthouse", function), env={"RUST_LOG": "warn"}, echo=False))
        self._beacon = beacon

    def heard(self, member: Member, message: object) -> None:
        if isinstance(message, Ready):
            self._beacon.light(member, message.value)

    def ending(self) -> None:
        self._beacon.member = None
        self._beacon.on_death()


@dataclass(frozen=True, eq=False)
class Lighthouse(ProcessChild):
    beacon: Beacon
    # Where the replicas' hosts reach this machine, if not on loopback.
    address: str | None
    _: KW_ONLY
    shutdown: float = 0.0

    async def run(self, context: Context) -> Exit:
        return await _LighthouseGroup(context, self.beacon, self.address).run()
