"""One process, as the controller holds it."""

import pickle
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import trio

from otptorch.journal.causes import Cause, Party, Unkillable
from otptorch.journal.events import ColdStart, Event, Logged, OutputDropped, Reason
from otptorch.journal.journal import Output
from otptorch.runtime import link, wire
from otptorch.runtime.debuggers import PdbNews, debuggers_of
from otptorch.runtime.host import Host, ProcessNews, sys_path
from otptorch.runtime.placement import Machine
from otptorch.runtime.program import Program
from otptorch.runtime.reaper import KILL_SECONDS
from otptorch.runtime.remote_pdb import LeavePdb
from otptorch.runtime.stacks import Stacks
from otptorch.runtime.takeover.transcript import encode
from otptorch.tree.node import Context
from otptorch.tree.past import Past
from otptorch.tree.timeouts import wait_awake

# `announce` tells this many groups before it returns, and the rest in turns of the event loop.
_GROUPS_AT_ONCE = 16
# Between two turns the controller reads all that has arrived, so small turns would drag the news out.
_GROUPS_IN_A_TURN = 256


class Member:
    """One process of a Group. It is *starting* until it is `ready`, and alive until `ended` is set.

    `heard` is called in the tree's thread with each message from the process, and last with `wire.Ended`.
    `cause` is its first failure. What happens to a process after it has been `told_to_stop` is no failure.
    """

    def __init__(
        self,
        context: Context,
        host: Host,
        path: str,
        rank: int | None,
        heard: Callable[["Member", object], None],
    ) -> None:
        self.host = host
        self.path = path
        self.rank = rank
        self.pid: int | None = None
        self.ready: link.Ready | None = None
        self.ended = trio.Event()
        self.cause: Cause | None = None
        # Whether the process ended on purpose, by raising Shutdown.
        self.shut_down = False
        self.told_to_stop = False
        # How many processes a later controller must find to adopt this one's group, or 0 if it cannot.
        self.group_size = 0
        # If it was adopted, what is kept of its talk with earlier controllers. See takeover/transcript.py.
        self.transcript: list[object] = []
        self._context = context
        self._heard = heard
        # By this its agent knows the process. It is 0 until the process has been asked for.
        self._id = 0
        self._program = Program()
        self._lines_dropped = 0
        self._has_link_closed = False
        self._debuggers = debuggers_of(context.shared.journal)

    @property
    def party(self) -> Party:
        """This process, as an incident names it."""
        return Party(self.path, self._context.node.labels.get("replica"), self.rank, self.host.name, self.pid)

    @property
    def alive(self) -> bool:
        return bool(self._id) and not self.ended.is_set()

    @property
    def exit_reason(self) -> Reason:
        """How it ended, in the journal's words."""
        if self.cause:
            return "crash"
        if self.told_to_stop or self.shut_down:
            return "shutdown"
        return "normal"

    @property
    def is_python(self) -> bool:
        return self._program.argv is None

    def leave_debugger(self) -> None:
        """Have the process run on, and pause no more, so that it can take part in a stop."""
        if self.is_python:
            self.tell(LeavePdb())
        self._debuggers.forget(self)

    def move(self, context: Context, heard: Callable[["Member", object], None], *, echo: bool) -> None:
        """From now on the process belongs to another child."""
        self.path = context.path + self.path.removeprefix(self._context.path)
        self._context = context
        self._heard = heard
        self._program = replace(self._program, echo=echo)
        self.host.send(wire.Relabel(self._id, self._label))
        self.tell(link.Moved(self.path, context.attempt))

    @property
    def _label(self) -> wire.Label:
        return wire.Label(self._context.path, self._context.attempt, self.path, self.rank, self.group_size)

    def inherit(self, survivor: wire.Survivor, program: Program) -> None:
        """Stand for a process that an earlier controller has started. Nothing is heard until `catch_up`.

        The events that the journal has already are taken out of `survivor.unheard`.
        """
        past = self._context.shared.past
        survivor.unheard = [news for news in survivor.unheard if not _is_journalled(news, past)]
        self._id = survivor.id
        self._program = program
        self._has_link_closed = survivor.has_link_closed
        self.pid = survivor.pid
        self.transcript = [pickle.loads(payload) for payload in survivor.transcript]
        readiness = (message for message in self.transcript if isinstance(message, link.Ready))
        self.ready = next(readiness, link.Ready())
        if self.is_python:
            self._context.shared.service(Stacks).members.add(self)

    def catch_up(self, survivor: wire.Survivor) -> None:
        """Record the output that no controller has had, learn how the process has fared, and listen to it."""
        if survivor.stop_reason and survivor.stop_reason.cause:
            self.cause = self.cause or pickle.loads(survivor.stop_reason.cause)
        for news in survivor.unheard:
            if isinstance(news, wire.Wrote):
                self._hear(news)
        for message in unheard_messages(survivor):
            if isinstance(message, Logged | link.Aside):
                self._receive(message)
        for message in self.transcript:
            if isinstance(message, link.Failed | link.ShuttingDown):
                self._receive(message)
        if survivor.end:
            self._hear(survivor.end)
        self.host.listen(self._id, self._hear)

    def emit(self, event: Event) -> None:
        """Journal an event, stamped with this process's place."""
        event.path = self.path
        event.host = self.host.name
        event.pid = self.pid
        event.rank = self.rank
        self._context.emit(event)

    async def spawn(self, program: Program, env: Mapping[str, str], size: int) -> None:
        """Ask the host for the process, which is one of `size` ranks. Raises CannotStart.

        This waits only for a warm parent. The process has started once it says `Ready`.
        """
        self._program = program
        cold = program.cold
        if program.argv is None and not cold:
            parent = await self.host.warm(program.preload, program.env)
            if program.needs_clean_parent:
                cold = parent.fork_hazard
        else:  # It will exec, so a fork server with no imports will do.
            parent = await self.host.warm((), {})
        if cold:
            self.emit(ColdStart(cold))
        argv = None
        if program.argv is not None:
            argv = [self._executable(program.argv[0]), *program.argv[1:]]
        launch = wire.LaunchSpec(
            name=self._context.node.spec.name,
            cwd=self.host.place(program.cwd or self.host.cwd),
            env={**self.host.env, **program.env, **env},
            argv=argv,
            cold=bool(cold),
            orphan_grace=program.orphan_grace,
            copies=list(program.copies),
            folders=list(program.folders),
            binding=program.binding,
        )
        self._id = self.host.spawn(parent.address, launch, self._hear, self._label)
        if program.function is not None:
            contacts = tuple(find(self.host) for find in self._context.shared.service(Machine).contacts)
            identity = link.Identity(
                self.path, self._context.attempt, self.rank or 0, size, self.host.address, contacts
            )
            self.tell(link.Run(program.function, self.host.sys_path or sys_path(), identity))

    def _executable(self, word: str) -> str:
        """A script may have been shipped to the host, and then it has another path there."""
        if word.startswith("/") and Path(word).suffix in (".py", ".sh"):
            return self.host.place(word)
        return word

    def tell(self, message: object) -> None:
        """Send a message to the process's link. It is dropped if the process has ended."""
        tell_all([self], message)

    def signal(self, signum: int) -> None:
        """Send a signal. A program's whole process group gets it, as it would from a shell.

        A Python process gets it alone, so that it can stop its own helpers in order.
        """
        if self.alive:
            self.host.send(wire.Signal(self._id, signum, whole_group=not self.is_python))

    async def inspect(self, *, stack: bool) -> wire.Inspected:
        """Ask the agent whether the process is frozen, and with `stack` where it is."""
        return await self.host.inspect(self._id, stack=stack)

    def kill(self) -> None:
        """Send SIGKILL, without waiting. The fork server reaps the process in any case."""
        if self.alive:
            self._begin_to_stop()
        self.signal(signal.SIGKILL)

    async def stop(self, grace: float, signum: int) -> None:
        """Send `signum`, then SIGKILL once `grace` is over, and wait for the end.

        A process that has failed gets no `signum`, only the grace in which to unwind. One that outlives
        SIGKILL is reported as Unkillable.
        """
        if self.alive and grace > 0:
            self._begin_to_stop()
            if self.cause is None:
                self._ask_to_stop(signum)
                self.signal(signal.SIGCONT)
            await wait_awake(self.ended, grace)
        if self.alive:
            self.kill()
            await self._wait_for_kill()
            # If the network was cut, the signal or the news of its effect may only have been held up.
            if self.alive and await self.host.catch_up():
                await self._wait_for_kill()
            # If the process has ended after all, this is ignored.
            self._hear(wire.Ended(self._id, Unkillable(self.pid or 0, self.host.name)))

    def _begin_to_stop(self) -> None:
        """From now on the process's end is our doing. An agent that outlives us is told why."""
        if self.cause is None:
            self.told_to_stop = True
        if self.host.contact:
            self.host.send(wire.StopReason(self._id, pickle.dumps(self.cause) if self.cause else None))

    async def _wait_for_kill(self) -> None:
        await wait_awake(self.ended, KILL_SECONDS + 1)

    def _ask_to_stop(self, signum: int) -> None:
        """Have the process get `signum`, or SIGTERM if it would save only on that. See stop_signal.py.

        The choice is made on its host, where its handlers can be seen.
        """
        if signum == signal.SIGTERM:
            self.signal(signum)
        elif self.is_python and not self._has_link_closed:  # A script that calls exec becomes a program.
            self.tell(link.StopWith(signum))
        else:
            self.host.send(wire.StopProgram(self._id, signum))

    def _hear(self, news: ProcessNews) -> None:
        """Handle what the agent reports of this process."""
        match news:
            case _ if self.ended.is_set():
                pass
            case wire.Data() if news.payload:
                self._receive(_message_in(news))
            case wire.Spawned():
                self.pid = news.pid
            case wire.Wrote():
                self._lines_dropped += news.lines_dropped
                prefix = self._program.echo_prefixes.get(news.fd)
                echo = self._program.echo and prefix is not None
                output = Output(self.path, self._context.attempt, news.fd, news.data, echo, prefix or "")
                self._context.shared.journal.output(output)
            case wire.Data():  # The link has closed. For a program, that means that exec worked.
                self._has_link_closed = True
                if not self.is_python and self.cause is None:
                    self._receive(link.Ready())
            case wire.Ended():
                self._end(news)

    def _receive(self, message: object) -> None:
        """Handle a message from the process. All but log records and pdb's news go on to its group."""
        match message:
            case link.Ready():
                self.ready = message
                self._context.shared.service(Stacks).members.add(self)
            case link.Stack(text):
                self._context.shared.service(Stacks).answered(self, text)
            case Logged():
                self.emit(message)
                return
            case _ if isinstance(message, PdbNews):
                self._debuggers.hear(self, message)
                return
            case link.Aside(text):
                output = Output(
                    self.path, self._context.attempt, 2, text.encode(errors="replace"), echo=False
                )
                self._context.shared.journal.output(output)
            case link.ShuttingDown():
                self.shut_down = True
            case link.Failed(cause) if not self.told_to_stop:
                self.cause = self.cause or cause
        self._heard(self, message)

    def _end(self, news: wire.Ended) -> None:
        """Record how the process has ended. A host with an unkillable process is banned."""
        if isinstance(news.cause, Unkillable):
            self.cause = news.cause
            self._context.shared.service(Machine).banned[self.host.name] = news.cause
        elif not self.told_to_stop:
            self.cause = self.cause or news.cause
        if self._lines_dropped:
            self.emit(OutputDropped(self._lines_dropped, "agent"))
        self._context.shared.service(Stacks).members.discard(self)
        self._debuggers.forget(self)
        self.ended.set()
        self._heard(self, news)


def _message_in(data: wire.Data) -> object:
    """Unpickle a process's message. An event takes the message's receipt with it into the journal."""
    message = pickle.loads(data.payload)
    if data.receipt and isinstance(message, Event):
        message.receipt = data.receipt
    return message


def _is_journalled(news: wire.Wrote | wire.Data, past: Past) -> bool:
    """Whether this is an event that an earlier controller has dealt with.

    Other messages are never left out, since their effect may have been only in that controller's memory.
    """
    if isinstance(news, wire.Data) and news.payload and news.receipt and past.has_handled(news.receipt):
        return isinstance(_message_in(news), Event)
    return False


def unheard_messages(survivor: wire.Survivor) -> list[object]:
    """What an inherited process has said that no controller has acknowledged.

    The journal lacks all the events among these. Of the other messages, the first few may have been handled.
    """
    return [_message_in(news) for news in survivor.unheard if isinstance(news, wire.Data) and news.payload]


def tell_all(members: Iterable[Member], message: object) -> None:
    """Send a message to each live member. It is pickled once, and sent once to each host."""
    _send_all(members, encode(message))


def _send_all(members: Iterable[Member], payload: bytes) -> None:
    by_host: dict[Host, list[int]] = {}
    for member in members:
        if member.alive:
            by_host.setdefault(member.host, []).append(member._id)
    for host, ids in by_host.items():
        host.send(wire.Tell(ids, payload))


def announce(groups: Sequence[Sequence[Member]], message: object) -> None:
    """Like `tell_all`, but only the first groups are told now, and the rest in the background.

    Telling every rank of a large job at once would hold up a restart. The price is that a later message may
    overtake this one.
    """

    async def tell_the_rest() -> None:
        for first in range(0, len(rest), _GROUPS_IN_A_TURN):
            await trio.lowlevel.checkpoint()
            for members in rest[first : first + _GROUPS_IN_A_TURN]:
                _send_all(members, payload)

    payload = encode(message)
    for members in groups[:_GROUPS_AT_ONCE]:
        _send_all(members, payload)
    rest = [members for members in groups[_GROUPS_AT_ONCE:] if members]
    if rest:
        rest[0][0]._context.shared.spawn(tell_the_rest)
