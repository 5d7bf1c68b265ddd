"""A donor's part in a loan. Threads serve the joiners, and training stops only to look at its own state."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field

import torch

from otptorch.net.sockets import listen
from otptorch.runtime.link import current_link
from otptorch.training.loop.algorithms import OuterOptimizer, Weights
from otptorch.training.protocol import messages
from otptorch.training.rank.channel import Channel, Parcel
from otptorch.training.rank.devices import current_gpu, on_this_gpu
from otptorch.training.rank.loan import OCCASION, Loan
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.vitals import vitals
from otptorch.training.script.transport import STRANGERS_AT_ONCE, address_of
from otptorch.training.settings import RankSettings
from otptorch.training.state.state import State

# A sync may be waiting for this very joiner, so one that asks during a sync is soon sent away to think again.
_SYNC_PATIENCE = 0.25


def _side_stream(gpu: int | None) -> AbstractContextManager[object]:
    """On the default stream, copies to the host would take turns with training."""
    return nullcontext() if gpu is None else torch.cuda.stream(torch.cuda.Stream(gpu))


@dataclass(eq=False)
class _Borrower:
    channel: Channel
    # Whether the next sync is to wait for it.
    is_awaited: bool
    is_asking: bool = True
    is_cancelled: bool = False
    loan: Loan | None = None
    bulk: Future[Parcel] | None = None
    rest: Parcel | None = None
    news: threading.Event = field(default_factory=threading.Event)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.channel.cut()
        self.news.set()


class Lender:
    def __init__(
        self,
        settings: RankSettings,
        state: State,
        algorithm: Weights | OuterOptimizer,
        ranks: Ranks,
        counters: Callable[[], dict[str, int]],
    ) -> None:
        self._settings = settings
        self._state = state
        self._algorithm = algorithm
        self._ranks = ranks
        self._counters = counters
        self._gpu = current_gpu()
        self._is_syncing = True
        self._borrowers: dict[int, _Borrower] = {}
        self._lock = threading.Lock()
        self._copier = ThreadPoolExecutor(1, "otptorch-snapshot")
        self._copies: list[Future[Parcel]] = []
        link = current_link()
        self._listener = listen(link.identity.address)
        threading.Thread(target=on_this_gpu(self._accept), name="otptorch-lender", daemon=True).start()
        link.send(messages.Lends(address_of(self._listener)))

    def between_steps(self, steps_into_round: int) -> None:
        self._is_syncing = False
        with self._lock:
            asking = {replica: each for replica, each in self._borrowers.items() if each.is_asking}
        # Every rank must lend from the same step, and a joiner's ranks do not all ask at once.
        replicas = range(self._settings.replicas or 1)
        for replica, is_due in enumerate(self._ranks.all(*(replica in asking for replica in replicas))):
            if is_due and asking[replica].loan:
                self._give_rest(asking[replica], steps_into_round)
            elif is_due:
                self._give_bulk(asking[replica])

    def before_update(self) -> None:
        """The snapshot was taken beside the forward and backward passes, and is nearly always ready."""
        if self._copies:
            with vitals.slow(None):
                wait(self._copies)
            self._copies = []

    def before_sync(self) -> None:
        """A sync changes what was lent. Only a joiner that it will wait for may go on copying."""
        self._is_syncing = True
        for borrower in self._debtors():
            if not borrower.is_awaited:
                borrower.cancel()
            elif borrower.rest is None:
                self._give_rest(borrower, self._settings.sync.every)

    def recall(self) -> None:
        """Call it before the synced state changes."""
        self.before_update()
        for borrower in self._debtors():
            borrower.cancel()

    def _debtors(self) -> list[_Borrower]:
        with self._lock:
            return [borrower for borrower in self._borrowers.values() if borrower.loan]

    def _give_bulk(self, borrower: _Borrower) -> None:
        borrower.is_asking, borrower.loan = False, (loan := Loan(self._state, self._algorithm))
        self._copies.append(copy := self._copier.submit(on_this_gpu(self._snapshot), loan))
        borrower.bulk = copy
        borrower.news.set()

    def _snapshot(self, loan: Loan) -> Parcel:
        with _side_stream(self._gpu):
            return Parcel(loan.bulk(), self._gpu)

    def _give_rest(self, borrower: _Borrower, steps_into_round: int) -> None:
        assert borrower.loan is not None
        borrower.is_asking = False
        borrower.rest = Parcel((borrower.loan.rest(), self._counters(), steps_into_round), self._gpu)
        borrower.news.set()

    def _accept(self) -> None:
        room = threading.Semaphore((self._settings.replicas or 1) + STRANGERS_AT_ONCE)

        def serve(sock: socket.socket) -> None:
            try:
                with suppress(OSError), sock, closing(Channel(sock, self._settings.secret)) as channel:
                    self._serve(channel)
            finally:
                room.release()

        while room.acquire():
            try:
                sock, _ = self._listener.accept()
            except OSError:  # Such as having no descriptor to spare. The connection waits.
                room.release()
                time.sleep(_SYNC_PATIENCE)
                continue
            threading.Thread(
                target=on_this_gpu(serve), args=[sock], name="otptorch-donor", daemon=True
            ).start()

    def _serve(self, channel: Channel) -> None:
        channel.authenticate(OCCASION, time.monotonic() + self._settings.timeouts.heal, is_donor=True)
        replica, is_awaited = channel.hear(tuple[int, bool])
        borrower = _Borrower(channel, is_awaited)
        with self._lock:
            if earlier := self._borrowers.get(replica):
                earlier.cancel()
            self._borrowers[replica] = borrower
        try:
            with _side_stream(self._gpu):
                self._lend(borrower)
        finally:
            with self._lock:
                if self._borrowers.get(replica) is borrower:
                    del self._borrowers[replica]

    def _lend(self, borrower: _Borrower) -> None:
        channel = borrower.channel
        while not borrower.news.wait(_SYNC_PATIENCE):
            if self._is_syncing or time.monotonic() > channel.deadline:
                return
        if borrower.is_cancelled or borrower.bulk is None:
            return
        channel.tell(True)
        channel.give(borrower.bulk.result())
        borrower.bulk, borrower.is_awaited = None, True
        channel.hear(bool)  # It has joined the roster.
        borrower.news.clear()
        if borrower.rest is None and not borrower.is_cancelled:
            borrower.is_asking = True
            borrower.news.wait(channel.deadline - time.monotonic())
        if borrower.rest:
            channel.give(borrower.rest)
