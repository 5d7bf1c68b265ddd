"""Asking for a quorum: from the Lighthouse through TorchFT's client, and then from the roster."""

import time
from datetime import timedelta
from typing import Any

from otptorch.runtime.link import Link
from otptorch.runtime.tunnels import Tunnels
from otptorch.training.protocol import messages
from otptorch.training.rank.quorum import Quorum, QuorumNews
from otptorch.training.rank.vitals import vitals

_RETRY_SECONDS = 0.01


class RatifyingClient:
    """Stands in for a Manager's `ManagerClient`, and hands it only quorums that the roster has ratified.

    The addresses in those lead through `tunnels`.
    """

    def __init__(self, client: Any, link: Link, joining: messages.Joining, tunnels: Tunnels) -> None:
        self.should_commit = client.should_commit
        # TorchFT's QuorumResult of the latest quorum that was ratified.
        self.result: Any = None
        self._client = client
        self._link = link
        self._tunnels = tunnels
        self._joining: messages.Joining | None = joining
        # The Lighthouse's number and members of that quorum. While it proposes the same, we need not ask.
        self._proposal: tuple[int, tuple[str, ...]] | None = None
        self._news = QuorumNews()
        # The last quorum that this rank has reported broken. The roster answers by dissolving it.
        self.reported = 0
        link.on(messages.Dissolve, lambda message: self._news.dissolve(message.quorum))

    @property
    def quorum(self) -> Quorum:
        return self._news.quorum

    def enter(self, timeout: timedelta) -> None:
        """Join the job, unless we have. The Lighthouse counts us as alive only from then on."""
        if self._joining:  # Until now nobody has vouched for us, so our set-up has held nobody up.
            self._link.send(self._joining)
            self._link.expect(messages.Admitted, timeout=timeout.total_seconds())
            self._joining = None

    def _quorum(self, **request: Any) -> Any:
        """TorchFT's Manager calls this, by this name, at each step."""
        vitals.is_asking = True
        try:
            return self._ask(**request)
        finally:
            vitals.is_asking = False

    def _ask(self, *, commit_failures: int, timeout: timedelta, **request: Any) -> Any:
        """Ask the Lighthouse until it proposes a quorum that the roster ratifies. Raises TimeoutError."""
        deadline = time.monotonic() + timeout.total_seconds()
        self.enter(timeout)
        # Wait for the roster's answer to our last report, or another rank's next question could overtake it.
        self._news.wait_until_dissolved(self.reported, deadline - time.monotonic())
        # A commit failure makes the Lighthouse count a new quorum, even with the same members.
        is_stale = self.quorum.is_dissolved
        while time.monotonic() < deadline:
            result = self._client._quorum(
                commit_failures=commit_failures or int(is_stale), timeout=timeout, **request
            )
            if self._is_ratified(result, deadline):
                # Store keys are named after it, and a new Lighthouse would count from 1 again.
                result.quorum_id = self.quorum.number
                self._lead_through_tunnels(result)
                self.result = result
                return result
            is_stale = True
            time.sleep(_RETRY_SECONDS)
        raise TimeoutError(
            f"No quorum formed within {timeout}. If replicas take that long, raise Timeouts.quorum."
        )

    def _lead_through_tunnels(self, result: Any) -> None:
        """Replace the addresses in `result` with those of tunnels, since its servers are behind gates."""
        # The store that TorchFT names may change within a quorum, but only the first is ever used.
        if self.result is None or self.result.quorum_id != result.quorum_id:
            result.store_address = self._tunnels.reach("store", result.store_address)
        else:
            result.store_address = self.result.store_address
        if result.heal:
            donor = result.recover_src_manager_address
            result.recover_src_manager_address = self._tunnels.reach("donor", donor)

    def _is_ratified(self, result: Any, deadline: float) -> bool:
        """Whether the roster agrees to that proposal. If so, it is our `quorum` from now on."""
        proposal = result.quorum_id, tuple(result.replica_ids)
        if proposal != self._proposal:
            self._link.send(
                messages.Ratify(result.quorum_id, messages.digest_of(result.replica_ids), result.max_step)
            )
            verdict = self._link.expect(messages.Verdict, timeout=deadline - time.monotonic())
            if verdict.quorum is None:
                return False
            self._proposal = proposal
            if verdict.quorum != self.quorum.number:
                self._news.enter(verdict.quorum, verdict.replicas)
        return True
