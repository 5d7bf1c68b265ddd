"""The process of an agent on the controller's own machine: starting it, and making sure that it ends.

A scheduler starts and ends the agents on other hosts. Here the controller must, both for the agents that are
its own children and for those that it has adopted from an earlier controller of a detached run.
"""

import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import psutil
import trio

from otptorch.journal.causes import LostHost
from otptorch.net.sockets import peer_pid
from otptorch.net.streams import Stream
from otptorch.runtime.child import python_argv
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.network import loopback
from otptorch.runtime.reaper import KILL_SECONDS
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.timeouts import wait_awake

# A new interpreter can take this long to start from a busy shared file system.
_HELLO_SECONDS = 120.0
# A dismissed agent waits up to KILL_SECONDS for its processes to die, and only then exits.
_EXIT_SECONDS = KILL_SECONDS + 1


@asynccontextmanager
async def open_local_host(*, lease: float | None) -> AsyncIterator[Host]:
    """Start an agent on this machine, and end it with the block. Raises CannotStart if it does not greet us.

    The agent listens nowhere: its connection is a socket pair.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        # Not Trio's open_process, which forks on a thread that soon ends. The kernel would report the end of
        # that thread to the agent as the death of its parent.
        agent = subprocess.Popen(
            python_argv("otptorch.runtime.agent:main", theirs.fileno(), os.getpid()),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the controller, which stops things in order.
        )
        theirs.close()

        def has_ended() -> bool:
            return agent.poll() is not None

        host = Host(Stream(ours), controller_address=loopback(), lease=lease, local_agent=agent)
        try:
            with unwrapped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(host.serve)
                    await wait_awake(host.greeted, _HELLO_SECONDS)
                    if host.lost or not host.name:
                        raise CannotStart(host.lost or LostHost("its agent did not start"))
                    yield host
                    nursery.cancel_scope.cancel()
        finally:
            ours.close()
            await _wait_for_exit(has_ended, _EXIT_SECONDS)
            agent.kill()
            await _wait_for_exit(has_ended, 1)


class AdoptedAgent:
    """The agent at the other end of a Unix socket. It is an earlier controller's child, and not ours."""

    def __init__(self, stream: Stream) -> None:
        self._process = None
        with suppress(psutil.Error):
            self._process = psutil.Process(peer_pid(stream.socket))

    def send_signal(self, signum: int) -> None:
        if self._process and self._process.pid:  # Its pid is 0 if it is in another namespace.
            with suppress(psutil.Error):
                self._process.send_signal(signum)

    def has_ended(self) -> bool:
        with suppress(psutil.Error):
            return not self._process or self._process.status() == psutil.STATUS_ZOMBIE
        return True


@asynccontextmanager
async def releasing(hosts: Sequence[Host]) -> AsyncIterator[None]:
    """For hosts that an earlier controller has left: their agents are dismissed at the end of the block.

    An agent on this machine is waited for, and killed if it does not exit.
    """
    try:
        yield
    finally:
        for host in hosts:
            host.release()
        for host in hosts:
            if isinstance(host.local_agent, AdoptedAgent):
                await _wait_for_exit(host.local_agent.has_ended, _EXIT_SECONDS)
                host.local_agent.send_signal(signal.SIGKILL)


async def _wait_for_exit(has_ended: Callable[[], bool], seconds: float) -> None:
    """This is part of a clean-up, so it waits even if the caller has been cancelled."""
    with trio.move_on_after(seconds, shield=True):
        while not has_ended():
            await trio.sleep(0.002)
