"""A joiner's part in a loan: getting a state while the others train on."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from otptorch.runtime.link import ORDER_SECONDS, current_link
from otptorch.training.loop.algorithms import OuterOptimizer, Weights
from otptorch.training.protocol import messages
from otptorch.training.rank.channel import Channel
from otptorch.training.rank.loan import OCCASION, landing_for, load_bulk
from otptorch.training.rank.ranks import Ranks
from otptorch.training.rank.vitals import vitals
from otptorch.training.script.manager import Manager
from otptorch.training.settings import RankSettings
from otptorch.training.state.state import State

T = TypeVar("T")

_RETRY_SECONDS = 0.02


class Borrower:
    def __init__(
        self,
        settings: RankSettings,
        state: State,
        algorithm: Weights | OuterOptimizer,
        ranks: Ranks,
        manager: Manager,
    ) -> None:
        self._settings = settings
        self._state = state
        self._algorithm = algorithm
        self._ranks = ranks
        self._manager = manager
        self._link = current_link()
        self._asked_at = time.monotonic()
        self._channel: Channel | None = None
        # A sync cuts off the first copy that it meets. The second begins with a round, and is waited for.
        self._has_been_cut = self._is_admitted = False
        self._link.on(messages.DonorGone, self._cut)

    def _cut(self, _: messages.DonorGone) -> None:
        if self._channel:
            self._channel.cut()

    @vitals.waiting()
    def borrow(self) -> int | None:
        """How many steps into its round the state is, or None if we must heal at a sync after all."""
        deadline = self._asked_at + self._settings.timeouts.heal
        # Once we are admitted, a sync waits for us, and no donor will come to lend again.
        while not self._is_admitted and self._ranks.all(time.monotonic() < deadline)[0]:
            self._link.send(messages.FindDonor())
            donor = self._link.expect(messages.Donor, timeout=ORDER_SECONDS)
            if donor.replica is None:
                break
            with suppress(ConnectionError), ExitStack() as stack:
                return self._copy(donor.replica, donor.addresses[self._link.identity.rank], stack)
            time.sleep(_RETRY_SECONDS)
        return None

    def _on_all_ranks(self, work: Callable[[], T]) -> T:
        results = []
        with suppress(OSError):
            results.append(work())
        if not self._ranks.all(bool(results))[0]:
            raise ConnectionError("the loan broke off")
        return results[0]

    def _admit(self) -> None:
        if not self._is_admitted:
            self._is_admitted = True
            self._manager.enter()
            self._link.send(messages.Borrowing())
            # Had the others met without the donor, its step number could now stand for another state.
            if not self._link.expect(messages.Awaited, timeout=ORDER_SECONDS).has_donor:
                raise ConnectionError("the donor is gone")

    def _copy(self, donor: int, address: str, stack: ExitStack) -> int:
        def ask() -> Channel:
            self._channel = channel = stack.enter_context(
                closing(Channel.dial(address, self._settings.secret))
            )
            channel.authenticate(OCCASION, time.monotonic() + self._settings.timeouts.heal, is_donor=False)
            channel.tell((self._settings.replica, self._has_been_cut))
            channel.hear(bool)
            return channel

        channel, began = self._on_all_ranks(ask), time.monotonic()
        self._manager.invalidate()
        if self._has_been_cut:
            self._admit()
        self._has_been_cut = True
        bulk = self._on_all_ranks(lambda: channel.take(landing_for(self._state, self._algorithm)))
        self._admit()
        load_rest = load_bulk(self._state, self._algorithm, bulk)

        def ask_for_rest() -> tuple[dict[str, object], dict[str, int], int]:
            channel.tell(True)
            return channel.take()  # type: ignore[no-any-return]

        rest, counters, steps_into_round = self._on_all_ranks(ask_for_rest)
        if not self._ranks.agree_on(counters["step"], steps_into_round):
            raise ConnectionError("our ranks were lent different steps")
        load_rest(rest)
        self._manager.validate(counters)
        waited, seconds = began - self._asked_at, time.monotonic() - began
        step = self._state.progress.step
        self._link.send(messages.Healed(donor, step, channel.count, waited, seconds, channel.transport))
        return int(steps_into_round)
