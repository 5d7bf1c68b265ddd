"""How a new controller and an agent that has outlived the last one find, and come to trust, each other.

The agent listens, since it cannot know on which host the next controller will be, and may not see the run
folder. Its first controller has written its address and its token there. Then:

1. The controller sends the token's digest. Whoever lacks that gets not one byte from the agent.
2. They start TLS, with the controller as the server. The agent trusts only the run's own certificate.
3. The agent sends the token, which shows that it is that agent, and no stranger on the same port.
4. The controller sends its term. The agent takes it only if that is above every term that it has seen.
"""

import hmac
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress

import msgspec
import trio

from otptorch.net.accept import Admit, serve_in_tasks
from otptorch.net.frames import FrameError
from otptorch.net.sockets import connect, listen, listen_unix
from otptorch.net.streams import Stream
from otptorch.runtime import wire
from otptorch.runtime.credentials import hear, tell, token_digest, trusting
from otptorch.runtime.takeover.ledger import settled_term

_LOOK_SECONDS = 1.0


class _Token(msgspec.Struct):
    token: str


class _TermNumber(msgspec.Struct):
    term: int


async def reach(agent: wire.Listening, context: ssl.SSLContext, term: int) -> Stream:
    """The controller's side. Raises OSError if the agent is not there. The caller bounds the wait."""
    address = (agent.address, agent.port) if agent.port else agent.address
    stream = Stream(await connect(address))
    with ExitStack() as on_failure:
        on_failure.callback(stream.close)
        await stream.send(token_digest(agent.token))
        await stream.start_tls(context, server_side=True)
        try:
            answer = msgspec.json.decode(await hear(stream), type=_Token)
        except (FrameError, msgspec.DecodeError):
            answer = _Token("")
        if not hmac.compare_digest(token_digest(answer.token), token_digest(agent.token)):
            raise ConnectionRefusedError("what listens there is not its agent")
        await tell(stream, _TermNumber(term))
        on_failure.pop_all()
    return stream


class SuccessorListener:
    """The agent's side. It listens on `address`, or with None only for controllers on this machine."""

    def __init__(self, order: wire.Outlive, address: str | None) -> None:
        self._order = order
        self._term = order.term
        self._context = trusting(order.certificate)
        token = secrets.token_urlsafe(32)
        if address:
            self._listener = listen(address)
            self.contact = wire.Listening(order.id, address, self._listener.getsockname()[1], token)
        else:
            name = f"otptorch-{secrets.token_hex(16)}"
            self._listener = listen_unix(name)
            self.contact = wire.Listening(order.id, name, 0, token)

    async def serve(self, switch: Callable[[Stream], None]) -> None:
        """Call `switch` with the connection of each controller that takes over."""

        async def greet(sock: socket.socket, admit: Admit) -> None:
            with ExitStack() as unless_kept:
                unless_kept.callback(sock.close)
                stream = Stream(sock)
                unless_kept.callback(stream.close)
                with suppress(FrameError, msgspec.DecodeError):
                    if await self._is_successor(stream, admit):
                        switch(stream)
                        unless_kept.pop_all()

        await serve_in_tasks(self._listener, greet)

    async def _is_successor(self, stream: Stream, admit: Admit) -> bool:
        """The agent's half of the four steps above. If the controller passes, its term is now the newest."""
        expected = token_digest(self.contact.token)
        if not hmac.compare_digest(await stream.receive_exactly(len(expected)), expected):
            return False
        await stream.start_tls(self._context, server_side=False)
        await tell(stream, _Token(self.contact.token))
        term = msgspec.json.decode(await hear(stream), type=_TermNumber).term
        if term <= self._term:
            return False
        self._term = term
        return True

    async def wait_until_abandoned(self, quiet_for: Callable[[], float]) -> None:
        """Returns once no controller has been heard for too long, or one has taken over without this agent.

        `quiet_for` gives the seconds since the last was heard. Only an agent that sees the run folder can
        find out that it was left out.
        """

        async def watch_ledger() -> None:
            term = 0
            while term <= self._term:
                await trio.sleep(_LOOK_SECONDS)
                if quiet_for() > 2 * _LOOK_SECONDS:
                    term = await trio.to_thread.run_sync(settled_term, folder, abandon_on_cancel=True)
            nursery.cancel_scope.cancel()

        folder = self._order.ledger
        async with trio.open_nursery() as nursery:
            # It is a task of its own, so that a file system that hangs cannot keep us beyond our time.
            nursery.start_soon(watch_ledger)
            # We count in turns and not by the clock, so that a pause of our own is not taken for silence.
            silence = 0.0
            while silence < self._order.patience:
                await trio.sleep(_LOOK_SECONDS)
                silence = min(silence + _LOOK_SECONDS, quiet_for())
            nursery.cancel_scope.cancel()
