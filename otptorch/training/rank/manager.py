"""TorchFT's Manager, tied to the supervision tree. Scripts and Replicas both train through it."""

import inspect
import logging
import os
import time
from datetime import timedelta
from typing import Any, ClassVar

import torchft
from torchft.manager import QUORUM_RETRIES_ENV, QUORUM_TIMEOUT_SEC_ENV, REPLICA_ID_KEY, TIMEOUT_SEC_ENV

from otptorch.journal.causes import raised
from otptorch.runtime.blame import is_secondhand
from otptorch.runtime.link import Aside, current_link
from otptorch.training import messages
from otptorch.training.compat import torchft_abort, torchft_bind
from otptorch.training.rank import sabotage
from otptorch.training.rank.epoch import Epoch
from otptorch.training.rank.quorum import RatifyingClient
from otptorch.training.rank.transport import Transport
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings

_Upstream: Any = torchft.Manager
# TorchFT spreads its retries evenly over the quorum timeout, at this pace or slower.
_LIGHTHOUSE_RETRY_SECONDS = 0.1
NON_FINITE_LIMIT = 5


class PeerError(RuntimeError):
    """A step cannot be committed, for a reason that lies with another rank."""


class NonFinite(FloatingPointError):
    def __init__(self) -> None:
        super().__init__(f"The loss or the gradients were not finite {NON_FINITE_LIMIT} steps in a row.")


class _ToOutputFile(logging.Handler):
    """TorchFT logs a traceback for each failure that it survives. Keep those off the console."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            current_link().send(Aside(f"{self.format(record)}\n"))


class Manager(_Upstream):  # type: ignore[misc]
    settings: ClassVar[RankSettings]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.link, timeouts = current_link(), self.settings.timeouts
        call = inspect.signature(_Upstream).bind(*args, **kwargs).arguments
        group, address = call["pg"], self.link.identity.address
        for name in (TIMEOUT_SEC_ENV, QUORUM_TIMEOUT_SEC_ENV, QUORUM_RETRIES_ENV):  # They would outrank ours.
            os.environ.pop(name, None)
        # The tree aborts what a failure has blocked, so a short timeout could only hurt the healthy.
        collective = timedelta(seconds=timeouts.for_collective)
        if isinstance(group, torchft.process_group.ProcessGroupWrapper):
            group.set_timeout(collective)
        transport = call.get("checkpoint_transport")
        if transport is None or isinstance(transport, torchft.checkpointing.HTTPTransport):
            if transport:
                transport.shutdown()
            transport = Transport(address, self.settings.secret, timeouts.heal, lambda: self.epoch)
        call.update(
            hostname=address,
            checkpoint_transport=transport,
            timeout=collective,
            quorum_timeout=timedelta(seconds=timeouts.for_quorum),
            quorum_retries=int(timeouts.for_quorum / _LIGHTHOUSE_RETRY_SECONDS),
            # The tree vouches for us from the moment we join until it knows us dead.
            heartbeat_interval=timedelta(days=365),
        )
        logging.getLogger("torchft").addHandler(_ToOutputFile())
        torchft_bind.apply()
        super().__init__(**call)
        joining = messages.Joining(self._store.get(REPLICA_ID_KEY).decode(), self._min_replica_size)
        self._client: RatifyingClient = RatifyingClient(self._client, self.link, joining)
        torchft_abort.make_abortable(group, lambda: self.epoch)
        sabotage.ACTIONS["abort"] = lambda: self.epoch.dissolve()
        self.has_committed = False
        self._first_asked = 0.0
        self._step: int
        self._pending_state_dict: Any

    @property
    def epoch(self) -> Epoch:
        return self._client.epoch

    @property
    def quorum(self) -> Any:
        """TorchFT's QuorumResult of the current step."""
        return self._client.result

    def step_of(self, state: Any) -> int | None:
        """The step at which a donor gave this state, or None if that was no heal worth telling."""
        raise NotImplementedError

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: object = None
    ) -> None:
        self._first_asked = self._first_asked or time.monotonic()
        with vitals.waiting():
            # With shrink_only, a replica that the roster has admitted could be kept out, and stall the rest.
            super().start_quorum(allow_heal)

    def wait_quorum(self) -> None:
        with vitals.waiting():
            super().wait_quorum()

    def _async_quorum(self, *args: Any, **kwargs: Any) -> None:
        before, asked = self.state_dict(), time.monotonic()
        super()._async_quorum(*args, **kwargs)
        if not (kwargs["allow_heal"] and self.quorum.heal and self.quorum.max_step):
            return
        # Upstream lets each rank take the donor's step number by itself, and the replica then reports
        # whichever rank asks last: half of a heal could pass for a whole one.
        if not self._client.should_commit(self._group_rank, self._step, not self.errored(), self._timeout):
            self._pending_state_dict = None
            self.load_state_dict(before)
            if not self.errored():
                self.report_error(PeerError("another rank of this replica could not heal"))
        elif (step := self.step_of(self._pending_state_dict)) is not None:
            size, seconds = getattr(self._checkpoint_transport, "last_received", (0, 0.0))
            phases = {"quorum": time.monotonic() - asked - seconds, "transfer": seconds}
            if not vitals.stepped:
                phases = {"setup": self._first_asked - vitals.started_at} | phases
            donor = self.epoch.replicas[self.quorum.recover_src_replica_rank]
            way = getattr(self._checkpoint_transport, "last_path", type(self._checkpoint_transport).__name__)
            self.link.send(messages.Healed(donor, step, size, phases, way))

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        work = inner = super().allreduce(*args, **kwargs)
        while hasattr(inner, "_work"):
            inner = inner._work
        if inner is not work and inner is not None:
            vitals.issued.append(inner)
        return work

    def report_error(self, error: Exception) -> None:
        """Also frees our peers at once: they may be waiting for a collective that we will never issue."""
        if self.errored():
            return
        super().report_error(error)
        cause = raised(error)
        is_theirs = isinstance(error, PeerError | ConnectionError) or is_secondhand(cause)
        self.link.send(
            messages.Broken(self.epoch.number, f"{cause.type}: {cause.message[:400]}", not is_theirs)
        )
        self.epoch.dissolve()

    def should_commit(self, timeout: object = None) -> bool:
        with vitals.waiting():
            self.has_committed = bool(super().should_commit())
        vitals.issued.clear()
        return self.has_committed

    def leave(self, *, done: bool) -> None:
        self.link.send(messages.Left(done))
