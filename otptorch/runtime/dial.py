"""The start of an agent that a scheduler runs: it reads its credentials, and dials its controller."""

import os
import secrets
import ssl
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.sockets import connect
from otptorch.net.streams import Stream
from otptorch.runtime import agent, network
from otptorch.runtime.credentials import Credentials, Greeting, Reply, hear, software, tell
from otptorch.runtime.watched import AgentConnection

_DIAL_SECONDS = 60.0
_RENEW_SECONDS = 4.0
_AMD_DRIVER = Path("/dev/kfd")


class TurnedAway(Exception):
    """The controller has gone, or does not want this agent. No retry can help."""


class Dialler:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._name = secrets.token_hex(16)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._context.minimum_version, self._context.check_hostname = ssl.TLSVersion.TLSv1_3, False
        self._context.load_verify_locations(cadata=credentials.certificate)

    async def connect(self) -> Stream:
        problem = "no answer"
        with trio.move_on_after(_DIAL_SECONDS):
            while True:
                try:
                    with trio.move_on_after(HANDSHAKE_SECONDS):
                        return await self._greet(renews=False)
                except OSError as error:
                    problem = str(error)
                await trio.sleep(0.5)
        raise TurnedAway(f"{problem}. Set address= to one that hosts can reach, and open its port=")

    async def keep_lease(self, connection: AgentConnection) -> None:
        """After a cut, TCP may wait as long again before it resends. A new connection passes at once."""

        async def renew() -> None:
            # A firewall's refusal looks like the controller's end, so only the lease decides that.
            with suppress(OSError, TurnedAway), trio.move_on_after(_RENEW_SECONDS):
                (await self._greet(renews=True)).close()
                connection.renew()

        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(connection.tick)
                if connection.silence > 2 * connection.tick:
                    nursery.start_soon(renew)

    async def _greet(self, *, renews: bool) -> Stream:
        try:
            stream = Stream(await connect((self._credentials.address, self._credentials.port)))
        except ConnectionRefusedError:
            raise TurnedAway("nothing listens there, so the controller has gone") from None
        with ExitStack() as on_failure:
            on_failure.callback(stream.close)
            try:
                await stream.start_tls(self._context, server_side=False)
            except ssl.SSLCertVerificationError:
                raise TurnedAway("what listens there is not this job's controller") from None
            await tell(stream, Greeting(self._credentials.token, software(), self._name, renews))
            if refusal := msgspec.json.decode(await hear(stream), type=Reply).refusal:
                raise TurnedAway(refusal)
            on_failure.pop_all()
        return stream


def _settle_gpu_variables() -> None:
    """Slurm may name the same devices for both ROCr and HIP, but HIP counts within what ROCr leaves."""
    if (granted := os.environ.get("ROCR_VISIBLE_DEVICES")) and _AMD_DRIVER.exists():
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            if os.environ.get(name) == granted:
                del os.environ[name]


async def _main(credentials: Credentials) -> None:
    dialler = Dialler(credentials)
    # Before the dial: a host that lacks the interface must say so, and not pass for a silent one.
    chosen = network.address_of(credentials.interface) if credentials.interface else None
    stream = await dialler.connect()
    address = chosen or stream.socket.getsockname()[0]
    await agent.run(stream, address, dialler.keep_lease, is_guess=chosen is None)


def main(path: str) -> None:
    """`path` is a private file, or "-" for standard input."""
    line = sys.stdin.buffer.readline() if path == "-" else Path(path).read_bytes()
    credentials = msgspec.json.decode(line, type=Credentials)
    _settle_gpu_variables()
    try:
        agent.live(partial(_main, credentials))
    except (TurnedAway, LookupError) as error:
        where = f"{credentials.address}, port {credentials.port}"
        sys.exit(f"otptorch's agent on {network.host_name()} cannot join the controller at {where}: {error}")
