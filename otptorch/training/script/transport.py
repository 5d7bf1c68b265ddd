"""TorchFT's checkpoint transport, on the channel that all heals use.

The donor serves only while its quorum waits for the heal, so the state cannot change under it.
"""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from torchft.checkpointing import CheckpointTransport

from otptorch.net.accept import Admit, ThreadedServer
from otptorch.net.sockets import listen
from otptorch.training.rank.devices import current_gpu, on_this_gpu
from otptorch.training.rank.quorum import Dissolved, Quorum
from otptorch.training.state.heal.channel import HealChannel, PackedState
from otptorch.training.state.heal.destination import Destination

# Both ends name this in their proofs of membership.
_OCCASION = b"script"


@dataclass
class _ServedState:
    """What one call of `send_checkpoint` gives to its joiners."""

    give: Callable[[HealChannel], None]
    channels: list[HealChannel] = field(default_factory=list)
    joiners_served: int = 0


class Transport(CheckpointTransport):  # type: ignore[misc]
    """Gives the state to joiners, or takes it from a donor, whenever TorchFT's Manager says so.

    A heal is known by its quorum and its step, so a joiner never gets the state of another. `seconds` bounds
    each wait, and `quorum` returns the current one.
    """

    def __init__(self, address: str, secret: bytes, seconds: float, quorum: Callable[[], Quorum]) -> None:
        # The bytes and the seconds of the last heal that we received, and how they came.
        self.last_received = (0, 0.0)
        self.last_path = "tcp"
        # Asked at each heal: where to receive in place, if that is safe now.
        self.destination: Callable[[], Destination | None] = lambda: None
        self._secret = secret
        self._seconds = seconds
        self._quorum = quorum
        # This guards the next two: the quorum and step of the latest heal, and its state until it ends.
        self._changed = threading.Condition()
        self._heal = (0, 0)
        self._served: _ServedState | None = None
        self._server = ThreadedServer(listen(address), self._serve, name="otptorch-donor")

    def metadata(self) -> str:
        """Our address, which TorchFT hands to a joiner's `recv_checkpoint`."""
        return f"{self._server.host} {self._server.port}"

    def shutdown(self, wait: bool = True) -> None:
        with self._changed:
            self._heal = (2**63, 0)  # This is later than any heal that a joiner still waits for.
            self._changed.notify_all()
        self._server.close()

    def send_checkpoint(
        self, dst_ranks: Sequence[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        """Serve the state until all of these joiners have it. Raises ConnectionError if one does not."""
        quorum = self._quorum()
        packed = PackedState(state_dict, current_gpu())
        served = _ServedState(on_this_gpu(lambda channel: channel.give(packed)))

        def is_done() -> bool:
            return served.joiners_served >= len(dst_ranks)

        quorum.on_dissolve(self._wake)
        with self._changed:
            self._heal = quorum.number, step
            self._served = served
            self._changed.notify_all()
            self._changed.wait_for(lambda: is_done() or quorum.is_dissolved, self._seconds)
            self._served = None
            for channel in served.channels:
                channel.cut()
        if is_done():
            return
        if quorum.is_dissolved:
            raise Dissolved
        raise ConnectionError(f"a joiner did not heal in {self._seconds:g} s; raise Timeouts.heal")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _serve(self, sock: socket.socket, admit: Admit) -> None:
        """On a joiner's own thread: have it prove itself, and give it the state of the heal that it names."""
        with closing(HealChannel(sock, self._secret)) as channel:
            channel.authenticate(_OCCASION, time.monotonic() + self._seconds, is_donor=True)
            admit()
            heal = channel.hear(tuple[int, int])
            with self._changed:
                self._changed.wait_for(lambda: self._heal >= heal, self._seconds)  # A joiner may be first.
                served = self._served
                if served is None or self._heal != heal:
                    return
                served.channels.append(channel)
            try:
                served.give(channel)
                with self._changed:
                    served.joiners_served += 1
            finally:
                with self._changed:
                    served.channels.remove(channel)
                    self._changed.notify_all()

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        quorum = self._quorum()
        began = time.monotonic()
        with closing(HealChannel.dial(metadata, self._secret)) as channel:
            quorum.on_dissolve(channel.cut)
            channel.authenticate(_OCCASION, began + self._seconds, is_donor=False)
            channel.tell((quorum.number, step))
            state = channel.take(self.destination())
        self.last_received = channel.count, time.monotonic() - began
        self.last_path = channel.transport
        return state
