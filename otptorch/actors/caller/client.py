"""The caller's side of a call: each Trio run has one client for each actor that it calls.

A client has a connection to one attempt of its actor. That connection is *open*, then *retired* once the
actor says goodbye or its host is lost, then *closed*. When it closes, each unanswered message is answered
with the actor's death, and the next call connects to the actor's replacement. No message is sent twice.
"""

import itertools
import math
import weakref
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import trio

from otptorch.actors.caller.route import HOLD_SECONDS, TREE_CLOSED, Find, Location, Route, TreeClosed, ask
from otptorch.actors.caller.watch import while_it_lives
from otptorch.actors.current import current_actor
from otptorch.actors.deadlock.messages import Blocker
from otptorch.actors.deadlock.waits import Awaited, waiting_for
from otptorch.actors.errors import ActorDied
from otptorch.actors.transport.address import Address
from otptorch.actors.transport.channel import CallChannel, Kind, dial
from otptorch.actors.transport.packing import EMPTY, PackedValue, Payload, unpack
from otptorch.net import segments
from otptorch.net.sockets import Unreachable

# `choose` waits this long for one actor to tell its load, and asks at most this many that are up.
_PROBE_SECONDS = 0.25
_PROBE_LIMIT = 16
# The load of an actor that does not answer a probe: it is frozen, or holds the GIL.
_SILENT = 1e9


class Answer(NamedTuple):
    """One actor's answer. `position` is that actor's place among those that the message went to."""

    position: int
    kind: int | None  # None if the actor died.
    payload: Payload


class Answers:
    """The answers to one message, from each actor that it went to, as they arrive."""

    def __init__(self) -> None:
        self.arrived: deque[Answer] = deque()
        # The connection and the id of each copy of the message.
        self.sent: list[tuple[_AttemptConnection, int]] = []
        self._wanted = 1
        self.has_failure = False
        self._waiter = trio.lowlevel.ParkingLot()

    def deliver(self, answer: Answer) -> None:
        """Add an answer, and wake the caller if it now has enough, or a failure to raise."""
        self.arrived.append(answer)
        self.has_failure |= answer.kind != Kind.VALUE
        if self.has_failure or len(self.arrived) >= self._wanted:
            self._waiter.unpark()

    async def wait(self, count: int) -> None:
        """Wait until `count` answers are there, or one that is not a value."""
        self._wanted = count
        if len(self.arrived) < count and not self.has_failure:
            with waiting_for(self._awaited, needs_all=count > 1):
                await self._waiter.park()
        else:
            await trio.lowlevel.cancel_shielded_checkpoint()

    def _awaited(self) -> list[Awaited]:
        """The actors that must get round to this message before `wait` returns."""
        unanswered = [(connection, id) for connection, id in self.sent if id in connection.pending]
        held: list[Awaited] = [connection for connection, id in unanswered if id not in connection.deferred]
        # A deferred answer can come however stuck its actor is, and one may be all that we wait for.
        if self._wanted == 1 and len(held) < len(unanswered):
            return []
        return held

    def collect(self) -> None:
        """Take what has come already. That spares a turn of the loop, and waking each client's reader."""
        for connection, _ in self.sent:
            connection.read()

    def withdraw(self) -> None:
        """Take the message back, if it went to a single actor.

        If it went to several, some may have begun, and need the others for a collective.
        """
        connection, id = self.sent[0]
        if len(self.sent) == 1 and id in connection.pending:
            connection.write(Kind.WITHDRAW, id, EMPTY)


class _AttemptConnection:
    """A connection to one attempt of an actor.

    Its tasks belong to the Trio run and not to a caller, so a cancelled call cannot leave half a frame.
    """

    def __init__(self, client: "ActorClient", channel: CallChannel, name: str) -> None:
        # The unanswered messages by id: who collects each answer, and this actor's position among them.
        self.pending: dict[int, tuple[Answers, int]] = {}
        # The ids of the pending messages whose endpoints have returned a future.
        self.deferred: set[int] = set()
        # Whether a probe has gone unanswered, and nothing has come from the actor since.
        self.silent = False
        self.blocker = client.blocker._replace(name=name)
        self._client = client
        self._channel = channel
        # This is false once the actor takes no new messages, though answers may still come.
        self._open = True
        self._closed = False
        self._flushing = False
        self._ids = itertools.count()
        # The ids of the probes that `catch_up` has sent, which hold no place in the client's window.
        self._placeless: set[int] = set()
        trio.lowlevel.spawn_system_task(self._read, name, name=f"client to {client.path}")

    @property
    def usable(self) -> bool:
        """Whether a message sent now can still reach the actor, as far as this host knows."""
        return self._open and not self._channel.hung_up

    def ask(self, kind: Kind, packed: PackedValue, answers: Answers, position: int) -> None:
        """Send a message. The caller holds a place in the client's window, which the answer frees."""
        id = next(self._ids)
        self.pending[id] = answers, position
        answers.sent.append((self, id))
        self.write(kind, id, packed)

    async def catch_up(self) -> None:
        """Waits for all that the actor has sent so far: the answer to a new probe comes behind that."""
        if not self._closed:
            answers = Answers()
            self.ask(Kind.PROBE, EMPTY, answers, 0)
            self._placeless.update(id for _, id in answers.sent)
            await answers.wait(1)

    def write(self, kind: Kind, id: int, packed: PackedValue) -> None:
        """Send a frame without waiting. What the socket cannot take now, a task sends later."""
        self._channel.send(kind, id, packed)
        if self._channel.backlog and not self._flushing:
            self._flushing = True
            trio.lowlevel.spawn_system_task(self._flush)

    async def _flush(self) -> None:
        with suppress(trio.ClosedResourceError):
            while self._channel.backlog:
                await trio.lowlevel.wait_writable(self._channel.socket)
                self._channel.flush()
        self._flushing = False

    async def _read(self, name: str) -> None:
        """Read answers until the actor hangs up, or the directory says that no more can come."""
        try:
            with (
                suppress(trio.ClosedResourceError),
                while_it_lives(self._client.directory, name, self._retire),
            ):
                while not self._closed:
                    await trio.lowlevel.wait_readable(self._channel.socket)
                    self.read()
        finally:
            self._close()

    def read(self) -> None:
        """Hand out the answers that have arrived, without waiting for any."""
        try:
            frames = self._channel.receive()
        except (OSError, MemoryError):
            self._close()
            return
        for kind, id, payload in frames:
            self.silent = False
            if kind == Kind.GOODBYE:
                self._retire()
            elif kind == Kind.DEFERRED:
                self.deferred.add(id)
            else:
                self._settle(id, kind, payload)

    def _retire(self) -> None:
        self._open = False

    def _close(self) -> None:
        """Close the socket, and answer each pending message with the actor's death."""
        if not self._closed:
            self._open = False
            self._closed = True
            trio.lowlevel.notify_closing(self._channel.socket)
            self._channel.close()
            segments.release_spares()
            for id in list(self.pending):
                self._settle(id, None, b"")

    def _settle(self, id: int, kind: int | None, payload: Payload) -> None:
        """Deliver a message's answer, and free its place in the window."""
        answers, position = self.pending.pop(id)
        self.deferred.discard(id)
        if id in self._placeless:
            self._placeless.remove(id)
        else:
            self._client.window.release()
        answers.deliver(Answer(position, kind, payload))


class ActorClient:
    """Finds one actor through the directory, and connects to it again after each restart."""

    def __init__(self, route: Route, rank: int) -> None:
        self.path = f"{route.path}/{rank}"
        self.directory = route.directory
        # Limits unanswered messages, cancelled ones too. So an actor can always read all that is sent to it.
        self.window = trio.Semaphore(route.mailbox)
        self.connection: _AttemptConnection | None = None
        self.route = route
        self.rank = rank
        self.blocker = Blocker(self.path, route.id, rank)
        # The messages that cannot be sent yet, oldest first, by the ranks that they are for. A queue is kept
        # by the client of its lowest rank.
        self.queues: dict[tuple[int, ...], deque[trio.Event]] = {}
        # How many messages for this actor are behind another in some client's queue.
        self.queued = 0
        # The address that we last dialled. If we ask again, the directory knows that it is of no use.
        self._tried: Address | None = None
        # What last kept us from connecting, as advice for the error.
        self._obstacle = ""
        self._connecting = trio.Lock()

    @property
    def usable(self) -> bool:
        return self.connection is not None and self.connection.usable

    @property
    def claims(self) -> int:
        """How many messages of ours the actor has yet to answer, or wait to be sent."""
        in_window = self.route.mailbox - self.window.value
        return in_window + self.window.statistics().tasks_waiting + self.queued

    def awaited(self) -> list[Awaited]:
        """What keeps messages from being sent: the actor's start, or its answers to earlier ones."""
        if self.connection is None or not self.usable:
            return [self]
        is_full = self.window.statistics().tasks_waiting
        if is_full and self.connection.pending and not self.connection.deferred:
            return [self.connection]
        return []

    async def catch_up(self) -> None:
        """An actor that we are not connected to has sent us nothing."""

    async def connect(self) -> None:
        """Wait for the actor, or for its replacement."""
        with trio.move_on_after(self.route.patience):
            while not await self._try_to_connect(hold=True):
                # An actor that is stopping must not wait, since its peer may restart only after it has ended.
                if current_actor.stopping:
                    raise ActorDied(self.path, "is not running, and an actor that is stopping does not wait.")
            return
        raise ActorDied(
            self.path,
            f"could not be reached within its start_timeout of {self.route.patience:g} s. "
            + (self._obstacle or "Its supervisor's events say whether it is still starting."),
        )

    async def _try_to_connect(self, *, hold: bool) -> bool:
        """Ask the directory once, and dial. With `hold`, the directory may wait a moment for news."""
        async with self._connecting:
            if not self.usable:
                found = await self._look_up(hold=hold)
                if found.gone:
                    raise ActorDied(self.path, found.gone)
                address = found.address
                if address:
                    try:
                        channel = await dial(address, self.directory.key)
                        self.connection = _AttemptConnection(self, channel, address.name)
                    except (Unreachable, PermissionError) as error:
                        # It may just have died, and a stranger may even have its port. Nothing was sent.
                        self._obstacle = f"Check that this host can connect to it ({error})."
                    self._tried = address
            return self.usable

    async def _look_up(self, *, hold: bool) -> Location:
        """Ask the directory where the actor is. One that cannot be reached counts as having no news."""
        try:
            question = Find(self.route.id, self.rank, self._tried, hold)
            found: Location = await ask(self.directory, question, Location)
        except TreeClosed:
            return TREE_CLOSED
        except Unreachable as error:
            self._obstacle = f"Check that this host can connect to the controller ({error})."
            await trio.sleep(HOLD_SECONDS)
            return Location()
        if not found.address:
            self._obstacle = ""
        return found

    async def probe(self) -> float:
        """How many messages the actor has to finish, besides this client's claims. Infinite if it is down."""
        with trio.move_on_after(_PROBE_SECONDS):
            with suppress(ActorDied):
                if not self.usable:
                    await self._try_to_connect(hold=False)
            if self.connection is None or not self.usable:
                return math.inf
            if self.connection.silent or not self.window.value:
                return _SILENT
            self.window.acquire_nowait()
            answers = Answers()
            self.connection.ask(Kind.PROBE, EMPTY, answers, 0)
            await answers.wait(1)
            _, kind, payload = answers.arrived[0]
            if kind is None:
                return math.inf
            return float(unpack(payload))
        # Only an answer clears this, and the probe's may have come together with the deadline.
        if self.connection and self.connection.pending:
            self.connection.silent = True
        return _SILENT


# A client is kept alive by its connection's reader, and by the calls that use it.
_clients = trio.lowlevel.RunVar[weakref.WeakValueDictionary[tuple[str, int], ActorClient]]("clients")
# Counts the calls of `choose`, so that idle actors are chosen in rotation.
_turns = itertools.count()


def clients_for(route: Route, ranks: Sequence[int]) -> list[ActorClient]:
    """This Trio run's clients for these actors of a mesh, made if need be."""
    try:
        known = _clients.get()
    except LookupError:
        known = weakref.WeakValueDictionary()
        _clients.set(known)
    clients = []
    for rank in ranks:
        client = known.get((route.id, rank))
        if client is None:
            client = known[route.id, rank] = ActorClient(route, rank)
        clients.append(client)
    return clients


async def _connect_all(clients: Sequence[ActorClient]) -> None:
    # All are checked again after any wait, so one message never reaches two attempts of a mesh.
    while not all(client.usable for client in clients):
        for client in clients:
            if not client.usable:
                await client.connect()


async def _take_places(clients: Sequence[ActorClient]) -> None:
    """Returns once we hold a place in each client's window, and all of them are connected."""
    held = 0
    try:
        for client in clients:
            try:
                client.window.acquire_nowait()
            except trio.WouldBlock:
                await client.window.acquire()
            held += 1
        await _connect_all(clients)
    except BaseException:
        for client in clients[:held]:
            client.window.release()
        raise


@asynccontextmanager
async def _in_turn(clients: Sequence[ActorClient]) -> AsyncIterator[None]:
    """Enters the block after all earlier messages for these same actors, so that none is overtaken."""
    ranks = tuple(client.rank for client in clients)
    queue = clients[0].queues.setdefault(ranks, deque())
    turn = trio.Event()
    queue.append(turn)
    try:
        if queue[0] is not turn:
            await _wait_for_turn(clients, turn)
        yield
    finally:
        queue.remove(turn)
        if queue:
            queue[0].set()
        else:
            del clients[0].queues[ranks]


async def _wait_for_turn(clients: Sequence[ActorClient], turn: trio.Event) -> None:
    for client in clients:
        client.queued += 1
    try:
        # All who are queued wait for a missing actor together, or each would add its own start_timeout.
        await _connect_all(clients)
        await turn.wait()
    finally:
        for client in clients:
            client.queued -= 1


async def post(clients: Sequence[ActorClient], kind: Kind, messages: Sequence[PackedValue]) -> Answers:
    """Send to all or to none, with no pause in between. Collectives need that of a message to a mesh.

    `clients` are in rank order, so that two tasks cannot each hold a place that the other waits for.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    if not clients[0].queues and all(client.window.value and client.usable for client in clients):
        for client in clients:
            client.window.acquire_nowait()
    else:
        with waiting_for(lambda: [each for client in clients for each in client.awaited()]):
            async with _in_turn(clients):
                await _take_places(clients)
    answers = Answers()
    # An actor that sends to itself is refused if its own mailbox is full. Any other full one makes it wait.
    includes_self = kind == Kind.TELL_SELF
    for position, (client, packed) in enumerate(zip(clients, messages, strict=True)):
        assert client.connection is not None
        its_kind = Kind.TELL if includes_self and client.rank != current_actor.rank else kind
        client.connection.ask(its_kind, packed, answers, position)
    return answers


async def least_loaded(clients: list[ActorClient]) -> ActorClient:
    """Asks one actor after another until it finds one that is idle. Equals take turns."""
    turn = next(_turns) % len(clients)
    loads: dict[ActorClient, float] = {}
    for client in sorted(clients[turn:] + clients[:turn], key=lambda client: client.claims):
        loads[client] = await client.probe()
        is_idle = loads[client] + client.claims == 0
        if is_idle or sum(map(math.isfinite, loads.values())) == _PROBE_LIMIT:
            break
    # The claims are read after the probes, because other tasks may have chosen actors while we waited.
    best = min(loads, key=lambda client: loads[client] + client.claims)
    if math.isfinite(loads[best]):
        return best
    return await _first_to_return(clients)


async def _first_to_return(clients: list[ActorClient]) -> ActorClient:
    """When no actor is up: wait for the first in rank order that has not stopped for good."""
    deadline = trio.current_time() + clients[0].route.patience
    for client in clients[:-1]:
        try:
            with waiting_for(client.awaited):
                await client.connect()
            return client
        except ActorDied:
            # An actor that has stopped for good raises at once. We try the next, which may be restarting.
            if trio.current_time() >= deadline:
                raise
    return clients[-1]
