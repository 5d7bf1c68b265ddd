"""A joiner's side of a heal: fetching its two parts from the donor's rank of the same number, and loading."""

import threading
import time
from contextlib import suppress
from typing import Any

from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages
from otptorch.training.protocol.actions import Loaded
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings
from otptorch.training.state.heal import parts
from otptorch.training.state.heal.channel import HealChannel
from otptorch.training.state.heal.destination import Destination
from otptorch.training.state.heal.donor import OCCASION
from otptorch.training.state.state import State


class Joiner:
    """One heal. The fetches return whether their part has arrived. `close` it, however it went."""

    def __init__(self, settings: RankSettings, state: State, heal: messages.Heal) -> None:
        self.heal = heal
        self._settings = settings
        self._state = state
        self._destination = Destination(None)
        self._parts: dict[str, Any] = {}
        # When the donor began to send, and when the rest had come.
        self._began = 0.0
        self._ended = 0.0
        # The link's thread cuts the channel, and may try before there is one.
        self._cutting = threading.Lock()
        self._channel: HealChannel | None = None
        self._is_cut = False

    @property
    def has_begun(self) -> bool:
        """Whether the donor has begun to send, so that this rank's own tensors may have been overwritten."""
        return self._began > 0

    def cut(self) -> None:
        """From any thread: make the fetch fail."""
        with self._cutting:
            self._is_cut = True
            if self._channel:
                self._channel.cut()

    def close(self) -> None:
        with self._cutting:
            if self._channel:
                self._channel.close()
            self._channel = None

    def fetch_bulk(self, *, in_place: bool) -> bool:
        """With `in_place`, it arrives in this rank's own tensors, and needs no memory for a second copy."""
        if in_place:
            self._destination = parts.destination_in(self._state)
        with vitals.waiting(), suppress(OSError):
            channel = self._connect()
            channel.tell(self.heal.number)
            channel.hear(bool)  # The donor is ready.
            self._began = time.monotonic()
            self._parts |= channel.take(self._destination)
        return "bulk" in self._parts

    def _connect(self) -> HealChannel:
        if self._is_cut:
            raise ConnectionError("the donor is gone")
        address = self.heal.addresses[current_link().identity.rank]
        channel = HealChannel.dial(address, self._settings.secret)
        with self._cutting:
            self._channel = channel
            if self._is_cut:
                channel.cut()
        channel.authenticate(OCCASION, time.monotonic() + self._settings.timeouts.heal, is_donor=False)
        return channel

    def fetch_rest(self) -> bool:
        assert self._channel is not None
        with vitals.waiting(), suppress(OSError):
            self._parts |= self._channel.take(self._destination)
        self._ended = time.monotonic()
        return "rest" in self._parts

    def load(self) -> Loaded | None:
        """None if an object cleared its tensors as it loaded, and so destroyed what had come in place."""
        parts.update_bulk(self._parts["bulk"], self._parts["rest"])
        self._destination.seal()
        with vitals.slow(self._settings.timeouts.heal):
            loaded = parts.load(self._state, self._parts.pop("bulk"), self._parts.pop("rest"))
        return loaded if self._destination.is_intact else None

    def report(self, asked_at: float) -> messages.Healed:
        """How the heal went, for the journal. `asked_at` is when this replica began to wait for a state."""
        assert self._channel is not None
        return messages.Healed(
            self.heal.donor,
            self._state.progress.step,
            self._channel.count,
            waited=self._began - asked_at,
            seconds=self._ended - self._began,
            transport=self._channel.transport,
        )


class Healer:
    """A rank's heals, of which one at most is under way."""

    def __init__(self, settings: RankSettings, state: State) -> None:
        self._settings = settings
        self._state = state
        self._link = current_link()
        # The news of a donor's death can overtake the main thread's reading of the order to heal.
        self._lock = threading.Lock()
        self._cut_up_to = 0
        self._joiner: Joiner | None = None
        self._link.on(messages.CutHeal, self._cut)

    @property
    def joiner(self) -> Joiner:
        assert self._joiner is not None
        return self._joiner

    def _cut(self, order: messages.CutHeal) -> None:
        with self._lock:
            self._cut_up_to = max(self._cut_up_to, order.number)
            if self._joiner and self._joiner.heal.number <= self._cut_up_to:
                self._joiner.cut()

    def begin(self, heal: messages.Heal) -> Joiner:
        """Start on the heal that the roster has ordered."""
        self._joiner = Joiner(self._settings, self._state, heal)
        self._cut(messages.CutHeal(0))  # This cuts the new heal at once, if the order to do so came first.
        return self._joiner

    def finish(self, asked_at: float) -> None:
        """The replica has taken a new state. If a heal brought it, tell the controller how that went."""
        if self._joiner and not self._joiner.heal.is_routine:
            self._link.send(self._joiner.report(asked_at))
        self.abandon()

    def abandon(self) -> None:
        """Free the connection, and whatever has arrived."""
        with self._lock:
            joiner, self._joiner = self._joiner, None
        if joiner:
            joiner.close()
