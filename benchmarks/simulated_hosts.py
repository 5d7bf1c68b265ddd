"""Simulated hosts: each is a real TLS connection that speaks for an agent and its ranks, which do not exist.

They send what real ones send: a ping every second, each rank's pulse as often as it is told, and a commit
for each replica and step. They do not call the Lighthouse, and take no time to start or to compute.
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
from otptorch.journal.events import StepCommitted
from otptorch.net.frames import HEADER, Unframer
from otptorch.runtime import link, wire
from otptorch.runtime.credentials import Credentials, Greeting, software
from otptorch.training.protocol import messages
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
    quorum: int = 0
    pulse: float = 1.0

    def say(self, message):
        self.host.send(wire.Data(self.id, pickle.dumps(message)))


@dataclass(eq=False)
class Host:
    world: "World"
    sock: ssl.SSLSocket
    unframer: Unframer = field(default_factory=Unframer)
    ranks: dict = field(default_factory=dict)

    def send(self, message):
        payload = msgspec.msgpack.encode(message)
        self.sock.sendall(HEADER.pack(len(payload)) + payload)

    def end(self, id, cause):
        if rank := self.ranks.pop(id, None):
            self.world.admitted.discard(rank)
            self.send(wire.Ended(id, cause))

    def hear(self, message):
        match message:
            case wire.CompareFiles(id):
                self.send(wire.FilesDone(id))
            case wire.Warm(id):
                self.send(wire.Warmed(id, "simulated"))
            case wire.Inspect(id):
                self.send(wire.Inspected(id))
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
        self.admitted = set()
        self.hosts = []
        # When a rank last heard each kind of message, and how many have.
        self.heard_at, self.heard = {}, {}
        self._requests = requests
        self._unread = b""
        self._selector = selectors.EpollSelector()
        self._selector.register(requests, selectors.EVENT_READ)
        self._beats = deque()
        self._context = None
        self._quorums = 0
        self._salt = secrets.token_hex(18)  # TorchFT's names end in a UUID.

    def hear(self, rank, order):
        kind = type(order)
        self.heard_at[kind], self.heard[kind] = time.monotonic(), self.heard.get(kind, 0) + 1
        match order:
            case link.Run():
                rank.say(link.Ready(None if "RANK" in rank.env else 1))
            case RankSettings(replica):
                rank.pulse = order.timeouts.pulse
                rank.name = f"{replica}-{rank.env['TORCHELASTIC_RESTART_COUNT']}:{self._salt}"
                rank.say(messages.Joining(rank.name, 1))
            case messages.Admitted():
                self.admitted.add(rank)
            case messages.Verdict(quorum):
                assert quorum, "the roster refused a quorum of all who are alive"
                rank.quorum = quorum

    def propose(self):
        """As every rank does when the Lighthouse has answered."""
        self._quorums += 1
        names = sorted({rank.name for rank in self.admitted})
        payload = pickle.dumps(messages.Ratify(self._quorums, messages.digest_of(names), self._quorums - 1))
        for rank in self.admitted:
            rank.host.send(wire.Data(rank.id, payload))

    def run_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"stuck, with {len(self.admitted)} ranks admitted"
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
        host.send(wire.Ping())
        for rank in host.ranks.values():
            if rank.quorum:
                rank.progress += 1
                if (rank.progress + host.sock.fileno()) % rank.pulse < 1:
                    rank.say(messages.Pulse(rank.progress, {"0": 40 * rank.progress}, stepped=True))
                if rank.env["RANK"] == "0":
                    rank.say(StepCommitted(rank.progress, rank.progress, 1 / rank.progress))
