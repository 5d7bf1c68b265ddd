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
from otptorch.runtime.credentials import Credentials, Greeting, Reply, hear, software, tell, trusting
from otptorch.runtime.takeover.uplink import Uplink

_DIAL_SECONDS = 60.0
# The limit on one try to renew the lease. Tries overlap, since a new one begins at each tick.
_RENEW_SECONDS = 4.0
_AMD_DRIVER = Path("/dev/kfd")


class AgentRefused(Exception):
    """The controller has gone, or does not want this agent. No retry can help."""


class _Unwanted(AgentRefused):
    """The controller itself has refused, which shows that it lives."""


class Dialler:
    """Makes an agent's connections to its controller, and trusts only the certificate in `credentials`."""

    def __init__(self, credentials: Credentials, name: str = "") -> None:
        self._credentials = credentials
        self._name = name or secrets.token_hex(16)
        self._context = trusting(credentials.certificate)

    async def connect(self) -> Stream:
        """Dial until the controller admits us. Raises AgentRefused if it will not, or after a minute."""
        problem = "no answer"
        with trio.move_on_after(_DIAL_SECONDS):
            while True:
                try:
                    with trio.move_on_after(HANDSHAKE_SECONDS):
                        return await self._greet(renews=False)
                except OSError as error:
                    problem = str(error)
                await trio.sleep(0.5)
        raise AgentRefused(f"{problem}. Set address= to one that hosts can reach, and open its port=")

    async def keep_lease(self, uplink: Uplink) -> None:
        """While the connection is silent, renew its lease over new connections.

        After a cut in the network, TCP may wait as long again before it resends, but a new connection gets
        through at once.
        """

        async def renew() -> None:
            connection = uplink.connection
            dialler = self
            if uplink.redirect:
                credentials = msgspec.json.decode(uplink.redirect.credentials, type=Credentials)
                dialler = Dialler(credentials, uplink.redirect.agent)
            # A firewall's refusal looks like the controller's end, so only the lease decides that.
            with suppress(OSError, AgentRefused), trio.move_on_after(_RENEW_SECONDS):
                try:
                    (await dialler._greet(renews=True)).close()
                    connection.renew()
                except _Unwanted:
                    # The controller has replaced this host, so there is no point in waiting for another
                    # controller.
                    if uplink.outlives_controller and uplink.connection is connection:
                        uplink.disown()

        async with trio.open_nursery() as nursery:
            while True:
                await trio.sleep(uplink.connection.tick)
                if uplink.awaits_successor or uplink.connection.silence > 2 * uplink.connection.tick:
                    nursery.start_soon(renew)

    async def _greet(self, *, renews: bool) -> Stream:
        """Connect and be admitted, once. Raises AgentRefused, or OSError if another try may succeed."""
        try:
            stream = Stream(await connect((self._credentials.address, self._credentials.port)))
        except ConnectionRefusedError:
            raise AgentRefused("nothing listens there, so the controller has gone") from None
        with ExitStack() as on_failure:
            on_failure.callback(stream.close)
            try:
                await stream.start_tls(self._context, server_side=False)
            except ssl.SSLCertVerificationError:
                raise AgentRefused("what listens there is not this job's controller") from None
            await tell(stream, Greeting(self._credentials.token, software(), self._name, renews))
            refusal = msgspec.json.decode(await hear(stream), type=Reply).refusal
            if refusal:
                raise _Unwanted(refusal)
            on_failure.pop_all()
        return stream


def _settle_gpu_variables() -> None:
    """Drop HIP's lists of devices if they only repeat ROCr's.

    Slurm may name the same devices for both, but HIP numbers only those that ROCr leaves visible.
    """
    granted = os.environ.get("ROCR_VISIBLE_DEVICES")
    if granted and _AMD_DRIVER.exists():
        for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            if os.environ.get(name) == granted:
                del os.environ[name]


async def _main(credentials: Credentials, launcher_pid: int | None) -> None:
    dialler = Dialler(credentials)
    # We look before we dial. A host that lacks the interface must say so, and not just seem silent.
    chosen = network.address_of(credentials.interface) if credentials.interface else None
    stream = await dialler.connect()
    address = credentials.own_address or chosen or stream.socket.getsockname()[0]
    await agent.run(stream, address, dialler.keep_lease, is_guess=chosen is None, parent_pid=launcher_pid)


def main(path: str, launcher_pid: int | None = None) -> None:
    """`path` is a private file, or "-" for standard input. The agent ends with its launcher, if any."""
    line = sys.stdin.buffer.readline() if path == "-" else Path(path).read_bytes()
    credentials = msgspec.json.decode(line, type=Credentials)
    _settle_gpu_variables()
    try:
        agent.run_as_agent(partial(_main, credentials, launcher_pid))
    except (AgentRefused, LookupError) as error:
        where = f"{credentials.address}, port {credentials.port}"
        sys.exit(f"otptorch's agent on {network.host_name()} cannot join the controller at {where}: {error}")
