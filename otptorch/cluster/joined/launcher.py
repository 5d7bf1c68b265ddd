"""A host's side of the rendezvous: it joins the controller, and starts an agent for each allocation.

The controller's own host joins in the same way, from a task in the controller.
"""

import os
import socket
import ssl
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import cast

import msgspec
import trio

from otptorch.cluster.joined import secret
from otptorch.cluster.joined.protocol import (
    Farewell,
    FromLauncher,
    HostOffer,
    Leaving,
    StartAgent,
    ToLauncher,
    prove_secret,
)
from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.sockets import connect
from otptorch.net.streams import Stream
from otptorch.runtime import wire
from otptorch.runtime.child import DISMISS_SIGNAL, python_argv
from otptorch.runtime.connection import LeasedConnection
from otptorch.runtime.credentials import Credentials, tell
from otptorch.runtime.reaper import KILL_SECONDS

_RETRY_SECONDS = 0.25
# A file that the controller has just made can take this long to show in a shared home.
_SECRET_SECONDS = 60.0
# How long a host that has lost the controller tries to reach it again.
_RECONNECT_SECONDS = 120.0
# Hosts that were started together connect within this time, so a wait is told only if it lasts longer.
_QUIET_SECONDS = 3.0
_NO_SECRET = f"This host has no secret. {secret.HOW_TO_SHARE}"


class _TurnedAway(Exception):
    """This host cannot join, and trying again would not help."""

    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.farewell = Farewell(status, why)


class JoiningHost:
    """Offers this host to the controller at `endpoint`, a name or an address with a port.

    `known_secret` is None if the secret is to come from its file. `address` is where other hosts are to reach
    this one, if the user chose that. `say` shows the user a line.
    """

    def __init__(
        self,
        endpoint: tuple[str, int],
        offer: HostOffer,
        *,
        known_secret: bytes | None,
        address: str | None,
        join_timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._where = f"{endpoint[0]}, port {endpoint[1]}"
        self._offer = offer
        self._secret = known_secret
        self._address = address
        self._say = say
        self._join_timeout = join_timeout
        self._secret_missed_at: float | None = None
        self._has_joined = False
        self._is_leaving = False
        self._connection: LeasedConnection[ToLauncher, FromLauncher] | None = None
        self._agent: trio.Process | None = None
        # Only the newest order matters: an earlier one is for an allocation that has ended.
        self._next_credentials: Credentials | None = None
        self._ordered = trio.Event()

    async def run(self) -> Farewell:
        """Serve the controller until it ends the job, or is lost. No agent is left when this returns."""
        deadline = trio.current_time() + self._join_timeout
        while True:
            try:
                stream = await self._connect(deadline)
            except _TurnedAway as refusal:
                return refusal.farewell
            answer = await self._serve(stream)
            if isinstance(answer, Farewell):
                return answer
            if answer:  # We had joined, so the wait to join again starts now.
                deadline = trio.current_time() + min(self._join_timeout, _RECONNECT_SECONDS)
            await trio.sleep(_RETRY_SECONDS)

    async def leave(self, signum: int, grace: float) -> None:
        """Have this host's ranks get the signal, and wait a bounded time for them to end."""
        self._is_leaving = True
        if self._connection and self._agent:
            self._connection.send(Leaving(signum))
            with trio.move_on_after(grace + KILL_SECONDS):
                await self._agent.wait()

    async def _connect(self, deadline: float) -> Stream:
        """Dial until the controller has our offer. It may not have started yet, nor its name resolve."""
        tell_at = trio.current_time() + _QUIET_SECONDS
        problem = "no answer"
        while trio.current_time() < deadline:
            try:
                with trio.move_on_after(HANDSHAKE_SECONDS):
                    return await self._dial()
            except OSError as error:
                if self._has_joined and isinstance(error, ConnectionRefusedError):
                    raise _TurnedAway(1, f"The controller at {self._where} has gone.") from None
                problem = error.strerror or str(error)
            if trio.current_time() > tell_at and self._secret_missed_at is None:
                tell_at = deadline
                self._say(f"waiting for the controller at {self._where}: {problem}")
            await trio.sleep(_RETRY_SECONDS)
        if self._secret_missed_at is not None and self._secret is None:
            raise _TurnedAway(2, _NO_SECRET)
        raise _TurnedAway(
            1,
            f"No controller answers at {self._where} ({problem}). Run the same command on that host, with an "
            "address that this one can reach. To wait longer, give --rdzv-conf join_timeout=SECONDS.",
        )

    async def _dial(self) -> Stream:
        """Connect, exchange proofs of the secret, and offer this host."""
        stream = Stream(await self._open_socket())
        with ExitStack() as on_failure:
            on_failure.callback(stream.close)
            # The certificate is checked by the proof of the secret, which covers it.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            await stream.start_tls(context, server_side=False)
            certificate = cast(ssl.SSLSocket, stream.socket).getpeercert(binary_form=True) or b""
            try:
                await prove_secret(stream, self._find_secret(), certificate, dialled=True)
            except PermissionError:
                raise _TurnedAway(
                    2,
                    f"This host's secret is not that of the controller at {self._where}. "
                    + secret.HOW_TO_SHARE,
                ) from None
            await tell(stream, self._offer)
            on_failure.pop_all()
        return stream

    async def _open_socket(self) -> socket.socket:
        """Try each of the name's addresses. All but the last share half of the handshake's time."""
        name, port = self._endpoint
        *others, last = await trio.socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
        for entry in others:
            with suppress(OSError), trio.move_on_after(HANDSHAKE_SECONDS / 2 / len(others)):
                return await connect((str(entry[4][0]), port))
        return await connect((str(last[4][0]), port))

    def _find_secret(self) -> bytes:
        """The user's secret. Raises FileNotFoundError while its file may yet appear, and then _TurnedAway.

        The file is looked for only once the controller answers, since the controller is who makes it.
        """
        self._secret = self._secret or secret.read_file()
        if self._secret:
            return self._secret
        if self._secret_missed_at is None:
            self._secret_missed_at = trio.current_time()
            self._say(f"waiting for a secret to show the controller. {secret.HOW_TO_SHARE}")
        if trio.current_time() - self._secret_missed_at > _SECRET_SECONDS:
            raise _TurnedAway(2, _NO_SECRET)
        raise FileNotFoundError("this host has no secret")

    async def _serve(self, stream: Stream) -> Farewell | wire.Welcome | None:
        """Follow orders until the connection ends. Returns its Farewell, or else its Welcome, if any."""
        answer: Farewell | wire.Welcome | None = None
        connection = LeasedConnection[ToLauncher, FromLauncher](
            stream, msgspec.msgpack.Decoder(ToLauncher).decode
        )
        connection.set_lease(HANDSHAKE_SECONDS)

        def hear(message: ToLauncher) -> None:
            nonlocal answer
            match message:
                case wire.Welcome(lease):
                    answer = message
                    self._has_joined = True
                    connection.set_lease(lease)
                    self._say(f"joined the controller at {self._where}, which keeps the journal")
                case StartAgent(credentials) if not self._is_leaving:
                    self._next_credentials = msgspec.structs.replace(credentials, own_address=self._address)
                    self._ordered.set()
                case Farewell():
                    answer = message
                    nursery.cancel_scope.cancel()

        self._connection = connection
        self._next_credentials = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._start_agents)
                await connection.serve(hear)
                nursery.cancel_scope.cancel()
        finally:
            self._connection = None
            await self._end_agent()
        return answer

    async def _start_agents(self) -> None:
        """Replace this host's agent each time that the controller asks for one."""
        while True:
            await self._ordered.wait()
            self._ordered = trio.Event()
            await self._end_agent()
            if self._next_credentials:
                await self._start_agent(self._next_credentials)

    async def _start_agent(self, credentials: Credentials) -> None:
        with trio.CancelScope(shield=True):
            self._agent = await trio.lowlevel.open_process(
                python_argv("otptorch.runtime.dial:main", "-", os.getpid()),
                stdin=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for this launcher, which stops things in order.
            )
            stdin = cast(trio.abc.SendStream, self._agent.stdin)
            async with stdin:
                with suppress(trio.BrokenResourceError):
                    await stdin.send_all(msgspec.json.encode(credentials) + b"\n")

    async def _end_agent(self) -> None:
        """Have the agent kill its processes and exit, if it has not already."""
        agent = self._agent
        if agent is None:
            return
        # We repeat the signal, because an agent that is still dialling takes no notice of it.
        with trio.move_on_after(KILL_SECONDS + 1, shield=True):
            while agent.returncode is None:
                agent.send_signal(DISMISS_SIGNAL)
                with trio.move_on_after(_RETRY_SECONDS):
                    await agent.wait()
        agent.kill()
        self._agent = None
