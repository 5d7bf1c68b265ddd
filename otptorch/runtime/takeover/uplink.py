"""An agent's side of its connection to whichever controller it has, and what it remembers for the next.

In a detached run, the agent keeps each message and piece of output until a controller has acknowledged it,
a second or two after the run folder has it (see acknowledgements.py). A new controller is given all that
is kept, and the last one may have journalled the first of it. So each message gets a *receipt*, by which the
new controller tells the events that the journal has from those that it lacks. See `Member.inherit`.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from otptorch.net.streams import Stream
from otptorch.runtime import wire
from otptorch.runtime.connection import LeasedConnection, Outbox
from otptorch.runtime.takeover.transcript import Transcript, topic_in

# Beyond this, the oldest news that no controller has acknowledged is dropped. Transcripts lose nothing.
_UNHEARD_BYTES = 32 << 20
# What a kept message costs beside its payload, so that the number of tiny ones is bounded too.
_BYTES_FOR_EACH = 128
# An ended process is remembered until another takes its path, or until so many more have ended.
_ENDED_KEPT = 256


@dataclass
class _ProcessMemory:
    """What the agent remembers of one process."""

    survivor: wire.Survivor
    transcript: Transcript[bytes] = field(default_factory=Transcript)
    # The name in its receipts. A pid would not do, since another process of a long run may get the same.
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    messages_sent: int = 0

    def note(self, payload: bytes) -> None:
        self.transcript.add(topic_in(payload), payload, len(payload))

    def sent(self, data: wire.Data) -> None:
        """Note a message of the process's, and give it its receipt."""
        self.messages_sent += 1
        data.receipt = self.name, self.messages_sent
        self.survivor.has_link_closed |= not data.payload
        self.note(data.payload)


class _AgentMemory:
    """The agent's processes as a new controller will find them, and the news that it may have missed."""

    def __init__(self) -> None:
        # A scheduler warns only once, so each new controller is told again.
        self.preemption: wire.Preempt | None = None
        self._processes: dict[int, _ProcessMemory] = {}
        # The ids of those that have ended, by path, the oldest first.
        self._ended: dict[str, int] = {}
        self._unheard: deque[wire.Wrote | wire.Data] = deque()
        self._unheard_bytes = 0
        # How many of this connection's Wrote and Data have left `_unheard`, as Acknowledge counts them.
        self._dropped = 0

    def told(self, order: wire.ToAgent) -> None:
        """Note an order from the controller."""
        match order:
            case wire.Spawn(id, label=label) if label:
                self._forget_ended(label.path)
                self._processes[id] = _ProcessMemory(wire.Survivor(id, label))
            case wire.Relabel(id, label) if id in self._processes:
                self._forget_ended(label.path)
                self._processes[id].survivor.label = label
            case wire.StopReason(id) if id in self._processes:
                survivor = self._processes[id].survivor
                if survivor.end is None and survivor.stop_reason is None:
                    survivor.stop_reason = order
            case wire.Tell(ids, payload):
                for id in self._processes.keys() & ids:
                    self._processes[id].note(payload)
            case wire.Acknowledge(count):
                while self._unheard and self._dropped < count:
                    self._drop_oldest()

    def sent(self, news: wire.ToController) -> None:
        """Note something that the agent is about to send."""
        match news:
            case wire.Wrote() | wire.Data():
                self._unheard.append(news)
                self._unheard_bytes += _size(news)
                while self._unheard_bytes > _UNHEARD_BYTES:
                    self._drop_oldest()
                if isinstance(news, wire.Data) and news.id in self._processes:
                    self._processes[news.id].sent(news)
            case wire.Spawned(id, pid) if id in self._processes:
                self._processes[id].survivor.pid = pid
            case wire.Ended(id) if id in self._processes:
                survivor = self._processes[id].survivor
                survivor.end = news
                survivor.ended_at = time.time()
                self._forget_ended(survivor.label.path)
                self._ended[survivor.label.path] = id
                if len(self._ended) > _ENDED_KEPT:
                    self._forget_ended(next(iter(self._ended)))
            case wire.Preempt():
                self.preemption = news

    def _forget_ended(self, path: str) -> None:
        if path in self._ended:
            del self._processes[self._ended.pop(path)]

    def _drop_oldest(self) -> None:
        self._unheard_bytes -= _size(self._unheard.popleft())
        self._dropped += 1

    def hand_over(self) -> list[wire.Survivor]:
        """What to tell a new controller.

        The news in it is kept, since that controller may die too before it has written any. It counts as the
        first news of the new connection.
        """
        survivors = {
            id: msgspec.structs.replace(each.survivor, transcript=each.transcript.messages(), unheard=[])
            for id, each in self._processes.items()
        }
        self._unheard = deque(news for news in self._unheard if news.id in survivors)
        for news in self._unheard:
            survivors[news.id].unheard.append(news)
        self._unheard_bytes = sum(map(_size, self._unheard))
        self._dropped = 0
        return list(survivors.values())


def _size(news: wire.Wrote | wire.Data) -> int:
    return _BYTES_FOR_EACH + len(news.data if isinstance(news, wire.Wrote) else news.payload)


def _connection(stream: Stream) -> LeasedConnection[wire.ToAgent, wire.ToController]:
    return LeasedConnection(stream, msgspec.msgpack.Decoder(wire.ToAgent).decode)


class Uplink:
    """All that an agent says goes through this. `disown` makes the agent's processes save and end."""

    def __init__(self, stream: Stream, disown: Callable[[], None]) -> None:
        self.connection = _connection(stream)
        self.disown = disown
        # Where to renew the lease, if that is no longer with the controller that the agent first dialled.
        self.redirect: wire.RenewElsewhere | None = None
        self._memory: _AgentMemory | None = None

    @property
    def outbox(self) -> Outbox:
        return self.connection.outbox

    @property
    def outlives_controller(self) -> bool:
        return self._memory is not None

    @property
    def awaits_successor(self) -> bool:
        """Whether the connection has ended, and the agent is waiting for another controller."""
        return self.outlives_controller and self.outbox.is_closed

    def remember(self) -> None:
        """From now on, keep what a new controller would need."""
        self._memory = self._memory or _AgentMemory()

    def heard(self, order: wire.ToAgent) -> None:
        if self._memory:
            self._memory.told(order)

    def send(self, news: wire.ToController) -> None:
        if self._memory:
            self._memory.sent(news)
        self.connection.send(news)

    def switch(self, stream: Stream, hello: wire.Hello) -> None:
        """Greet a new controller, and tell it of all that there is to adopt."""
        assert self._memory is not None
        self.connection = _connection(stream)
        self.connection.send(msgspec.structs.replace(hello, survivors=self._memory.hand_over()))
        if self._memory.preemption:
            self.connection.send(self._memory.preemption)
