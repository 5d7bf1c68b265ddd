"""TorchFT's Lighthouse as a supervised child, with the tree vouching for each live replica beside it.

The Lighthouse cannot be told that a replica is dead: it waits for that one's heartbeats to stop. So the
replicas send none that count. The Lighthouse's own process sends them, for exactly the replicas that the
roster names, and a death is then known within one short heartbeat.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from functools import partial

import trio

from otptorch.journal.causes import Hung
from otptorch.net.sockets import bracketed
from otptorch.runtime.child import ignore_stop_signals
from otptorch.runtime.group import Group
from otptorch.runtime.link import Ready, current_link
from otptorch.runtime.member import Member
from otptorch.runtime.process import ProcessChild
from otptorch.runtime.program import Program, pack
from otptorch.runtime.tunnels import Tunnels
from otptorch.training.compat.torchft_import import load_extension
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context
from otptorch.tree.timeouts import move_on_after_awake

# The tree removes a replica that hangs, so the Lighthouse need never go ahead without one.
_JOIN_TIMEOUT_MS = 365 * 86400 * 1000
# How often the Lighthouse looks whether a quorum can form.
_TICK_MS = 10
# The Lighthouse says this often that it still answers. One that has been silent for long is replaced.
_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 15.0


@dataclass(frozen=True)
class _LiveReplicas:
    """To the Lighthouse's process: from now on, send heartbeats for these replicas and no others."""

    ids: Sequence[str]


@dataclass(frozen=True)
class _Answering:
    """From the Lighthouse's process: the server has taken a round of heartbeats, so it is not stuck."""


def _serve(own: str | None, port: int, key: bytes, heartbeat: float) -> None:
    """The Lighthouse's process: serve behind a gate, and send the heartbeats for ever.

    `own` is the address at which hosts reach this machine, if not loopback. `heartbeat` is in seconds.
    """
    # Replicas that drain still need quorums, so a scheduler's signal must not end this process.
    ignore_stop_signals()
    link = current_link()
    torchft = load_extension()
    tunnels = Tunnels(own or link.identity.address, key)
    with tunnels.behind_gate(port) as place:
        inner = bracketed(place.host)
        server = torchft.LighthouseServer(
            bind=f"{inner}:{place.port}",
            min_replicas=1,
            join_timeout_ms=_JOIN_TIMEOUT_MS,
            quorum_tick_ms=_TICK_MS,
            heartbeat_timeout_ms=round(heartbeat * 1000),
        )
    # The server's own address() has the host name, which may not resolve. Only its port is of use.
    port = int(server.address().rpartition(":")[2])
    client = torchft.LighthouseClient(f"http://{inner}:{port}", timedelta(seconds=60))
    alive: Sequence[str] = ()

    def hear(message: _LiveReplicas) -> None:
        nonlocal alive
        alive = message.ids

    link.on(_LiveReplicas, hear)
    link.send(Ready(f"http://{bracketed(tunnels.host)}:{port}"))
    told_at = time.monotonic()
    while True:
        with suppress(TimeoutError):
            for id in alive:
                client.heartbeat(id)
            if time.monotonic() - told_at > _BEAT_SECONDS:
                link.send(_Answering())
                told_at = time.monotonic()
        time.sleep(heartbeat / 3)


class LighthouseContact:
    """What the job knows of its Lighthouse, across that process's restarts."""

    def __init__(self, replicas: int, on_death: Callable[[], None]) -> None:
        # Survivors wait this long after a death. A round of vouching has to fit well within it.
        self.heartbeat = max(0.06, 0.002 * replicas)
        self.on_death = on_death
        self.address = ""
        self.on_address: Callable[[str], None] = lambda address: None
        # The Lighthouse's process, or None while it is being replaced.
        self.member: Member | None = None
        # This is set when the first Lighthouse has an address, and stays set through restarts.
        self.is_up = trio.Event()
        # None until the roster has spoken. An adopted Lighthouse goes on with what it was last told.
        self._vouch: _LiveReplicas | None = None

    def vouch(self, ids: Sequence[str]) -> None:
        """Have the Lighthouse take exactly these replicas to be alive, and its replacements too."""
        self._vouch = _LiveReplicas(ids)
        if self.member:
            self.member.tell(self._vouch)

    def connect(self, member: Member, address: str) -> None:
        """A Lighthouse has started, or has been adopted."""
        self.member = member
        self.address = address
        self.on_address(address)
        if self._vouch:
            member.tell(self._vouch)
        self.is_up.set()


class _LighthouseGroup(Group):
    """One attempt of the Lighthouse's process. It keeps the job's `LighthouseContact` up to date."""

    def __init__(self, context: Context, contact: LighthouseContact, address: str | None, key: bytes) -> None:
        # A replacement takes the same port, because on loopback Managers connect straight to it.
        port = int(contact.address.rpartition(":")[2] or 0)
        function = partial(_serve, address, port, key, contact.heartbeat)
        super().__init__(context, Program(pack("lighthouse", function), env={"RUST_LOG": "warn"}, echo=False))
        self._contact = contact
        self._has_answered = trio.Event()
        for member in self.inherited:
            assert member.ready
            contact.connect(member, member.ready.value)

    def heard(self, member: Member, message: object) -> None:
        if isinstance(message, Ready):
            self._contact.connect(member, message.value)
        self._has_answered.set()

    async def watch(self) -> None:
        """Fail a Lighthouse that has fallen silent, since no new quorum can form without it."""
        while True:
            self._has_answered = trio.Event()
            with move_on_after_awake(_SILENCE_SECONDS) as timer:
                await self._has_answered.wait()
            if timer.cancelled_caught and self._contact.member:
                self.fail(self._contact.member, Hung(_SILENCE_SECONDS, "The Lighthouse no longer answers."))

    def ending(self) -> None:
        self._contact.member = None
        self._contact.on_death()


@dataclass(frozen=True, eq=False)
class Lighthouse(ProcessChild):
    """The child spec of a job's Lighthouse. It holds nothing worth saving, so it gets no time to stop."""

    contact: LighthouseContact
    # Where the replicas' hosts reach this machine, if not on loopback.
    address: str | None
    # What they must prove at its gate.
    key: bytes = field(repr=False)
    _: KW_ONLY
    shutdown: float = 0.0

    async def run(self, context: Context) -> Exit:
        group = _LighthouseGroup(context, self.contact, self.address, self.key)
        with unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(group.watch)
                outcome = await group.run()
                nursery.cancel_scope.cancel()
        return outcome
