"""TorchFT's checkpoint transport, on a Channel.

The donor serves only while its quorum waits for the heal, so the state cannot change under it.
"""

import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

from torchft.checkpointing import CheckpointTransport

from otptorch.net.sockets import listen
from otptorch.training.rank.channel import Channel, Parcel
from otptorch.training.rank.devices import current_gpu, on_this_gpu
from otptorch.training.rank.quorum import Dissolved, Quorum
from otptorch.training.state.landing import Landing

STRANGERS_AT_ONCE = 32


def address_of(listener: socket.socket) -> str:
    return "{} {}".format(*listener.getsockname())


class Transport(CheckpointTransport):  # type: ignore[misc]
    def __init__(self, address: str, secret: bytes, seconds: float, epoch: Callable[[], Quorum]) -> None:
        self.last_received = (0, 0.0)  # Bytes and seconds.
        self.last_path = "tcp"
        # Asked at each heal: where to receive in place, if that is safe now.
        self.landing: Callable[[], Landing | None] = lambda: None
        self._listener = listen(address)
        self._secret = secret
        self._seconds = seconds
        self._epoch = epoch

    def metadata(self) -> str:
        return address_of(self._listener)

    def shutdown(self, wait: bool = True) -> None:
        self._listener.close()

    def send_checkpoint(
        self, dst_ranks: Sequence[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        epoch, deadline = self._epoch(), time.monotonic() + self._seconds
        parcel = Parcel(state_dict, current_gpu())
        served: list[Channel] = []
        room = threading.Semaphore(len(dst_ranks) + STRANGERS_AT_ONCE)
        channels: list[Channel] = []
        bell, ringer = socket.socketpair()

        def ring() -> None:
            with suppress(OSError):
                ringer.send(b"!")

        def serve(channel: Channel) -> None:
            with suppress(OSError), closing(channel):
                channel.authenticate(b"%d %d" % (epoch.number, step), deadline, is_donor=True)
                channel.give(parcel)
                served.append(channel)
            room.release()
            ring()

        epoch.on_dissolve(ring)
        with bell, ringer, selectors.PollSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(bell, selectors.EVENT_READ)
            try:
                while len(served) < len(dst_ranks):
                    if epoch.is_dissolved:
                        raise Dissolved
                    if (
                        not (ready := selector.select(deadline - time.monotonic()))
                        or time.monotonic() > deadline
                    ):
                        raise ConnectionError(
                            f"a joiner did not heal in {self._seconds:g} s; raise Timeouts.heal"
                        )
                    if any(key.fileobj is bell for key, _ in ready):
                        bell.recv(1024)
                    elif room.acquire(timeout=0.1):
                        channel = Channel(self._listener.accept()[0], self._secret)
                        channels = [*(other for other in channels if other.socket.fileno() >= 0), channel]
                        threading.Thread(
                            target=on_this_gpu(serve), args=[channel], name="otptorch-donor", daemon=True
                        ).start()
            finally:
                for channel in channels:
                    channel.cut()

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        epoch, start = self._epoch(), time.monotonic()
        with closing(Channel.dial(metadata, self._secret)) as channel:
            epoch.on_dissolve(channel.cut)
            channel.authenticate(b"%d %d" % (epoch.number, step), start + self._seconds, is_donor=False)
            state = channel.take(self.landing())
        self.last_received = channel.count, time.monotonic() - start
        self.last_path = channel.transport
        return state
