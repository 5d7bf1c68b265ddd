"""The agent: one for each host, mechanism only. It starts, signals and watches what the controller says.

It is *serving* while its connection lasts. If the connection ends without a dismissal, it is *orphaned*, and
each process gets the orphan grace that it was launched with. Last, it kills whatever is left, and exits.

In a detached run it is told to *outlive* its controller. It then goes on serving, for whichever controller
takes over, and is orphaned only once it has had none for too long. See takeover/.
"""

import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import trio

from otptorch.native import linux
from otptorch.native.gpu.discovery import has_gpu
from otptorch.net.streams import Stream
from otptorch.net.tunnels.ident import answer_ident
from otptorch.runtime import interfaces, mirror, network, wire
from otptorch.runtime.child import DISMISS_SIGNAL, STOP_SIGNALS, ignore_stop_signals, limit_files
from otptorch.runtime.keeper.server import Keepers
from otptorch.runtime.lifeline import SERVER_DIED, SERVER_DIED_BEFORE_FORK
from otptorch.runtime.reaper import KILL_SECONDS
from otptorch.runtime.servers import ForkServers
from otptorch.runtime.takeover.handshake import SuccessorListener
from otptorch.runtime.takeover.uplink import Uplink
from otptorch.runtime.tunnels import TunnelService
from otptorch.runtime.watched import OomKills, WatchedProcess

# What a remote agent runs beside its connection, to keep its lease through a network cut.
LeaseKeeper = Callable[[Uplink], Awaitable[None]]

# A remote agent's lease on its controller, until the controller's Welcome gives the real one.
_WELCOME_SECONDS = 60.0


class Agent:
    """Carries out its controller's orders. Its tasks run in `nursery`.

    It owns all that the run has on this host: the processes, the fork servers, the memory kept for
    snapshots, the tunnels, and the copy of the user's code.
    """

    def __init__(self, stream: Stream, nursery: trio.Nursery) -> None:
        self._uplink = Uplink(stream, disown=lambda: self._serving.cancel())
        self._nursery = nursery
        users_file_limit = limit_files(None)  # The agent holds six descriptors for each process.
        self._servers = ForkServers(nursery, users_file_limit)
        self._processes: dict[int, WatchedProcess] = {}
        self._oom_kills = OomKills()
        self._keepers = Keepers(nursery, self._uplink.send)
        self._tunnels = TunnelService()
        self._mirror: mirror.Mirror | None = None
        # Cancelling the first orphans the processes, which then get their grace. Cancelling the second cuts
        # that grace short. A dismissal cancels both.
        self._serving = trio.CancelScope()
        self._orphaned = trio.CancelScope()
        # Where controllers on other hosts can reach this agent, if they can.
        self._address: str | None = None
        # The connection of a controller that is taking over, and the scope that serves the current one.
        self._successor: Stream | None = None
        self._this_controller = trio.CancelScope()

    async def serve(self, address: str, keep_lease: LeaseKeeper | None, *, is_guess: bool) -> None:
        """Return when the controller has gone, and every orphan grace is over.

        Only an agent that has dialled its controller has a `keep_lease`. The other arguments are as for
        `run`.
        """
        await self._nursery.start(self._watch_signals)
        self._nursery.start_soon(self._oom_kills.follow)
        self._nursery.start_soon(self._tunnels.serve)
        if keep_lease:
            name = network.host_name()
            self._address = address
            self._uplink.connection.set_lease(_WELCOME_SECONDS)
            self._nursery.start_soon(keep_lease, self._uplink)
        else:
            name = socket.gethostname()
        env = interfaces.variables(network.interface_of(address), is_guess=is_guess) | self._tunnels.variables
        hello = wire.Hello(wire.PROTOCOL, name, os.getpid(), has_gpu(), address, env, sys.path)
        self._uplink.send(hello)
        with self._serving:
            await self._serve_controllers(hello)
        with self._orphaned:
            async with trio.open_nursery() as nursery:
                for process in self._processes.values():
                    nursery.start_soon(self._end_orphan, process)

    async def _serve_controllers(self, hello: wire.Hello) -> None:
        """Serve one controller, and in a detached run each that takes over from it."""
        while True:
            with self._this_controller:
                await self._uplink.connection.serve(self._handle)
                if self._uplink.outlives_controller:
                    await trio.sleep_forever()
            if self._successor is None:
                return
            self._uplink.switch(self._successor, hello)
            self._successor = None
            self._this_controller = trio.CancelScope()

    def _outlive(self, order: wire.Outlive) -> None:
        """From now on, keep the processes when the controller is lost, and listen for its successor."""
        try:
            listener = SuccessorListener(order, self._address)
        except OSError as error:
            self._uplink.send(wire.Listening(order.id, error=str(error)))
            return

        def switch(stream: Stream) -> None:
            if self._serving.cancel_called:
                raise ConnectionAbortedError("the processes are being ended")
            if self._successor:
                self._successor.close()
            self._uplink.send(wire.Superseded())
            self._successor = stream
            self._this_controller.cancel()

        async def give_up_in_time() -> None:
            await listener.wait_until_abandoned(lambda: self._uplink.connection.quiet_for)
            self._serving.cancel()

        self._uplink.remember()
        self._uplink.connection.set_lease(self._uplink.connection.lease, enforce=False)
        self._nursery.start_soon(listener.serve, switch)
        self._nursery.start_soon(give_up_in_time)
        self._uplink.send(listener.contact)

    async def follow_parent(self, pid: int) -> None:
        """End with the controller or launcher that started us, even if a fork of it holds its socket open."""
        with suppress(ProcessLookupError):
            pidfd = linux.pidfd_open(pid)
            await trio.lowlevel.wait_readable(pidfd)
        if not self._uplink.outlives_controller:
            # Not at once, since the controller's last message may be a dismissal that is still unread.
            self._serving.deadline = trio.current_time() + 1

    async def end_processes(self) -> None:
        """Kill every process, and wait a bounded time for them to go."""
        for process in self._processes.values():
            process.signal(signal.SIGKILL, whole_group=False)
        with trio.move_on_after(KILL_SECONDS):
            for process in list(self._processes.values()):
                await process.gone.wait()

    async def clean_up(self) -> None:
        """Once the fork servers have ended, remove what they left, and this host's copy of the code."""
        await self._servers.sweep()
        if self._mirror:
            self._mirror.remove()

    async def _end_orphan(self, process: WatchedProcess) -> None:
        await process.orphan()
        process.signal(signal.SIGKILL, whole_group=False)

    def _dismiss(self) -> None:
        """The controller has let this agent go, so its processes are killed with no grace."""
        self._orphaned.cancel()
        self._serving.cancel()

    def _handle(self, message: wire.ToAgent) -> None:
        """Carry out one order. Whatever has to wait gets a task, so that it holds up no later order."""
        self._uplink.heard(message)
        match message:
            case wire.Welcome(lease, is_mutual, longest_tick):
                self._uplink.connection.longest_tick = longest_tick
                is_enforced = is_mutual and not self._uplink.outlives_controller
                self._uplink.connection.set_lease(lease, enforce=is_enforced)
            case wire.Outlive():
                self._outlive(message)
            case wire.RenewElsewhere():
                self._uplink.redirect = message
            case wire.Disown():
                self._serving.cancel()
            case wire.Dismiss() if not self._serving.cancel_called:  # Disowned processes keep their grace.
                self._dismiss()
            case wire.Warm():
                self._nursery.start_soon(self._warm, message)
            case wire.Spawn(id):
                self._processes[id] = WatchedProcess(message, self._uplink, self._oom_kills)
                self._nursery.start_soon(self._watch, id, message.parent)
            case wire.Signal(id, signum, whole_group) if id in self._processes:
                self._processes[id].signal(signum, whole_group=whole_group)
            case wire.StopProgram(id, signum) if id in self._processes:
                self._processes[id].stop_program(signum)
            case wire.Tell(ids, payload):
                for id in self._processes.keys() & ids:
                    self._processes[id].outbox.put(payload)
            case wire.AnswerIdent(gate, key):
                self._nursery.start_soon(answer_ident, gate, key)
            case wire.AskKeeper() | wire.CopyBlocks() | wire.ForgetBlocks():
                self._keepers.handle(message)
            case wire.Die():
                signal.raise_signal(signal.SIGKILL)
            case wire.Inspect():
                self._nursery.start_soon(self._inspect, message)
            case wire.CompareFiles(id, roots):
                self._nursery.start_soon(self._work_on_files, id, partial(mirror.differing, roots))
            case wire.CopyFiles(id):
                self._nursery.start_soon(self._work_on_files, id, partial(self._keep_copy, message))
            case wire.SendWritten(id):
                self._nursery.start_soon(self._send_written, id)
            case wire.MarkFolders(id, folders):
                self._nursery.start_soon(self._work_on_files, id, lambda: list(map(mirror.mark, folders)))

    async def _work_on_files(self, id: int, work: Callable[[], list[str]]) -> None:
        """Do `work` on a thread, since a shared file system may take its time, and send the answer."""
        try:
            paths = await trio.to_thread.run_sync(work, abandon_on_cancel=True)
        except OSError as error:
            self._uplink.send(wire.FilesDone(id, error=str(error)))
        else:
            self._uplink.send(wire.FilesDone(id, paths))

    def _keep_copy(self, order: wire.CopyFiles) -> list[str]:
        self._mirror = mirror.Mirror(order)
        return [self._mirror.path]

    async def _send_written(self, id: int) -> None:
        """Answer with the next part of the files that the job has written into the copy of the code."""
        part = wire.WrittenPart(id)
        if self._mirror:
            part = await trio.to_thread.run_sync(self._mirror.next_written_part, abandon_on_cancel=True)
        part.id = id
        self._uplink.send(part)

    async def _watch_signals(self, task_status: trio.TaskStatus[None]) -> None:
        """A stop signal is a scheduler's warning that this host is about to be taken away."""
        warnings = set(STOP_SIGNALS) - {signal.SIGINT}  # Ctrl-C is for whoever started us.
        with trio.open_signal_receiver(*warnings, DISMISS_SIGNAL) as signals:
            task_status.started()
            async for signum in signals:
                if signum == DISMISS_SIGNAL:
                    self._dismiss()
                elif self._uplink.awaits_successor:
                    # No controller is there to drain the processes, so they save by themselves.
                    self._serving.cancel()
                else:
                    self._uplink.send(wire.Preempt(int(signum)))

    async def _watch(self, id: int, parent: str) -> None:
        """See one process from its start to its end, and report that end. `parent` is its fork server."""
        cause = await self._processes[id].run()
        if cause in (SERVER_DIED, SERVER_DIED_BEFORE_FORK):
            # A dying server's sockets close before it is gone. A restart in between would be sent to it too.
            await self._servers.wait_until_gone(parent)
        del self._processes[id]
        self._uplink.send(wire.Ended(id, cause))

    async def _inspect(self, order: wire.Inspect) -> None:
        answer = wire.Inspected(order.id)
        process = self._processes.get(order.process)
        if process:
            answer.frozen = process.frozen
            if order.stack:
                answer.stack = await process.stack()
        self._uplink.send(answer)

    async def _warm(self, order: wire.Warm) -> None:
        self._uplink.send(await self._servers.warm(order))


async def run(
    stream: Stream,
    address: str,
    keep_lease: LeaseKeeper | None = None,
    *,
    is_guess: bool = False,
    parent_pid: int | None = None,
) -> None:
    """Serve one controller, and leave nothing running when it has gone.

    `address` is where other hosts reach this one, and picks the network interface of its processes.
    `is_guess` says that nobody chose the network of `address`, so the site may know a better one for NCCL.
    `parent_pid` is given if the controller or a launcher on this machine has started the agent.
    """
    async with trio.open_nursery() as nursery:
        agent = Agent(stream, nursery)
        if parent_pid:
            nursery.start_soon(agent.follow_parent, parent_pid)
        try:
            await agent.serve(address, keep_lease, is_guess=is_guess)
        finally:
            with trio.CancelScope(shield=True):
                await agent.end_processes()
        nursery.cancel_scope.cancel()
    await agent.clean_up()


def run_as_agent(work: Callable[[], Awaitable[None]]) -> NoReturn:
    """Make this process an agent, run `work` under Trio, and exit."""
    linux.set_name(b"otp-agent")
    linux.become_subreaper()
    ignore_stop_signals()
    signal.signal(DISMISS_SIGNAL, lambda *_: None)  # Not SIG_IGN, which every process would inherit.
    trio.run(work)
    os._exit(0)


def main(fd: int, controller_pid: int) -> None:
    """The start of an agent on the controller's own machine."""

    async def work() -> None:
        await run(Stream(socket.socket(fileno=fd)), network.loopback(), parent_pid=controller_pid)

    os.set_inheritable(fd, False)
    # If this agent is frozen when the controller dies, nobody else is left to wake it or end its processes.
    linux.set_parent_death_signal(signal.SIGCONT)
    run_as_agent(work)
