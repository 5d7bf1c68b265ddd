"""A host, as the controller sees it: the connection to its agent.

A host is *connecting* until its agent's Hello sets `greeted`, and then *up*. It is `lost` once the connection
ends, the lease runs out or the scheduler says so, and never comes back. When the connection has ended, every
open question has failed and every process there has been reported as ended.
"""

import itertools
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar, cast

import msgspec
import trio

from otptorch.journal.causes import Cause, LostHost
from otptorch.journal.journal import Journal
from otptorch.net.streams import Stream
from otptorch.runtime import wire
from otptorch.runtime.child import DISMISS_SIGNAL
from otptorch.runtime.collector import room_for_a_host
from otptorch.runtime.connection import LeasedConnection
from otptorch.runtime.takeover.acknowledgements import Acknowledgements
from otptorch.runtime.takeover.term import Term, die
from otptorch.tree.budget import Budget

Answer = TypeVar(
    "Answer", wire.Warmed, wire.Inspected, wire.WrittenPart, wire.FilesDone, wire.KeeperState, wire.Listening
)
_Question = (
    wire.Warm
    | wire.Inspect
    | wire.CompareFiles
    | wire.CopyFiles
    | wire.MarkFolders
    | wire.SendWritten
    | wire.AskKeeper
    | wire.CopyBlocks
    | wire.Outlive
)
_Answer = wire.Warmed | wire.Inspected | wire.WrittenPart | wire.FilesDone | wire.KeeperState | wire.Listening
ProcessNews = wire.Spawned | wire.Wrote | wire.Data | wire.Ended
# Given `preload` and `env`, it waits for a fork server that has them.
WarmFunction = Callable[[Sequence[str], Mapping[str, str]], Awaitable[wire.Warmed]]

# How often a branch is asked for again, when the fork server that was to fork it is lost.
_BRANCH_RETRIES = 2
# A ping a second for more hosts than this would fill the controller's core. So further hosts are pinged only
# as often as their lease needs.
_HOSTS_PINGED_OFTEN = 1024
_FEWEST_PINGS_IN_A_LEASE = 32
# The messages that an agent of a detached run keeps until we acknowledge them.
_ACKNOWLEDGED = (wire.Data, wire.Wrote)
# Every host that this run of Trio is connected to.
_connected = trio.lowlevel.RunVar[set["Host"]]("connected_hosts")


class CannotStart(Exception):
    """A process cannot be started, for a reason that is already a cause."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(str(cause))
        self.cause = cause


@dataclass(frozen=True)
class HostLauncher:
    """The `otptorch launch` that the user has run on a host, and what it has chosen for that host."""

    cwd: str
    procs: int
    is_controller: bool
    # The rest of its command line, for the tree's RankHook.
    command: object


class AgentProcess(Protocol):
    """The process of an agent on the controller's own machine. See local_agent.py."""

    def send_signal(self, signum: int, /) -> None: ...


class Host:
    """One agent, and the processes on its host.

    The host is lost if its agent is silent for `lease` seconds. `local_agent` is the agent's process, if it
    is on this machine. The kernel tells such an agent of the controller's death, so it holds no lease.
    """

    def __init__(
        self,
        stream: Stream,
        *,
        controller_address: str,
        lease: float | None,
        local_agent: AgentProcess | None = None,
    ) -> None:
        self.name = ""
        self.agent_pid = 0
        self.has_gpu = False
        # The scheduler's name for the job that holds it.
        self.job: str | None = None
        # Our own name for that job.
        self.booking = ""
        # Whether that job lives on when the controller's own job, if it has one, ends.
        self.is_independent = False
        # In a detached run: where later controllers find its agent, and what earlier ones have left there.
        self.contact: wire.Listening | None = None
        self.survivors: list[wire.Survivor] = []
        # Where others reach this host, and where it reaches the controller.
        self.address = ""
        self.controller_address = controller_address
        # The sys.path of its interpreter, and what its processes get in place of the controller's.
        self.installed: list[str] = []
        self.sys_path: list[str] | None = None
        # The controller's folders and files that were shipped to it, each with the path of its copy there.
        self.moved: dict[str, str] = {}
        # Set for every process here, after the fork: which GPUs and which network interface to use.
        self.env: dict[str, str] = {}
        # How to get a fork server here. An allocator may replace it, as with `warm_branch`.
        self.warm: WarmFunction = self.warm_own
        self.lost: LostHost | None = None
        self.launcher: HostLauncher | None = None
        self.preempted = trio.Event()
        # The signal that its launcher has got, if that is why it is preempted.
        self.warned_by: int | None = None
        # This is also set if the host is lost first, so whoever waits for it must then look at `lost`.
        self.greeted = trio.Event()
        self.gone = trio.Event()
        self._connection = LeasedConnection[wire.ToController, wire.ToAgent](
            stream, msgspec.msgpack.Decoder(wire.ToController).decode
        )
        self.lease = lease
        self._serving = trio.CancelScope()
        self._is_disowned = False
        # These two are set once the agent has been told to outlive this controller.
        self._term: Term | None = None
        self._acknowledgements: Acknowledgements | None = None
        # How many of the agent's Wrote and Data have arrived, beginning with those in its Hello.
        self._arrived = 0
        # The news of each survivor that nobody listens to yet.
        self._backlogs: dict[int, list[ProcessNews]] = {}
        self.local_agent = local_agent
        self._ids = itertools.count(1)
        # Who gets the news of each live process, and the answer to each open question. Both are by id.
        self._listeners: dict[int, Callable[[ProcessNews], None]] = {}
        self._questions: dict[int, trio.MemorySendChannel[_Answer]] = {}

    async def serve(self) -> None:
        """Handle the agent's messages until the host is lost. Cancellation dismisses the agent."""
        why = "was released"
        connected = _connected.get(set())
        _connected.set(connected)
        connected.add(self)
        try:
            with self._serving, room_for_a_host():
                why = await self._connection.serve(self._handle, last_message=wire.Dismiss())
                if self._term:
                    self._term.die_if_over()
        finally:
            connected.remove(self)
            self._dismiss()
            self.lost = self.lost or LostHost(f"the agent on {self.name or 'a new host'} {why}")
            self.greeted.set()
            self.gone.set()
            for question in self._questions.values():
                question.close()
            for id in list(self._listeners):
                self._handle(wire.Ended(id, self.lost))

    def _dismiss(self) -> None:
        """Have the agent kill its processes and exit, unless it has been disowned and they are saving."""
        if self._is_disowned:
            return
        self._connection.send(wire.Dismiss())
        if self.local_agent:
            self.local_agent.send_signal(DISMISS_SIGNAL)
            # The agent may be frozen, and could then not act on the dismissal.
            self.local_agent.send_signal(signal.SIGCONT)

    def release(self) -> None:
        """Dismiss the agent, as cancelling `serve` would."""
        self._serving.cancel()

    def disown(self) -> None:
        """Have the agent end as if it had lost its controller, so that its processes save first."""
        self.send(wire.Disown())
        self._is_disowned = True

    async def outlive(self, term: Term, journal: Journal) -> wire.Listening:
        """Have the agent wait for another controller if this one is lost. Raises CannotStart or OSError."""
        run = term.run
        order = wire.Outlive(0, term.number, run.certificate, run.orphan_timeout, str(term.ledger.folder))
        contact = await self.ask(order, wire.Listening)
        if contact.error:
            raise OSError(contact.error)
        self.follow(term, contact, journal)
        return contact

    def follow(self, term: Term, contact: wire.Listening, journal: Journal) -> None:
        """Note that the agent outlives its controllers, and that later ones find it at `contact`.

        It may have processes from earlier terms, so each term gives out ids from a range of its own. It
        keeps its news for the next controller until `journal` has written it.
        """
        self.contact = contact
        self._term = term
        self._acknowledgements = Acknowledgements(journal)
        self._ids = itertools.count(term.number << 32)

    def listen(self, id: int, listener: Callable[[ProcessNews], None]) -> None:
        """Pass on all news of a survivor since the takeover, and from now on, as `spawn` would."""
        if id in self._listeners:
            self._listeners[id] = listener
        for news in self._backlogs.pop(id, ()):
            listener(news)

    def give_up(self, why: str) -> None:
        """Mark the host as lost, with the scheduler's reason, which says more than a closed connection."""
        self.lost = self.lost or LostHost(why)

    def warn(self, signum: int) -> None:
        """The host is about to be taken away, as a signal to its agent or its launcher has told."""
        # Without a launcher, the signal is one that we have asked the scheduler for, and not the user.
        if self.launcher:
            self.warned_by = self.warned_by or signum
        self.preempted.set()

    def renew_lease(self) -> None:
        """The agent has reached the gateway over a new connection, so its silence here is no death."""
        self._connection.renew()

    async def is_cut_off(self, quiet: float) -> bool:
        """Whether a cut in the network may be why this host's processes seem to make no progress.

        If the agent has been silent for over `quiet` seconds, it is first given a moment to answer a
        question.
        """
        if self.lease and self._connection.quiet_for > quiet:
            await self.inspect(0, stack=False)
        return self._connection.is_unstable and not self.lost

    async def catch_up(self) -> bool:
        """Wait for all that the agent has said so far, within its lease. True if the network was cut."""
        if self.lease:
            with suppress(CannotStart):
                await self.ask(wire.Inspect(0, 0, stack=False), wire.Inspected)
        return self._connection.is_unstable

    @property
    def cwd(self) -> str:
        """The working folder of its processes, before `place`."""
        if self.launcher:
            return self.launcher.cwd
        return str(Path.cwd())

    def place(self, path: str) -> str:
        """Where this host has the controller's `path`."""
        for root, copy in self.moved.items():
            full = Path(path).absolute()
            if full.is_relative_to(root):
                return str(copy / full.relative_to(root))
        return path

    def _handle(self, message: wire.ToController) -> None:
        if isinstance(message, _ACKNOWLEDGED):
            self._arrived += 1
        match message:
            # Cases are tried in order, and nearly all of a large job's messages are of the first two.
            case wire.Data() | wire.Wrote() | wire.Spawned():
                if message.id in self._listeners:
                    self._listeners[message.id](message)
            case wire.Ping():
                self._acknowledge()
            case wire.Superseded() if self._term:
                die()
            case wire.Hello():
                self._greet(message)
            case wire.Preempt(signum):
                self.warn(signum)
            case (
                wire.Warmed(id)
                | wire.Inspected(id)
                | wire.WrittenPart(id)
                | wire.FilesDone(id)
                | wire.KeeperState(id)
                | wire.Listening(id)
            ) if id in self._questions:
                self._questions.pop(id).send_nowait(message)
            case wire.Ended(id) if id in self._listeners:
                self._listeners.pop(id)(message)

    def _acknowledge(self) -> None:
        """Let the agent forget the news that is in the run folder. It is called at each of its pings."""
        # While a survivor has no listener yet, its news has reached nobody who would journal it.
        if self._acknowledgements is None or self._backlogs:
            return
        written = self._acknowledgements.at_ping(self._arrived)
        if written is not None:
            self.send(wire.Acknowledge(written))

    def _greet(self, hello: wire.Hello) -> None:
        """Take in what the agent says of its host, which is then up."""
        if hello.protocol != wire.PROTOCOL:
            raise msgspec.DecodeError(f"version {hello.protocol}; install the same otptorch there")
        self.name = hello.host
        self.agent_pid = hello.pid
        self.has_gpu = hello.has_gpu
        self.address = hello.address
        self.installed = hello.sys_path
        self.env |= hello.env
        self.survivors = hello.survivors
        for survivor in self.survivors:
            self._arrived += len(survivor.unheard)
            self._backlogs[survivor.id] = []
            if survivor.end is None:
                self._listeners[survivor.id] = self._backlogs[survivor.id].append
        self._grant_lease()
        self.greeted.set()

    def _grant_lease(self) -> None:
        """Answer the agent's Hello with the lease, and with how often both sides ping."""
        connection = self._connection
        if self.lease and len(_connected.get(set())) > _HOSTS_PINGED_OFTEN:
            connection.longest_tick = max(connection.longest_tick, self.lease / _FEWEST_PINGS_IN_A_LEASE)
        connection.set_lease(self.lease)
        is_mutual = self.local_agent is None
        self.send(wire.Welcome(self.lease, is_mutual, connection.longest_tick))

    def send(self, message: wire.ToAgent) -> None:
        """Queue a message for the agent. It is dropped if the host is lost."""
        if not self.lost:
            self._connection.send(message)

    def spawn(
        self,
        parent: str,
        launch: wire.LaunchSpec,
        listener: Callable[[ProcessNews], None],
        label: wire.Label | None = None,
    ) -> int:
        """Have the fork server at the address `parent` start a process, and return the id of that process.

        `listener` gets all news of it, and `wire.Ended` last. Raises CannotStart if the host is lost.
        """
        if self.lost:
            raise CannotStart(self.lost)
        id = next(self._ids)
        self._listeners[id] = listener
        self.send(wire.Spawn(id, parent, launch, label))
        return id

    async def inspect(self, process: int, *, stack: bool) -> wire.Inspected:
        """Ask whether a process is frozen, and for its stack. The answer is empty if it takes over 1 s."""
        with trio.move_on_after(1), suppress(CannotStart):
            return await self.ask(wire.Inspect(0, process, stack), wire.Inspected)
        return wire.Inspected(0)

    async def warm_own(self, preload: Sequence[str], env: Mapping[str, str]) -> wire.Warmed:
        """Wait for a fork server with these imports, which this host's agent starts if it has none."""
        return await self._warm(wire.Warm(0, tuple(preload), dict(env), self.sys_path or sys_path()))

    async def warm_branch(
        self, shared: WarmFunction, preload: Sequence[str], env: Mapping[str, str]
    ) -> wire.Warmed:
        """Like `warm_own`, but a new server is a fork of the one that `shared` gives on the same machine.

        Once this host has its branch, it needs neither that server nor its agent.
        """
        order = wire.Warm(0, tuple(preload), dict(env), [])
        existing = await self._warm(msgspec.structs.replace(order, only_existing=True))
        if existing.address:
            return existing
        retries = Budget(allowed=_BRANCH_RETRIES)
        while True:
            try:
                parent = await shared(preload, env)
                return await self._warm(msgspec.structs.replace(order, branch_from=parent.address))
            except CannotStart as error:
                # If it was the shared server or its agent that was lost, the next try gets a new one.
                if self.lost or not isinstance(error.cause, LostHost) or not retries.spend():
                    raise

    async def _warm(self, order: wire.Warm) -> wire.Warmed:
        warmed = await self.ask(order, wire.Warmed)
        if warmed.error:
            raise CannotStart(warmed.error)
        return warmed

    async def ask(self, question: _Question, kind: type[Answer]) -> Answer:
        """Send a question under a new id, and await its answer. Raises CannotStart if the host is lost."""
        question = msgspec.structs.replace(question, id=next(self._ids))
        self._questions[question.id], answers = trio.open_memory_channel[_Answer](1)
        try:
            if not self.lost:
                self.send(question)
                async for answer in answers:
                    return cast(Answer, answer)
            raise CannotStart(cast(LostHost, self.lost))
        finally:
            self._questions.pop(question.id, None)


def dismiss_all_agents() -> None:
    """Have every agent kill its processes at once, with no orphan grace. It does not wait."""
    for host in _connected.get(set()):
        host._dismiss()


def sys_path() -> list[str]:
    """This interpreter's path, as text. A user may have put `Path` objects in it, which msgpack refuses."""
    return [str(entry) for entry in sys.path]
