"""A donor's side of a heal. The main thread says what to give, and a thread for each joiner sends it."""

import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass

from otptorch.net.accept import Admit, ThreadedServer
from otptorch.net.sockets import listen
from otptorch.runtime.link import current_link
from otptorch.training.rank.devices import current_gpu, on_this_gpu, side_stream
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings
from otptorch.training.state.heal.channel import HealChannel, PackedState
from otptorch.training.state.heal.parts import DonatedState
from otptorch.training.state.state import State

# Both ends name this in their proofs of membership.
OCCASION = b"replica"


@dataclass(eq=False)
class _Donation:
    """One heal, from the main thread's order to give until its joiner has both parts or has gone."""

    donated: DonatedState
    bulk: Future[PackedState]
    rest: PackedState | None = None
    # The connection to the joiner, once that has come.
    channel: HealChannel | None = None


class Donor:
    """One rank's server of heals, at `address`. Only the main thread may call its methods.

    A heal is known by the number that the roster gave it. Its joiner may connect before or after the main
    thread has been told of it.
    """

    def __init__(self, settings: RankSettings, state: State) -> None:
        self._settings = settings
        self._state = state
        self._gpu = current_gpu()
        self._copier = ThreadPoolExecutor(1, "otptorch-copier")
        self._copies: list[Future[PackedState]] = []
        # It guards the donations, which are known by the roster's numbers for their heals. Those only grow.
        self._changed = threading.Condition()
        self._donations: dict[int, _Donation] = {}
        self._cancelled_up_to = 0
        listener = listen(current_link().identity.address)
        self._server = ThreadedServer(listener, on_this_gpu(self._serve), name="otptorch-donor")
        self.address = f"{self._server.host} {self._server.port}"

    def give_bulk(self, number: int, *, trains_on: bool, lends: bool = False) -> None:
        """Offer the first part of this heal. Any copy that it needs is made beside the step."""
        donated = DonatedState(self._state, trains_on=trains_on, lends=lends)
        bulk = self._copier.submit(on_this_gpu(self._pack_bulk), donated)
        self._copies.append(bulk)
        with self._changed:
            self._donations[number] = _Donation(donated, bulk)
            self._changed.notify_all()

    def _pack_bulk(self, donated: DonatedState) -> PackedState:
        """In the copier's thread. On a GPU it has a stream of its own, so as not to queue behind the step."""
        with side_stream():
            return PackedState(donated.bulk(), self._gpu)

    def give_rest(
        self, number: int, *, trains_on: bool, repeats_turn: bool = False, is_mid_turn: bool = False
    ) -> None:
        """Offer the second part of this heal, as the state is now."""
        donation = self._donations.get(number)
        if donation is None:  # Its joiner has given up.
            return
        rest = PackedState(
            donation.donated.rest(trains_on=trains_on, repeats_turn=repeats_turn, is_mid_turn=is_mid_turn),
            self._gpu,
        )
        with self._changed:
            donation.rest = rest
            self._changed.notify_all()

    def before_update(self) -> None:
        """Wait for copies of the optimizer. They ran beside the forward and backward passes."""
        copies, self._copies = self._copies, []
        if not all(copy.done() for copy in copies):
            with vitals.slow(None):
                wait(copies)
        for copy in copies:
            copy.result()

    def cancel(self) -> None:
        """Make every heal that is under way fail, because what it reads is about to change."""
        self.before_update()
        with self._changed:
            for number, donation in self._donations.items():
                self._cancelled_up_to = max(self._cancelled_up_to, number)
                if donation.channel:
                    donation.channel.cut()
            self._donations.clear()
            self._changed.notify_all()

    def close(self) -> None:
        self.cancel()
        with self._changed:
            self._cancelled_up_to = 2**63  # This frees the threads that wait for a heal that is yet to come.
            self._changed.notify_all()
        self._server.close()

    def _serve(self, sock: socket.socket, admit: Admit) -> None:
        """In a connection's own thread: check that it is from this job, and serve the heal that it names."""
        with closing(HealChannel(sock, self._settings.secret)) as channel:
            channel.authenticate(OCCASION, time.monotonic() + self._settings.timeouts.heal, is_donor=True)
            admit()
            number = channel.hear(int)
            try:
                with side_stream():
                    self._send(number, channel)
            finally:
                with self._changed:
                    self._donations.pop(number, None)

    def _send(self, number: int, channel: HealChannel) -> None:
        """Send each part as the main thread offers it. If one never comes, the joiner sees the connection
        end.
        """

        def is_cancelled() -> bool:
            return number <= self._cancelled_up_to

        with self._changed:
            # The joiner may come before the main thread has read the roster's notice.
            seconds = channel.deadline - time.monotonic()
            self._changed.wait_for(lambda: number in self._donations or is_cancelled(), seconds)
            donation = self._donations.get(number)
            if donation is None:
                return
            donation.channel = channel
        if donation.bulk.exception():  # The main thread raises it.
            return
        channel.tell(True)
        channel.give(donation.bulk.result())
        with self._changed:
            seconds = channel.deadline - time.monotonic()
            self._changed.wait_for(lambda: donation.rest or is_cancelled(), seconds)
        if donation.rest:
            channel.give(donation.rest)
