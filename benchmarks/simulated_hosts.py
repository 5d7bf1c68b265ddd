"""Simulated hosts: each is a real TLS connection that speaks for an agent and its ranks, which do not exist.

They send what real ones send: pings and pulses as often as they are told, and a commit a second for each
replica. Each replica's rank 0 talks to the roster as a Replica's does. They do not call the
Lighthouse, and take no time to start, to heal or to compute.
"""

import os
import pickle
import secrets
import selectors
import socket
import ssl
import time
from collections import deque
from dataclasses import dataclass, field

import msgspec
import trio

from otptorch.cluster import Cluster
from otptorch.journal.causes import Signalled
from otptorch.net.frames import HEADER, Unframer
from otptorch.runtime import link, wire
from otptorch.runtime.credentials import Credentials, Greeting, software
from otptorch.runtime.store import StoreListens
from otptorch.training.protocol import messages
from otptorch.training.protocol.progress import Version
from otptorch.training.settings import RankSettings

_DECODE = msgspec.msgpack.Decoder(wire.ToAgent).decode


@dataclass(frozen=True, kw_only=True)
class Simulated(Cluster):
    """Asks for each host by a line on the controller's standard output."""

    async def hold(self, order):
        for _ in range(self.hosts):  # A write this small is never split.
            await trio.to_thread.run_sync(os.write, 1, order.credentials + b"\n")
        await trio.sleep_forever()

    def scope(self):
        return {}

    @classmethod
    async def reap(cls, tag, scope):
        return 0


@dataclass(eq=False)
class Rank:
    host: "Host"
    id: int
    env: dict
    name: str = ""  # Its replica's, at the Lighthouse.
    progress: int = 0
    pulse: float = 1.0
    # For rank 0: what it holds, and the quorum that it trains in, or 0 while it waits for the roster.
    version: Version | None = None
    quorum: int = 0

    def say(self, message):
        self.host.send(wire.Data(self.id, pickle.dumps(message)))

    def ask(self):
        self.quorum = 0
        self.host.world.training.discard(self)
        self.say(messages.Ask(self.version))


@dataclass(eq=False)
class Host:
    world: "World"
    sock: ssl.SSLSocket
    unframer: Unframer = field(default_factory=Unframer)
    ranks: dict = field(default_factory=dict)
    # The seconds between its pings, and the seconds for which it has run.
    tick: float = 1.0
    age: int = 0

    def is_due(self, period):
        """Whether something that happens once a `period` happens in this second. Hosts take turns."""
        return (self.age + self.sock.fileno()) % int(max(period, 1)) == 0

    def send(self, message):
        payload = msgspec.msgpack.encode(message)
        self.sock.sendall(HEADER.pack(len(payload)) + payload)

    def end(self, id, cause):
        if rank := self.ranks.pop(id, None):
            self.world.training.discard(rank)
            self.world.leaders.discard(rank)
            self.send(wire.Ended(id, cause))

    def hear(self, message):
        match message:
            case wire.Welcome():
                self.tick = message.longest_tick
            case wire.CompareFiles(id):
                self.send(wire.FilesDone(id))
            case wire.Warm(id):
                self.send(wire.Warmed(id, "simulated"))
            case wire.Inspect(id):
                self.send(wire.Inspected(id))
            case wire.AskKeeper(id):
                self.send(wire.KeeperState(id))
            case wire.Spawn(id, _, launch):
                self.ranks[id] = Rank(self, id, launch.env)
                self.send(wire.Spawned(id, id))
            case wire.Signal(id):
                self.end(id, Signalled("SIGKILL"))
            case wire.Tell(ids, payload):
                order = pickle.loads(payload)
                for id in ids:
                    if id in self.ranks:
                        self.world.hear(self.ranks[id], order)


class World:
    def __init__(self, requests):
        # Each replica's rank 0, and those of them that are in a quorum.
        self.leaders, self.training = set(), set()
        # While it is set, new ranks do not finish their set-up.
        self.holds_back = False
        self._setting_up = []
        self.hosts = []
        # When a rank last heard each kind of message, and how many have.
        self.heard_at, self.heard = {}, {}
        self._requests = requests
        self._unread = b""
        self._selector = selectors.EpollSelector()
        self._selector.register(requests, selectors.EVENT_READ)
        self._beats = deque()
        self._context = None
        self._version = self._digest = None
        self._salt = secrets.token_hex(18)  # TorchFT's names end in a UUID.

    def hear(self, rank, order):
        kind = type(order)
        self.heard_at[kind], self.heard[kind] = time.monotonic(), self.heard.get(kind, 0) + 1
        match order:
            case link.Run():
                rank.say(link.Ready(None if "RANK" in rank.env else StoreListens(1, None)))
            case RankSettings(replica):
                rank.pulse = order.timeouts.pulse
                rank.name = f"{replica}-{rank.env['TORCHELASTIC_RESTART_COUNT']}:{self._salt}"
                self._setting_up += [rank] * (rank.env["RANK"] == "0")
                self.let_join()
            case messages.Found(version):
                rank.version = self._version = version
                rank.ask()
            case messages.Heal():
                rank.version = self._version
                rank.say(messages.HasBulk())
                rank.ask()
            case messages.Propose():
                self._digest = self._digest or messages.digest_of(each.name for each in self.leaders)
                rank.say(messages.Proposed(self._digest))
            case messages.Train(quorum):
                rank.quorum = quorum
                self.training.add(rank)
            case messages.Dissolve(quorum) | messages.Regroup(quorum) if 0 < rank.quorum <= quorum:
                rank.ask()

    def let_join(self):
        while self._setting_up and not self.holds_back:
            rank = self._setting_up.pop()
            self.leaders.add(rank)
            self._digest = None
            rank.say(messages.Join(rank.name))
            rank.ask()

    def run_until(self, condition, seconds=900):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"stuck, with {len(self.training)} replicas training"
            for key, _ in self._selector.select(0.001):
                self._read(key.data) if key.data else self._connect()
            for _ in range(8):  # Few at a time, so that what arrives is timed when it does.
                if self._beats and self._beats[0][0] <= time.monotonic():
                    self._beat(*self._beats.popleft())

    def _connect(self):
        data = self._requests.read1()
        assert data, "the controller has ended"
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            credentials = msgspec.json.decode(line, type=Credentials)
            if self._context is None:
                self._context = ssl.create_default_context(cadata=credentials.certificate)
                self._context.check_hostname, self._context.verify_flags = False, ssl.VERIFY_DEFAULT
            plain = socket.create_connection((credentials.address, credentials.port), timeout=60)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock, name = self._context.wrap_socket(plain), f"host{len(self.hosts)}"
            greeting = msgspec.json.encode(Greeting(credentials.token, software(), name))
            sock.sendall(HEADER.pack(len(greeting)) + greeting)
            sock.recv(4096)
            self.hosts.append(host := Host(self, sock))
            host.send(wire.Hello(wire.PROTOCOL, name, 1, False, credentials.address, {}, []))
            self._selector.register(sock, selectors.EVENT_READ, host)
            self._beats.append((time.monotonic() + 1, host))

    def spread_beats(self):
        """Real hosts' clocks do not tick together."""
        now = time.monotonic()
        self._beats = deque((now + place / len(self.hosts), host) for place, host in enumerate(self.hosts))

    def _read(self, host):
        data = host.sock.recv(1 << 16)
        assert data, "the controller hung up on a host"
        for payload in host.unframer.feed(data):
            host.hear(_DECODE(payload))

    def _beat(self, due, host):
        self._beats.append((due + 1, host))
        host.age += 1
        if host.is_due(host.tick):
            host.send(wire.Ping())
        for rank in (each for each in host.ranks.values() if each.name):
            rank.progress += 1
            if host.is_due(rank.pulse):
                rank.say(messages.Pulse(rank.progress, {"0": 40 * rank.progress}, stepped=True))
            if rank.quorum:  # The version stays, since the hosts' beats are no sync.
                rank.say(messages.Committed(rank.version, rank.progress, rank.progress, 1 / rank.progress))
